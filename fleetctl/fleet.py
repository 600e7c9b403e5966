"""`Fleet`, the public API. Each method only calls the command of the same name."""

import contextlib
import numbers
import os
import shlex
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from fleetctl import inventory as inventories
from fleetctl.commands import tune as tuning
from fleetctl.commands.cancel import cancel
from fleetctl.commands.clean import clean
from fleetctl.commands.disconnect import disconnect
from fleetctl.commands.drain import set_drained
from fleetctl.commands.fill import rebalance, top_up
from fleetctl.commands.forget import forget
from fleetctl.commands.handoff import handoff
from fleetctl.commands.hosts import list_hosts
from fleetctl.commands.jobs import list_jobs
from fleetctl.commands.logs import logs
from fleetctl.commands.metrics import metrics
from fleetctl.commands.period_report import report
from fleetctl.commands.ps import ps
from fleetctl.commands.release import release
from fleetctl.commands.restart import restart
from fleetctl.commands.results import results
from fleetctl.commands.retry import retry
from fleetctl.commands.rollback import rollback
from fleetctl.commands.run import run
from fleetctl.commands.stop import stop
from fleetctl.commands.submit import submit
from fleetctl.commands.wait import wait
from fleetctl.errors import UsageError
from fleetctl.inventory.values import parse_duration_s
from fleetctl.jobs.progress import Hooks
from fleetctl.report import CleanReport, JobsReport, LogLine, PeriodReport, Problem, Report, TuneReport
from fleetctl.session.controller import Controller
from fleetctl.session.selection import OneOrMore, Selection
from fleetctl.text import encodable

Value = str | float | os.PathLike[str]
Params = Mapping[str, Value]


def _text(what: str, value: object) -> str:
    """Spell a value that a program passes as the inventory and the command line would."""
    if not isinstance(value, str | numbers.Number | os.PathLike):
        raise UsageError("usage", f"{what} is {type(value).__name__}", "pass text or a number")
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else str(value).lower()
    if "\0" in text or encodable(text) != text:
        raise UsageError("usage", f"{what} holds a character that no command can take", "remove it")
    return text


def _texts(what: str, values: object) -> list[str]:
    many = values if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]
    return [_text(what, value) for value in many]


def _as_text(given: Params | None) -> dict[str, str]:
    return {name: _text(f"the parameter {name}", value) for name, value in (given or {}).items()}


def _job_keys(**given: object) -> dict[str, object]:
    present = {key: value for key, value in given.items() if value not in (None, {}, (), [])}
    as_lists = {key: _texts(key, present[key]) for key in present.keys() & {"after", "hosts", "gpu", "collect"}}
    return {
        key: value if isinstance(value, dict) else as_lists.get(key) or _text(key, value)
        for key, value in present.items()
    }


def _window_s(window: float | str) -> float:
    seconds = parse_duration_s(str(window))
    if seconds is None or seconds < 1:
        raise UsageError(
            "usage", f"the window {window!r} is not a duration of 1s or more", "pass seconds, or text such as '5m'"
        )
    return seconds


