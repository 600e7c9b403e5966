"""Looking for what would make a later command fail."""

import collections
import os
import shlex

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.fleet import reports
from fleetctl.fleet.adoption import reading_of, workdir_of
from fleetctl.fleet.engine import Engine, Pass, Visit
from fleetctl.fleet.orders import command_order
from fleetctl.fleet.reaching import Ran
from fleetctl.fleet.selection import Selection
from fleetctl.inventory.job import Job
from fleetctl.inventory.program import Program, host_matches
from fleetctl.inventory.template import placeholders
from fleetctl.model import Amount, Host, Short
from fleetctl.plan import placement
from fleetctl.plan.pools import plan
from fleetctl.report import Problem, Report
from fleetctl.text import count, some
from fleetctl.transport.channel import Channel

LOW_DISK_MIB = 200
_ACTIVATE_S = 60
_MISSING = "fleetctl-misses "
_LINGER = "logind removes your /dev/shm files at logout, which breaks data loaders; run `loginctl enable-linger`"
_TOPICS = {
    "python": ("python", "agent"),
    "gpus": ("gpu_driver", "gpu_fault", "no_gpu", "no_room", "no_place"),
    "commands": ("files", "no_workdir", "no_program", "activate_failed", "no_hosts"),
    "workers": ("ambiguous", "renamed_pool", "crash_loop", "stopping"),
    "disk": ("disk_full", "not_writable"),
    "logout": ("killed_at_logout",),
    "sources": ("source", "no_match"),
    "secrets": ("secret_missing",),
}


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str


class _Facts(Struct, frozen=True):
    python: Short
    folder: str
    write_error: str | None
    free_mib: Amount
    killed_at_logout: bool
    loses_shared_memory: bool


def _host_problems(facts: _Facts) -> list[Problem]:
    problems = []
    if facts.write_error:
        fix = "free some space or quota, or make that folder writable"
        problems.append(Problem("not_writable", f"cannot write in {facts.folder}: {facts.write_error}", fix=fix))
    elif facts.free_mib < LOW_DISK_MIB:
        message = f"less than {LOW_DISK_MIB} MiB is free for records and logs in {facts.folder}"
        problems.append(Problem("disk_full", message, fix="free some space"))
    if facts.killed_at_logout:
        fix = "ask the administrator to add you to KillExcludeUsers in logind.conf"
        problems.append(Problem("killed_at_logout", "logind kills workers when the SSH session ends", fix=fix))
    return problems


def _checkable(run: Pass, host: Host) -> list[Program]:
    """Not those that `files` or `setup` will complete, nor a job whose folder depends on a parameter."""
    programs: list[Program] = list(run.inventory.pools)
    for job in run.inventory.jobs:
        constants = {"job": job.name} | {name: value for name, value in job.params.items() if value is not None}
        if {"host", *constants} >= set(placeholders(job.workdir or "")):
            programs.append(replace(job, constants=constants))
    return [program for program in programs if program.runs_on(host) and not program.needs_preparing]


async def _try_program(agent: Channel, program: Program, host: Host) -> Problem | None:
    """Go to its folder, run its `activate`, and look for what its command names."""
    if not await agent.call("is_folder", bool, path=workdir_of(program, host) or "."):
        message = f"the folder {program.workdir} does not exist"
        return Problem("no_workdir", message, fix="create it, or correct `workdir`")
    reading, _ = reading_of(program, host)
    script = os.path.normpath(os.path.join(reading.folder, reading.script or "$"))
    tests = {reading.program: f"command -v {shlex.quote(reading.program)}"} if reading.program else {}
    if script.isprintable() and not {"$", "~"} & set(script):
        tests[script] = f"test -e {shlex.quote(script)}"
    lines = [f"{test} >/dev/null || echo {shlex.quote(_MISSING + name)}" for name, test in tests.items()]
    order = command_order("\n".join([*lines, "true"]), program, host) | {"timeout_s": _ACTIVATE_S}
    ran = await agent.call("run", Ran, _ACTIVATE_S, order=order)
    if ran.exit_code != 0:
        conda = "begin it with `source ~/miniconda3/etc/profile.d/conda.sh &&`, since rc files are not read"
        fix = conda if "conda" in (program.activate or "") else "correct it; rc files are not read"
        return Problem("activate_failed", f"the `activate` of {program.name} fails", fix=fix, log=ran.lines[-4:])
    for name in (line.removeprefix(_MISSING) for line in ran.lines if line.startswith(_MISSING)):
        fix = "correct `command` or `workdir`" if name == script else "install it, or add it to PATH with `activate:`"
        return Problem("no_program", f"{program.name} runs {name}, which is not there", fix=fix)
    return None


