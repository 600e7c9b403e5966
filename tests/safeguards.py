"""The product with one safeguard taken out, to show that the simulation and the chaos run notice."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).parent.parent / "fleetctl"


class Patch(NamedTuple):
    file: str
    text: str
    instead: str


_NO_WATCH = Patch("pools/rollout.py", "if worker.failures or part.replacer.goal.trial:", "if False:")
_NO_HOPE = Patch("jobs/waiting.py", "may_mend = job.is_unattended and", "may_mend = False and")
SAFEGUARDS = {
    "host-lock": [Patch("agent/locks.py", "fcntl.flock(", 'name == "host" or fcntl.flock(')],
    "start-time": [Patch("agent/procs.py", "return [self.pid, self.ticks]", "return [self.pid, 0]")],
    "setup-again": [
        Patch(
            "agent/setup_edits.py",
            'self.has_succeeded and not self._note.get("void") and intact',
            'self._record.get("state") == "finished"',
        )
    ],
    # Jobs.
    "expected-outputs": [Patch("jobs/results.py", "if outputs.found != outputs.expected:", "if False:")],
    "frozen-files": [Patch("commands/run.py", "refreeze=bool(cancelled) and", "refreeze=True or")],
    "changed-job": [Patch("jobs/entries.py", "if keys := changed_keys(entry, resolved.job):", "if keys := ():")],
    "taking-turns": [Patch("agent/leases.py", "for other, job in in_use.items():", "for other, job in ():")],
    "task-revision": [Patch("jobs/reporting.py", 'entry.revision if task.state == "waiting"', "entry.revision if 1")],
    "kept-requests": [
        Patch(
            "jobs/control.py",
            "job.stored = True",
            "job.stored = True; [*map(self.store.answer, self.store.requests_for(entry.label))]",
        )
    ],
    # Rollouts.
    "must-stay": [
        Patch("agent/launch.py", "self.must_stay = must_stay", "self.must_stay = False"),
        Patch("pools/rollout.py", "outcome.exit_code == 0 and worker.running", "False"),
        _NO_WATCH,
    ],
    "settle-after-ready": [
        Patch("agent/launch.py", "time.monotonic() - self.ready_at >= self.settle_s", "True"),
        _NO_WATCH,
    ],
    "put-back": [Patch("pools/put_back.py", "if changes and putting_back:", "if False:")],
    "rejection": [Patch("commands/restart.py", "blamed = to_blame(rollout, changes)", "blamed = {}")],
    "stop-stands": [Patch("plan/pools.py", "return worker.name in self.goal.revived", "return True")],
    # Outages.
    "failed-listing": [Patch("session/session.py", "may_stop=not self.listing.problems", "may_stop=True")],
    "doubted-listing": [
        Patch("jobs/roster.py", "listings >= GONE_AFTER_LISTINGS and self._now - since >= GONE_AFTER_S", "listings"),
        Patch("jobs/roster.py", "if not answers:", "if True:"),
    ],
    "held-result": [Patch("agent/keeper.py", "unsaved.publish(self.record)", "return")],
    "unbegun-task": [
        Patch("agent/keeper.py", 'elif self.write_failed and "owner" in self.record:', "elif False:"),
        Patch("agent/keeper.py", "self.unrecorded = self.write_failed", "pass"),
    ],
    "leaving-host": [
        Patch("jobs/waiting.py", "or job.misses_a_host:", "or job.lost_a_host:"),
        _NO_HOPE,
    ],
    "patient-saving": [Patch("jobs/saving.py", "if not isinstance(error, Unavailable):", "if True:")],
    "store-notice": [Patch("jobs/scheduler.py", "if trouble and lasting and", "if False and")],
    "standstill-notice": [Patch("jobs/standstill.py", "if why := cause(job):", "if why := None:")],
    "beacon": [Patch("commands/jobs.py", "if status and status.trouble:", "if False:")],
    "late-events": [Patch("events/outbox.py", "self._notified + events", "self._notified")],
    "end-notice": [Patch("jobs/finish.py", "if entry.announced != state:", "if False:")],
    "last-words": [
        Patch("jobs/service.py", "await finish.announce_failure(scheduler, job, job.error)", "job.entry_changed = True")
    ],
    # The queue.
    "first-listing": [Patch("jobs/service.py", "if self._session.inventory.sources:", "if False:"), _NO_HOPE],
    "unread-store": [Patch("jobs/service.py", "if not self._told and", "if False and")],
    "others-gpus": [Patch("jobs/held_gpus.py", "if owner not in own_owners]", "if False]")],
    "share-gpus": [Patch("jobs/dealer.py", "{}, dealt.parts.get(name)", "{}, None")],
    "held-gpus": [Patch("plan/assign.py", "if len(best) == nodes:", "if False:")],
    "priority": [Patch("store/jobs.py", "return -self.priority, self.queued_at", "return 0, self.queued_at")],
    "failed-after": [Patch("jobs/dependencies.py", "_ENDINGS.get(state, state)", '"done"')],
    "withdrawal": [Patch("agent/shares.py", 'os.unlink(Records("shares").path(record["name"]))', "pass")],
    "runner": [Patch("agent/runner.py", "if not share.specs:", "if True:")],
    "stopped-parts": [
        Patch("jobs/board.py", "attempt.abandoned = True\n        self._changed", "pass\n        self._changed")
    ],
    "all-parts": [Patch("jobs/parts.py", 'if all(part.state == "done"', 'if any(part.state == "done"')],
    # Rentals.
    "release-hold": [
        Patch("agent/release_hold.py", "return None if holder() is None else _refusal()", "return None"),
        Patch("agent/release_hold.py", "if holder() is not None:", "if False:"),
        Patch("plan/groups.py", "snapshot.release_hold is not None", "False"),
        Patch("plan/pools.py", " or self.snapshot.release_hold is not None", ""),
        Patch("plan/placement.py", "if snapshot.release_hold is not None:", "if False:"),
    ],
    "second-check": [Patch("releasing/steps.py", "self._check_unused(look)", "pass")],
    "recent-check": [Patch("providers/account.py", "if not in_time():", "if False:")],
    "same-instance": [
        Patch("releasing/steps.py", 'raise Stays("wrong_instance", why,', 'Stays("wrong_instance", why,')
    ],
    "unchanged-outputs": [Patch("releasing/collect.py", "if await agent.seal(one.remote) != one.seal:", "if False:")],
    "outputs-last": [
        Patch("releasing/steps.py", "await collect.check_unchanged(agent, collected)", "pass"),
        Patch(
            "releasing/steps.py", "in_time = await", "await collect.check_unchanged(agent, collected); in_time = await"
        ),
    ],
    "confirmation": [Patch("releasing/calling.py", "if shows_released(", "if accepted or shows_released(")],
    "silent-host": [Patch("releasing/calling.py", "await self._answers(host)", "False")],
    "spent-records": [Patch("releasing/looking.py", "agent.forget_tasks(spent)", "pass")],
    "keep": [Patch("sources/policies.py", "[: policy.keep]", "[:0]")],
    "lapsing-hold": [Patch("agent/release_hold.py", ' and procs.uptime_s() < record["until"]', "")],
}


def source(file, without=None):
    """The text of a file of the package, such as `agent/locks.py`."""
    text = (PACKAGE / file).read_text()
    for patch in SAFEGUARDS.get(without, ()):
        if patch.file == file:
            assert text.count(patch.text) == 1, f"the patch for {without} no longer fits {file}"
            text = text.replace(patch.text, patch.instead)
    return text


def take_out(safeguard):
    """Have this process import the package without a safeguard. The files stay as they are."""
    assert "fleetctl" not in sys.modules, "the package has been imported already"
    patched = {(PACKAGE / patch.file).resolve(): source(patch.file, safeguard) for patch in SAFEGUARDS[safeguard]}

    class Loader(SourceFileLoader):
        def get_code(self, _):
            return compile(patched[Path(self.path).resolve()], self.path, "exec")

    class Finder:
        def find_spec(self, name, path, target=None):
            spec = PathFinder.find_spec(name, path) if name.startswith("fleetctl.") else None
            if spec and spec.origin and Path(spec.origin).resolve() in patched:
                spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder())