class Fleet:
    """The hosts of one inventory. Use it with `async with`: connections stay open from one call to the next.

    Selectors are names or globs of hosts and workers, or `tag:NAME`, and `!` before one excludes. `pool` and `gpu`
    narrow them. A host that fails is an entry in the report's `errors`, not an exception. A wrong inventory or selector
    raises UsageError.
    """

    def __init__(
        self, inventory: str | os.PathLike[str] | None = None, *, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        """`on_progress` is called with the number of hosts done and the number in all."""
        self._controller = Controller(inventories.load(inventory), on_progress)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Workers go on running."""
        await self._controller.close()

    async def disconnect(self, *, dry_run: bool = False) -> Report:
        """End the process that keeps the command line's connections. A `Fleet` has connections of its own."""
        return await disconnect(dry_run)

    async def hosts(self, *selectors: str) -> Report:
        """What the inventory and its sources list, and what they leave out. It connects to no host."""
        return await list_hosts(self._controller, Selection(selectors))

    async def ps(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, window: float | str = "10m"
    ) -> Report:
        """GPUs and workers as they are now. Rates are over the last `window`, in seconds or as text such as `5m`."""
        return await ps(self._controller, Selection(selectors, pool, gpu), _window_s(window), "brief")

    async def metrics(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, window: float | str = "10m"
    ) -> str:
        """What `ps` finds, in Prometheus's text format. What was not read is left out."""
        reading = await metrics(self._controller, Selection(selectors, pool, gpu), _window_s(window))
        return reading.samples.to_text()

    async def report(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        since: float | str = "24h",
        html: str | os.PathLike[str] | None = None,
    ) -> PeriodReport:
        """Money, work and crashes over the last `since`, from the journal. With `html`, it writes a page there."""
        length_s = parse_duration_s(str(since))
        if length_s is None:
            raise UsageError("usage", f"{since!r} is not a duration", "pass seconds, or text such as '24h'")
        inventory, now = self._controller.inventory, self._controller.clock.time()
        return report(inventory, Selection(selectors, pool, gpu), length_s, now, None if html is None else Path(html))

    async def top_up(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, dry_run: bool = False
    ) -> Report:
        """Start workers until every target is met. It never stops a running worker."""
        return await top_up(self._controller, Selection(selectors, pool, gpu), dry_run)

    async def rebalance(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, dry_run: bool = False
    ) -> Report:
        """Start and stop workers until every target is met, without undoing what a person did. It notifies too."""
        return await rebalance(self._controller, Selection(selectors, pool, gpu), dry_run)

    async def stop(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        all: bool = False,
        adopted: bool = False,
        dry_run: bool = False,
    ) -> Report:
        """End workers and all that they started. An adopted one needs its exact name, or `adopted`."""
        return await stop(self._controller, Selection(selectors, pool, gpu), all, adopted, dry_run)

    async def restart(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        all: bool = False,
        outdated: bool = False,
        adopted: bool = False,
        batch: int | None = None,
        dry_run: bool = False,
        rollback: bool = True,
    ) -> Report:
        """Replace one worker of each pool, then one on each host (or `batch` in all) at a time.

        It halts at the first failure, and puts the previous revision back unless `rollback` is false.
        """
        return await restart(
            self._controller,
            Selection(selectors, pool, gpu),
            everything=all,
            outdated=outdated,
            adopted=adopted,
            batch=batch,
            rollback=rollback,
            dry_run=dry_run,
        )

    async def rollback(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        batch: int | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Roll out each pool's previous good revision, and reject the present one. It edits no local file."""
        return await rollback(self._controller, Selection(selectors, pool, gpu), batch, dry_run)

    async def tune(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        window_s: float = 60,
        max: int = 16,
        apply: bool = False,
        dry_run: bool = False,
    ) -> TuneReport:
        """Find the best count for each GPU model by trial, without asking. If cancelled, it restores the counts."""
        selection = Selection(selectors, pool, gpu)
        return await tuning.tune(self._controller, selection, window_s, max, apply, dry_run, tuning.Hooks())

    async def release(self, *hosts: str, destroy: bool = False, force: bool = False, dry_run: bool = False) -> Report:
        """Stop rentals, or destroy them, without asking. Unless forced, one that is in use or unreadable stays."""
        return await release(self._controller, Selection(hosts), destroy, force, dry_run)

    async def drain(self, *hosts: str, dry_run: bool = False) -> Report:
        """Start nothing new on these hosts, from any controller. What runs there goes on."""
        return await set_drained(self._controller, Selection(hosts), True, dry_run)

    async def undrain(self, *hosts: str, dry_run: bool = False) -> Report:
        """Let workers and tasks start on these hosts again."""
        return await set_drained(self._controller, Selection(hosts), False, dry_run)

    async def clean(self, *hosts: str, older_than: float | str = "7d", dry_run: bool = False) -> CleanReport:
        """Remove fleetctl's own old logs, records and unused revisions: here and on every host, or on these hosts."""
        seconds = parse_duration_s(str(older_than))
        if not seconds:
            raise UsageError("usage", f"{older_than!r} is not a duration above 0", "pass seconds, or text such as '7d'")
        return await clean(self._controller, Selection(hosts), seconds, dry_run)

    async def logs(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        lines: int = 20,
        follow: bool = False,
        grep: str | None = None,
        failed: bool = False,
    ) -> AsyncGenerator[LogLine | Problem]:
        """The last lines of each log, and with `follow` those still to come. What cannot be read is a Problem.

        With `failed`, the selectors are jobs, and only the logs of their failed and incomplete tasks are read.
        """
        async with contextlib.aclosing(
            logs(self._controller, Selection(selectors, pool, gpu), lines, follow, grep, failed)
        ) as stream:
            async for item in stream:
                yield item

    async def results(self, job: str, params: Params | None = None, *, sort: str | None = None) -> JobsReport:
        """A job's tasks, each with its `result`. `sort` is a column of the table, with `-` for the highest first."""
        return (await results(self._controller, job, _as_text(params), sort))[0]

    async def run(
        self,
        job: str,
        params: Params | None = None,
        *,
        fresh: bool = False,
        dry_run: bool = False,
        priority: int | None = None,
        after: OneOrMore = None,
        hosts: OneOrMore = None,
        gpu: OneOrMore = None,
    ) -> JobsReport:
        """Run or resume a job, to its end. If this is cancelled, the tasks that have started go on."""
        keys = _job_keys(priority=priority, after=after, hosts=hosts, gpu=gpu)
        return await run(self._controller, job, _as_text(params), fresh, dry_run, Hooks(), keys)

    async def submit(
        self,
        command: str | Sequence[Value],
        *,
        name: str | None = None,
        each: Mapping[str, Value | Iterable[Value]] | None = None,
        priority: int | None = None,
        after: OneOrMore = None,
        hosts: OneOrMore = None,
        gpu: OneOrMore = None,
        gpu_count: int | None = None,
        vram: str | None = None,
        nodes: int | None = None,
        per_host: int | None = None,
        retries: int | None = None,
        env: Params | None = None,
        metrics: Mapping[str, str] | None = None,
        workdir: str | None = None,
        collect: OneOrMore = None,
        folder: str | os.PathLike[str] = ".",
        dry_run: bool = False,
    ) -> JobsReport:
        """Queue a line for the shell, or a list of arguments, with a frozen copy of `folder`. It does not wait."""
        words = [command] if isinstance(command, str) else [shlex.join(_text("an argument", word) for word in command)]
        swept = {key: _texts(f"a value of {key}", values) for key, values in (each or {}).items()}
        keys = _job_keys(
            each=swept,
            priority=priority,
            after=after,
            hosts=hosts,
            gpu=gpu,
            gpu_count=gpu_count,
            vram=vram,
            nodes=nodes,
            per_host=per_host,
            retries=retries,
            env=_as_text(env),
            metrics=dict(metrics or {}),
            workdir=workdir,
            collect=collect,
        )
        return await submit(self._controller, words, name, keys, Path(folder).absolute(), dry_run, Hooks())

    async def wait(self, *jobs: str, timeout: float | str | None = None) -> JobsReport:
        """Wait until these jobs, or all, have ended. The report is `ok` if all are done. At the timeout, they go on."""
        seconds = None if timeout is None else parse_duration_s(str(timeout))
        if seconds is None and timeout is not None:
            raise UsageError("usage", f"{timeout!r} is not a duration", "pass seconds, or text such as '2h'")
        return await wait(self._controller, jobs, seconds)

    async def forget(self, job: str, params: Params | None = None, *, dry_run: bool = False) -> JobsReport:
        """Drop an ended job and its results, as `jobs --forget` does."""
        return await forget(self._controller, job, _as_text(params), dry_run)

    async def retry(
        self,
        job: str,
        params: Params | None = None,
        *,
        tasks: Sequence[str] = (),
        lost: bool = False,
        dry_run: bool = False,
    ) -> JobsReport:
        """Run the failed tasks again, or the named ones, with the job as it now stands."""
        return await retry(self._controller, job, _as_text(params), tasks, lost, dry_run, Hooks())

    async def cancel(
        self, job: str, params: Params | None = None, *, dry_run: bool = False, requeue: bool = False
    ) -> JobsReport:
        """Stop a job, which `run` resumes, or one task such as `JOB.3`, which `requeue` puts back into the queue."""
        return await cancel(self._controller, job, _as_text(params), dry_run, requeue)

    async def handoff(self, *, dry_run: bool = False) -> JobsReport:
        """Deal the queue's waiting tasks out to the hosts, which then work through them with no controller."""
        return await handoff(self._controller, dry_run)

    async def jobs(self, job: str | None = None, params: Params | None = None) -> JobsReport:
        """The jobs that were run from this machine."""
        return await list_jobs(self._controller, job, _as_text(params))
