"""After a rollout has halted: reject the revision that failed, and put the previous one back.

The rejection is stored first, on the controller and then on the hosts. If the controller dies after that, any
`rebalance` puts the files back and replaces the workers that are down, and `rollback` replaces the rest.
"""

import asyncio
import functools

from msgspec.structs import replace

from fleetctl.plan import revisions, subjects
from fleetctl.plan.rollout import to_put_back
from fleetctl.pools.announce import announce
from fleetctl.pools.rollout import HostRollout, Rollout
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.remote.prepare import WHOLE_SETUP_S
from fleetctl.report import Problem
from fleetctl.session import fanout
from fleetctl.session.visit import Visit
from fleetctl.text import count, some

Changes = dict[str, set[str]]
"""By pool, the subjects that the rollout brought. See `plan/subjects.py`."""


def changes_of(rollout: Rollout) -> Changes:
    """What a halted rollout should take back. It is nothing if the workers that failed had run that revision before."""
    changes: Changes = {}
    if not any(failure.changed for failure in rollout.failures):
        return changes
    for part in rollout.parts:
        for worker in part.tried:
            pool, subject = worker.pool or "", part.subject(worker)
            if subject and part.is_change(worker) and (worker.adopted or _has_earlier(rollout, pool, subject)):
                changes.setdefault(pool, set()).add(subject)
    return changes


def _fallbacks(part: HostRollout, pool: str, chosen: set[str]) -> list[str]:
    """What a host could go back to if these subjects were rejected."""
    catalog = part.host.catalog
    remembered = catalog.good_on(pool, part.visit.host)
    avoided = subjects.bound(chosen, {*revisions.known_revisions(part.before, pool), *remembered}, part.before, pool)
    return revisions.fallbacks(part.before, pool, remembered, avoided)


def _has_earlier(rollout: Rollout, pool: str, subject: str) -> bool:
    return any(_fallbacks(part, pool, {subject}) for part in rollout.parts)


def to_blame(rollout: Rollout, changes: Changes) -> Changes:
    """By pool, the subjects to reject. That includes a pool whose next start would bring the same files again."""
    blamed: Changes = {}
    for f in rollout.failures:
        if f.rejects and f.changed and f.pool in changes and _has_earlier(rollout, f.pool, f.subject):
            blamed.setdefault(f.pool, set()).add(f.subject)
    current = rollout.catalog.current
    for part in (part for part in rollout.parts if part.host.sent):
        folders = {pool: workdir_of(revision.pool, part.visit.host) for pool, revision in current.items()}
        paths = {pool: {(folders[pool], file.name) for file in revision.files} for pool, revision in current.items()}
        sent = {(folders[pool], name) for pool, names in part.host.sent.items() for name in names}
        suspect = sent & {
            path for failure in rollout.failures if failure.pool in blamed for path in paths[failure.pool]
        }
        for pool, revision in current.items():
            if pool not in blamed and paths[pool] & suspect and _has_earlier(rollout, pool, revision.name):
                blamed[pool] = {revision.name}
    return blamed


def _pardon_last_resorts(rollout: Rollout, changes: Changes) -> set[str]:
    """End the rejection of a replaced worker's revision, if that ran well on its host and there is no other.

    That is the case on a host that a `rollback` had to leave as it was. Returns the pools of those revisions.
    """
    catalog, pools = rollout.catalog, set()
    for part in rollout.parts:
        sound = {(w.pool, w.revision) for w in part.before.workers if w.running and not w.failures}
        for worker in (w for w in part.tried if (w.pool, w.revision) in sound):
            pool, revision = worker.pool or "", worker.revision or ""
            if pool not in changes:
                continue
            against = (catalog.rejected(pool) - changes[pool]).intersection(
                subjects.subjects(revision, part.before, pool)
            )
            if against and not _fallbacks(part, pool, catalog.rejected(pool) | changes[pool]):
                for subject in sorted(against):
                    catalog.judge(pool, subject, rejected=False)
                pools.add(pool)
    return pools


async def halt(rollout: Rollout, changes: Changes, judged: set[str], putting_back: bool) -> None:
    """Tell the hosts about the `judged` pools, take the changes back, and report what became of the rollout."""
    session, catalog = rollout.session, rollout.catalog
    await announce(session, catalog, judged | (_pardon_last_resorts(rollout, changes) if putting_back else set()))
    sentences = []
    if changes and putting_back:
        sentences.append(await _put_back(rollout, changes))
    elif changes:
        sentences.append("nothing was put back")
    elif any(failure.changed for failure in rollout.failures):
        sentences.append("there is no earlier revision to put back")
    else:
        sentences.append("the revision is unchanged, so there is nothing to put back")
    for pool in sorted(judged):
        if names := _rejected_revisions(rollout, pool):
            sentences.append(f"revision {some(names)} of the pool {pool} is rejected")
    fix = "correct the failure, then run `fleetctl restart --outdated`"
    for pool in sorted(changes.keys() - judged):
        shared = catalog.current.get(pool)
        if (
            shared
            and shared.name in map(subjects.shared_part, changes[pool])
            and not _rejected_revisions(rollout, pool)
        ):
            sentences.append(f"timers, `top-up` and `rebalance` will still start revision {shared.name} of {pool}")
            fix += f"; to prevent that until then, {_way_to_reject(rollout, pool, shared.name, changes[pool])}"
    left = f", and left {count(rollout.left, 'worker')} as they were" if rollout.left else ""
    message = f"restart halted at its first failure{left}; {'; '.join(sentences)}"
    if rollout.left or changes or not any(visit.problems for visit in session.visits):
        session.problems.append(Problem("halted", f"the {message}", fix=fix))
    else:
        session.notes.append(f"The {message}.")


