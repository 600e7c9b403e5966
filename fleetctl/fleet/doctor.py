"""Looking for what would make a later command fail."""

from msgspec import Struct

from fleetctl.fleet import reports
from fleetctl.fleet.adoption import reading_of, workdir_of
from fleetctl.fleet.engine import Engine, Pass, Visit
from fleetctl.fleet.selection import Selection
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import host_matches
from fleetctl.model import Host
from fleetctl.plan.pools import plan
from fleetctl.report import Problem, Report
from fleetctl.text import count, some
from fleetctl.transport.agent import Agent

LOW_DISK_MIB = 200


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str


class _Facts(Struct, frozen=True):
    python: str
    folder: str
    writable: bool
    free_mib: int
    killed_at_logout: bool
    missing: dict[str, str]


_CODES = {
    "python": ("python", "agent"),
    "gpus": ("gpu_driver", "gpu_fault", "no_gpu", "no_room"),
    "pools": ("files", "no_workdir", "no_program", "no_hosts", "ambiguous", "renamed_pool", "crash_loop", "stopping"),
    "disk": ("disk_full", "not_writable"),
    "logout": ("killed_at_logout",),
    "sources": ("source", "no_match"),
    "secrets": ("secret_missing",),
}


def _wanted(pool: Pool, host: Host) -> dict[str, object]:
    reading, _ = reading_of(pool, host)
    # What `activate`, `files` and `setup` will bring cannot be known without running them.
    certain = (
        not pool.activate
        and not pool.needs_preparing
        and "$" not in f"{reading.script}{reading.folder}"
        and str(reading.script).isprintable()
    )
    return {
        "name": pool.name,
        "workdir": workdir_of(pool, host),
        "container_env": pool.container_env,
        "path": pool.env.get("PATH"),
        "folder": reading.folder,
        "program": reading.program if certain else None,
        "script": reading.script if certain else None,
    }


def _host_problems(facts: _Facts) -> list[Problem]:
    problems = [
        Problem("no_program", f"the pool {pool} runs {what}, which is not there", fix=_missing_fix(what))
        for pool, what in facts.missing.items()
    ]
    if not facts.writable:
        problems.append(Problem("not_writable", f"cannot write in {facts.folder}", fix="make that folder writable"))
    elif facts.free_mib < LOW_DISK_MIB:
        message = f"less than {LOW_DISK_MIB} MiB is free for records and logs in {facts.folder}"
        problems.append(Problem("disk_full", message, fix="free some space"))
    if facts.killed_at_logout:
        fix = "ask the administrator to add you to KillExcludeUsers in logind.conf"
        problems.append(Problem("killed_at_logout", "logind kills workers when the SSH session ends", fix=fix))
    return problems


def _missing_fix(what: str) -> str:
    return "correct `command` or `workdir`" if "/" in what else "install it, or put it on the PATH with `activate:`"


async def _check_secrets(run: Pass) -> str:
    found = []
    for name in run.inventory.secret_names():
        lookup = await run.secrets.look_up(name)
        found.append(f"{name} ({lookup.store or 'missing'})")
        if lookup.store is None:
            run.problems.append(lookup.error().problem())
    return some(found) or "none needed"


async def examine(engine: Engine, selection: Selection) -> tuple[list[Check], Report]:
    facts: list[_Facts] = []

    async def look(visit: Visit, agent: Agent) -> None:
        snapshot = await run.observe(visit, agent)
        wanted = [_wanted(pool, visit.host) for pool in run.inventory.pools_on(visit.host)]
        facts.append(await agent.call("checkup", _Facts, pools=wanted))
        moves = plan(run.inventory.pools, visit.host, snapshot, run.goal(visit.host)).moves
        for problem in [*_host_problems(facts[-1]), *(move.shortfall for move in moves if move.shortfall)]:
            visit.complain(problem)

    async with engine.begin(selection, workers=False) as run:
        await run.each(look)
        secrets = await _check_secrets(run)
    run.problems += [] if facts else run.blocked.values()
    for pool in run.inventory.pools if not run.listing.problems else ():
        for selector in pool.hosts or ():
            if not any(host_matches(host, selector) for host in run.listing.hosts):
                message = f"the pool {pool.name} is for {selector}, which matches no host"
                run.problems.append(Problem("no_hosts", message, fix="compare its `hosts:` with `fleetctl hosts`"))
    usable = [visit for visit in run.visits if not visit.host.skipped]
    if not usable and not run.listing.problems:
        run.problems.append(Problem("source", "no usable host is listed", fix="`fleetctl hosts` says what is left out"))
    report = reports.build(run)
    cards = [gpu for host in report.hosts for gpu in host.gpus or ()]
    details = {
        "sources": f"{count(len(usable), 'usable host')}, {len(run.visits) - len(usable)} not running",
        "secrets": secrets,
        "ssh": f"{len(facts)} of {count(len(usable), 'host')} reached",
    }
    if facts:
        details |= {
            "python": some(sorted({fact.python for fact in facts})),
            "gpus": f"{count(len(cards), 'card')}: {some(sorted({gpu.model or 'unknown' for gpu in cards})) or 'none'}",
            "pools": "folders, programs and scripts",
            "disk": f"{min(fact.free_mib for fact in facts) / 1024:.1f} GiB free on the fullest host",
        }
    topics = {next((name for name, codes in _CODES.items() if error.code in codes), "ssh") for error in report.errors}
    details |= dict.fromkeys(sorted(topics - details.keys()), "see below")
    defined = f"{count(len(run.inventory.pools), 'pool')}, {count(len(run.inventory.jobs), 'job')}"
    checks = [Check("inventory", True, f"{run.inventory.path.name}, {defined}")]
    return checks + [Check(name, name not in topics, detail) for name, detail in details.items()], report
