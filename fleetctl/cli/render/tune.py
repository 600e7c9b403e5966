"""The output of `tune`: what it is about to do, how far it is, and each group's curve."""

from collections.abc import Sequence

from fleetctl.cli.render.lines import Cell, Line, bar, hanging, stacked
from fleetctl.cli.render.summary import amount
from fleetctl.cli.render.tables import table
from fleetctl.cli.render.workers import fold_names
from fleetctl.commands.tune import Proposal
from fleetctl.report import TuneGroup, TuneReport
from fleetctl.text import count, duration, plain, some

_BAR = 30


def _title(group: TuneGroup) -> str:
    return f"{group.pool} on {group.model}" if group.model else group.pool


def proposal_lines(proposal: Proposal, width: int | None) -> list[Line]:
    rows: list[list[Cell]] = [
        [
            group.pool,
            group.model or "per host",
            f"{len(group.hosts):,}",
            str(group.before),
            some(group.tried_on) or "-",
            " ".join(fold_names(names, host) for host, names in workers.items() if names) or "-",
        ]
        for group, workers in zip(proposal.groups, proposal.workers, strict=True)
    ]
    text = f"It stops and starts workers for about {duration(proposal.seconds)}, plus their time to load"
    text += ", and then restores the counts."
    return stacked(
        table(["POOL", "MODEL|cut", ">HOSTS", ">NOW", "TRIED ON", "MAY STOP"], rows, width), hanging([], text, width)
    )


def progress_line(group: TuneGroup) -> Line:
    so_far = "  ".join(f"{t.per_gpu}: {'failed' if t.failed else amount(t.per_hour)}" for t in group.trials)
    state = (f"best {group.best}", "green") if group.best else (group.reason, "cyan")
    return [(f"{_title(group)}  ", "bold"), state, (f"  {so_far}" if so_far else "", "dim")]


def _curve(group: TuneGroup, width: int | None) -> list[Line]:
    top, rows = max((trial.per_hour for trial in group.trials), default=0) or 1, list[list[Cell]]()
    for trial in group.trials:
        is_best = trial.per_gpu == group.best
        marks = [word for word, holds in (("best", is_best), ("now", trial.per_gpu == group.before)) if holds]
        rows.append(
            [
                f"  {trial.per_gpu}",
                bar(trial.per_hour / top, _BAR, "green" if is_best else "cyan"),
                [("failed", "red")] if trial.failed else f"{amount(trial.per_hour)}/h",
                [(", ".join(marks), "green" if is_best else "dim")],
            ]
        )
    heading = hanging([(_title(group), "bold"), (f" ({some(group.hosts, 3)}): ", "dim")], _outcome(group), width)
    return heading + table([">", "|bar", ">", ""], rows, width, ["|bar"])


def _outcome(group: TuneGroup) -> str:
    if group.best is None:
        return group.reason
    if group.best == group.before:
        return f"{group.before} stays; {group.reason}"
    gain = "" if group.gain is None else f", {group.gain:+.0%} work"
    saved = f", saves ${group.usd_saved_per_hour:,.2f} an hour" if group.usd_saved_per_hour else ""
    if group.doubt:
        return f"{group.before} stays; {group.best} may be better, but {group.doubt}"
    return f"{group.before} -> {group.best}{gain}{saved}; {group.reason}"


def results(report: TuneReport, width: int | None, quiet: bool) -> list[Line]:
    changed = [group for group in report.groups if group.best not in (None, group.before) and not group.doubt]
    shown = [group for group in report.groups if not quiet or group in changed or group.doubt]
    groups: Sequence[TuneGroup] = () if report.dry_run else shown
    notes = [line for note in report.notes for line in hanging([], [(plain(note), "yellow")], width)]
    closing: list[Line] = []
    if report.dry_run and report.ok:
        closing = [[("Dry run: nothing was changed.", "bold")]]
    elif changed and report.ok and not report.applied and not quiet:
        text = (
            f"The counts are as they were. Put {count(len(changed), 'new count')} into the inventory, or use --apply."
        )
        closing = hanging([], [(text, "bold")], width)
    return stacked(*(_curve(group, width) for group in groups), notes, closing)