def _way_to_reject(rollout: Rollout, pool: str, shared: str, brought: set[str]) -> str:
    """`rollback` is offered only where it would reject this revision, and not the one that was put back."""
    snapshots = [part.visit.snapshot for part in rollout.parts if part.visit.snapshot]
    if shared in brought and revisions.to_leave(snapshots, pool, rollout.catalog.verdicts(pool), shared) == {shared}:
        return f"reject it with `fleetctl rollback --pool {pool}`"
    return f"undo your change to {pool}"


def _rejected_revisions(rollout: Rollout, pool: str) -> list[str]:
    """The inventory's shared revision if that is rejected, and otherwise those that are for some hosts."""
    catalog, shared = rollout.catalog, rollout.catalog.current.get(pool)
    if shared is None or catalog.rejects(pool, shared.name):
        return [shared.name] if shared else []
    return sorted({shared.on(part.visit.host).name for part in rollout.parts if catalog.is_rejected(pool, part.visit)})


async def _put_back(rollout: Rollout, changes: Changes) -> str:
    """Returns a sentence that says how far it got."""
    session = rollout.session
    affected = {part: pools for part in rollout.parts if (pools := _pools_to_put_back(part, changes))}
    sent_files = {part for part in affected if part.host.wrote_files}
    rollout.catalog.withdrawn = changes
    for part in affected:
        part.host.forget_choices()
        part.replacer.goal = replace(part.replacer.goal, trial=False, revived=frozenset(), blocked={})
        # A host that dropped out of the rollout gets one more chance. Its problem stays in the report.
        if part.visit.snapshot is None:
            lost = part.visit.reopen()
            part.visit.problems += lost
    # All files go back before any worker does, because hosts may share a folder.
    work = {part: functools.partial(_put_files_back, part, pools) for part, pools in affected.items()}
    await asyncio.gather(*(fanout.on_host(session, part.visit, work[part]) for part in affected))
    done = await asyncio.gather(*(_put_workers_back(p, pools, p in sent_files) for p, pools in affected.items()))
    if unfinished := [part.visit.host.name for part, ok in zip(affected, done, strict=True) if not ok]:
        return f"the previous revision could not be put back on {some(unfinished)}"
    return "the previous revision was put back"


def _pools_to_put_back(part: HostRollout, changes: Changes) -> Changes:
    """The changed revisions that reached this host: in this rollout, in one that did not finish, or through a timer."""

    def reached(pool: str, brought: set[str]) -> bool:
        history = revisions.history_of(part.before, pool)
        present = {history.installed, *(worker.revision for worker in part.before.workers if worker.pool == pool)}
        tried = any(worker.pool == pool and worker.revision not in brought for worker in part.tried)
        # A host may keep a rejected revision only if all its workers run that one, and well.
        workers = [worker for worker in part.before.workers if worker.pool == pool and worker.state != "stopped"]
        unsettled = any(worker.failures or worker.revision not in brought for worker in workers)
        kept = () if unsettled and part.host.catalog.is_rejected(pool, part.visit) else history.good
        return tried or pool in part.host.sent or bool(brought.intersection(present).difference(kept))

    def revisions_of(pool: str) -> set[str]:
        # The host may have been lost since the rollout began, so the first count stands in for it.
        snapshot, wanted = part.visit.snapshot or part.before, part.host.revision(pool)
        known = revisions.known_revisions(snapshot, pool).union([wanted.name] if wanted else [])
        return subjects.bound(changes[pool], known, snapshot, pool).union(filter(subjects.is_shared, changes[pool]))

    return {pool: brought for pool in changes if (brought := revisions_of(pool)) and reached(pool, brought)}


async def _put_files_back(part: HostRollout, pools: Changes, _: Visit, agent: AgentClient) -> None:
    await agent.observe()
    await part.host.choose_revisions(agent)
    for pool in pools:
        await part.host.put_files_back(agent, pool)


async def _put_workers_back(part: HostRollout, pools: Changes, sent_files: bool) -> bool:
    """Replace the workers that are down, and then the others one at a time. Returns whether all are back."""
    host, visit, complete = part.host, part.visit, True
    for pool, brought in pools.items():
        if visit.snapshot is None:
            return False
        workers = to_put_back(part.before, visit.snapshot, pool, brought, part.replacer.begun, sent_files)
        down = [worker.name for worker in workers if not worker.running or worker.failures]
        groups = [*([down] if down else []), *([worker.name] for worker in workers if worker.name not in down)]
        # Workers that a timer started on the failed revision were not in the rollout's own budget.
        await part.replacer.budget(visit.snapshot, {worker.name for worker in workers}.difference(down))
        for names in groups:
            await part.replacer.replace(names)
            if not all(name in host.started and host.started[name][1].ok for name in names):
                # If the earlier revision does not start either, the workers that still run are worth more.
                complete = False
                break
        if not groups and host.revision(pool):
            await fanout.on_host(host.session, visit, functools.partial(_set_up_again, part, pool))
        complete = complete and host.preparing_problem(pool) is None
    return complete and visit.snapshot is not None


async def _set_up_again(part: HostRollout, pool: str, visit: Visit, agent: AgentClient) -> None:
    """A setup that failed before any worker was stopped may still have changed what the old workers depend on."""
    await agent.ping()
    if problem := await part.host.prepare(agent, pool, WHOLE_SETUP_S):
        visit.add_problem(problem)
