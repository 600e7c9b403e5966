"""`doctor`: looking for what would make a later command fail."""

import collections
import os
import shlex

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.commands.fleet_report import report_of
from fleetctl.commands.inventory_notes import notes_on_inventory
from fleetctl.errors import FleetError
from fleetctl.inventory.job import Job
from fleetctl.inventory.program import Program
from fleetctl.inventory.selectors import host_matches, split
from fleetctl.inventory.template import placeholders
from fleetctl.model import Host
from fleetctl.plan.placement import placements_if_empty
from fleetctl.plan.pools import plan
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import command_spec, workdir_of
from fleetctl.remote.pool_description import invocation_of
from fleetctl.remote.replies import HostFacts
from fleetctl.report import Problem, Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.text import count, some

LOW_DISK_MIB = 200
_ACTIVATE_S = 60
_MISSING = "fleetctl-misses "
_NO_BASH = "fleetctl-has-no-bash"
_LINGER = "logind removes your /dev/shm files at logout, which breaks data loaders; run `loginctl enable-linger`"
_TOPICS = {
    "python": ("python", "agent"),
    "gpus": ("gpu_driver", "gpu_fault", "no_gpu", "no_room", "no_place"),
    "commands": ("files", "no_workdir", "no_program", "no_bash", "activate_failed", "no_hosts"),
    "workers": ("ambiguous", "unexplained", "renamed_pool", "crash_loop", "stopping"),
    "disk": ("disk_full", "not_writable"),
    "logout": ("killed_at_logout",),
    "sources": ("source", "no_match"),
    "secrets": ("secret_missing",),
}


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str


def _host_problems(facts: HostFacts) -> list[Problem]:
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


def _checkable(session: Session, host: Host) -> list[Program]:
    """The programs to try. One with `files` or `setup` is not complete yet, nor is a job that needs a parameter."""
    programs: list[Program] = list(session.inventory.pools_on(host))
    for job in session.inventory.jobs:
        constants = {"job": job.name} | {name: value for name, value in job.params.items() if value is not None}
        if {"host", *constants} >= set(placeholders(job.workdir or "")):
            programs.append(replace(job, constants=constants))
    return [program for program in programs if program.runs_on(host) and not program.needs_preparing]


async def _try_program(agent: AgentClient, program: Program, host: Host) -> Problem | None:
    """Go to its folder, run its `activate`, and look for what its command names."""
    if not await agent.is_folder(workdir_of(program, host)):
        message = f"the folder {program.workdir} does not exist"
        return Problem("no_workdir", message, fix="create it, or correct `workdir`")
    invocation = invocation_of(program, host)
    script = os.path.normpath(os.path.join(invocation.folder, invocation.script or "$"))
    tests = {invocation.program: f"command -v {shlex.quote(invocation.program)}"} if invocation.program else {}
    if script.isprintable() and not {"$", "~"} & set(script):
        tests[script] = f"test -e {shlex.quote(script)}"
    lines = [f"{test} >/dev/null || echo {shlex.quote(_MISSING + name)}" for name, test in tests.items()]
    if program.strict:
        lines.append(f'test "${{BASH##*/}}" = bash || echo {_NO_BASH}')
    ran = await agent.run(command_spec("\n".join([*lines, "true"]), program, host), _ACTIVATE_S)
    if ran.exit_code != 0:
        conda = "begin it with `source ~/miniconda3/etc/profile.d/conda.sh &&`, since rc files are not read"
        fix = conda if "conda" in (program.activate or "") else "correct it; rc files are not read"
        return Problem("activate_failed", f"the `activate` of {program.name} fails", fix=fix, log=ran.lines[-4:])
    if _NO_BASH in ran.lines:
        message = f"{program.name} has `strict: true`, which needs bash, and this host has none"
        return Problem("no_bash", message, fix="install bash on the host, or take out `strict`")
    for name in (line.removeprefix(_MISSING) for line in ran.lines if line.startswith(_MISSING)):
        fix = "correct `command` or `workdir`" if name == script else "install it, or add it to PATH with `activate:`"
        return Problem("no_program", f"{program.name} runs {name}, which is not there", fix=fix)
    return None


def _fits_nowhere(session: Session, job: Job) -> bool:
    seen = [(visit.host, visit.snapshot) for visit in session.visits if visit.snapshot and job.runs_on(visit.host)]
    return bool(seen) and not any(placements_if_empty(job, *pair).free for pair in seen)