def _fits_nowhere(run: Pass, job: Job) -> bool:
    seen = [(visit.host, visit.snapshot) for visit in run.visits if visit.snapshot and job.runs_on(visit.host)]
    return bool(seen) and not any(placement.placements_if_empty(job, *pair).free for pair in seen)


async def _check_secrets(run: Pass, notes: dict[str, list[str]]) -> str:
    """Returns where they were found."""
    found = []
    for name in run.inventory.secret_names():
        lookup = await run.secrets.look_up(name)
        found.append(f"{name} ({lookup.store or 'missing'})")
        if lookup.store is None:
            run.problems.append(lookup.error().problem())
        elif lookup.store == "env":
            notes["cron will not have this variable; store it with `fleetctl secret set`"].append(name)
    return some(found) or "none needed"


def _check_selectors(run: Pass) -> None:
    if run.listing.problems:
        return  # A host may be missing only from the listing.
    for program in (*run.inventory.pools, *run.inventory.jobs):
        for selector in program.hosts or ():
            if not any(host_matches(host, selector) for host in run.listing.hosts):
                message = f"{program.name} is for {selector}, which matches no host"
                run.problems.append(Problem("no_hosts", message, fix="compare its `hosts:` with `fleetctl hosts`"))


def _check_jobs(run: Pass) -> None:
    for job in run.inventory.jobs:
        if not any(placeholders(entry) for entry in job.files):
            run.read_files(job)
        if not run.selection.selectors and _fits_nowhere(run, job):
            fix = "lower its `vram` or `gpu_count`, or set `group_gpus: true`"
            run.problems.append(Problem("no_place", f"no card could ever hold a task of {job.name}", fix=fix))


def _topic(problem: Problem) -> str:
    return next((topic for topic, codes in _TOPICS.items() if problem.code in codes), "ssh")


def _checks(run: Pass, report: Report, facts: list[_Facts], secrets: str) -> list[Check]:
    usable = sum(not visit.host.skipped for visit in run.visits)
    cards = [gpu for host in report.hosts for gpu in host.gpus or ()]
    defined = f"{count(len(run.inventory.pools), 'pool')}, {count(len(run.inventory.jobs), 'job')}"
    details = {
        "inventory": f"{run.inventory.path.name}, {defined}",
        "sources": f"{count(usable, 'usable host')}, {len(run.visits) - usable} not running",
        "secrets": secrets,
        "ssh": f"{len(facts)} of {count(usable, 'host')} reached",
    }
    if facts:
        details |= {
            "python": some(sorted({fact.python for fact in facts})),
            "gpus": f"{count(len(cards), 'card')}: {some(sorted({gpu.model or 'unknown' for gpu in cards})) or 'none'}",
            "commands": "folders, activation, programs and scripts",
            "disk": f"{min(fact.free_mib for fact in facts) / 1024:.1f} GiB free on the fullest host",
        }
    failed = {_topic(error) for error in report.errors}
    details |= dict.fromkeys(sorted(failed - details.keys()), "see below")
    return [Check(name, name not in failed, detail) for name, detail in details.items()]


async def examine(engine: Engine, selection: Selection) -> tuple[list[Check], Report]:
    facts: list[_Facts] = []
    notes: dict[str, list[str]] = collections.defaultdict(list)

    async def look(visit: Visit, agent: Channel) -> None:
        host, snapshot = visit.host, await run.observe(visit, agent)
        found = await agent.call("checkup", _Facts)
        facts.append(found)
        moves = plan(run.inventory.pools, host, snapshot, replace(run.goal(host), blocked={})).moves
        tried = [await _try_program(agent, program, host) for program in _checkable(run, host)]
        for problem in filter(None, [*_host_problems(found), *tried, *(move.shortfall for move in moves)]):
            visit.complain(problem)
        holds = [str(move.reason) for move in moves if move.action == "hold" and not move.shortfall and not move.worker]
        for reason in dict.fromkeys(holds):
            notes[reason].append(host.name)
        if found.loses_shared_memory:
            notes[_LINGER].append(host.name)

    async with engine.begin(selection, workers=False) as run:
        await run.each(look)
        secrets = await _check_secrets(run, notes)
        _check_selectors(run)
        _check_jobs(run)
        run.problems += run.blocked.values()
    if all(visit.host.skipped for visit in run.visits) and not run.listing.problems:
        run.problems.append(Problem("source", "no usable host is listed", fix="`fleetctl hosts` says what is left out"))
    report = replace(reports.build(run), notes=tuple(f"{some(names)}: {note}" for note, names in notes.items()))
    return _checks(run, report, facts, secrets), report