async def _check_secrets(session: Session, notes: dict[str, list[str]]) -> str:
    """Returns a line that says where each secret was found."""
    found = []
    for name in session.inventory.secret_names():
        lookup = await session.secrets.look_up(name)
        found.append(f"{name} ({lookup.store or 'missing'})")
        if lookup.store is None:
            session.problems.append(lookup.error().problem())
        elif lookup.caveat:
            notes[f"found in the {lookup.store}{lookup.caveat}"].append(name)
        elif lookup.store == "env":
            notes["cron will not have this variable; store it with `fleetctl secret set`"].append(name)
    return some(found) or "none needed by pools or jobs"


def _check_selectors(session: Session) -> None:
    if session.listing.problems:
        return  # A host may be missing only from the listing.
    for program in (*session.inventory.pools, *session.inventory.jobs):
        for selector in split(program.hosts or ())[0]:
            if not any(host_matches(host, selector) for host in session.listing.hosts):
                message = f"{program.name} is for {selector}, which matches no host"
                session.problems.append(Problem("no_hosts", message, fix="compare its `hosts:` with `fleetctl hosts`"))


def _check_jobs(session: Session) -> None:
    for job in session.inventory.jobs:
        if not any(placeholders(entry) for entry in job.files):
            try:
                session.read_files(job)
            except FleetError as error:
                session.problems.append(error.problem())
        if not session.selection.selectors and _fits_nowhere(session, job):
            fix = "lower its `vram` or `gpu_count`, or set `group_gpus: true`"
            session.problems.append(Problem("no_place", f"no GPU could ever hold a task of {job.name}", fix=fix))


def _topic(problem: Problem) -> str:
    return next((topic for topic, codes in _TOPICS.items() if problem.code in codes), "ssh")


def _checks(session: Session, report: Report, facts: list[HostFacts], secrets: str) -> list[Check]:
    usable = sum(not visit.host.skipped for visit in session.visits)
    gpus = [gpu for host in report.hosts for gpu in host.gpus or ()]
    defined = f"{count(len(session.inventory.pools), 'pool')}, {count(len(session.inventory.jobs), 'job')}"
    details = {
        "inventory": f"{session.inventory.path.name}, {defined}",
        "sources": f"{count(usable, 'usable host')}, {len(session.visits) - usable} not running",
        "secrets": secrets,
        "ssh": f"{len(facts)} of {count(usable, 'host')} reached",
    }
    if facts:
        details |= {
            "python": some(sorted({fact.python for fact in facts})),
            "gpus": f"{count(len(gpus), 'GPU')}: {some(sorted({gpu.model or 'unknown' for gpu in gpus})) or 'none'}",
            "commands": "folders, activation, programs and scripts",
            "disk": f"{min(fact.free_mib for fact in facts) / 1024:.1f} GiB free on the fullest host",
        }
    failed = {_topic(error) for error in report.errors}
    details |= dict.fromkeys(sorted(failed - details.keys()), "see below")
    return [Check(name, name not in failed, detail) for name, detail in details.items()]


async def examine(controller: Controller, selection: Selection) -> tuple[list[Check], Report]:
    facts: list[HostFacts] = []
    notes: dict[str, list[str]] = collections.defaultdict(list)

    async def examine_host(visit: Visit, agent: AgentClient) -> None:
        host, snapshot = visit.host, await agent.observe()
        found = await agent.checkup()
        facts.append(found)
        moves = plan(session.inventory.pools, host, snapshot, replace(session.goal(host), blocked={})).moves
        tried = [await _try_program(agent, program, host) for program in _checkable(session, host)]
        for problem in filter(None, [*_host_problems(found), *tried, *(move.shortfall for move in moves)]):
            visit.add_problem(problem)
        holds = [str(move.reason) for move in moves if move.action == "hold" and not move.shortfall and not move.worker]
        for reason in dict.fromkeys(holds):
            notes[reason].append(host.name)
        if found.loses_shared_memory:
            notes[_LINGER].append(host.name)

    async with open_session(controller, selection, workers=False, only_reads=True) as session:
        await fanout.on_each_host(session, examine_host)
        secrets = await _check_secrets(session, notes)
        _check_selectors(session)
        _check_jobs(session)
        session.problems += session.pool_files.unreadable.values()
    if all(visit.host.skipped for visit in session.visits) and not session.listing.problems:
        session.problems.append(
            Problem("source", "no usable host is listed", fix="`fleetctl hosts` says what is left out")
        )
    on_hosts = (f"{some(names)}: {note}" for note, names in notes.items())
    report = replace(report_of(session), notes=(*on_hosts, *notes_on_inventory(session, thorough=True)))
    return _checks(session, report, facts, secrets), report
