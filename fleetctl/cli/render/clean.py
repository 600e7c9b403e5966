"""The output of `clean`: what was removed in each place, and the room that jobs' folders take."""

from fleetctl.cli.render.lines import Cell, Line, hanging
from fleetctl.cli.render.tables import table
from fleetctl.report import Cleaned, CleanReport
from fleetctl.text import count


def _size(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):,.1f} {unit}"
    return f"{size} B"


def _room(sizes: list[int | None]) -> str:
    known = _size(sum(filter(None, sizes)))
    return known if None not in sizes else f"over {known}" if any(sizes) else "?"


def _row(place: Cleaned) -> list[Cell]:
    counts = [f"{number:,}" if number else "" for number in (place.logs, place.records, place.revisions)]
    room = _room(list(place.job_folders.values())) if place.job_folders else ""
    return [place.name, *counts, _size(place.freed_bytes or 0), room]


def cleaned_lines(report: CleanReport, width: int | None, quiet: bool) -> list[Line]:
    places = [place for place in (report.controller, *report.hosts) if place]
    shown = [place for place in places if place.paths or (place.job_folders and not quiet)]
    if quiet and not shown:
        return []
    freed = ">TO FREE" if report.dry_run else ">FREED"
    headers = ["WHERE", ">LOGS", ">RECORDS", ">REVISION FILES", freed, ">JOBS' FOLDERS"]
    lines = table(headers, list(map(_row, shown)), width)
    removed = sum((place.logs or 0) + (place.records or 0) + (place.revisions or 0) for place in places)
    text = f"{'Would free' if report.dry_run else 'Freed'} {_size(report.freed_bytes)} in {count(removed, 'file')}."
    if report.dry_run and removed:
        text += " `--json` lists them."
    lines += hanging([], text if removed else "Nothing was found that is both old and unused.", width)
    if sizes := [size for place in places for size in (place.job_folders or {}).values()]:
        text = f"Jobs' folders are never removed. Summed over the hosts, they take {_room(sizes)}."
        if None in sizes:
            text += f" {count(sizes.count(None), 'folder')} could not be measured."
        lines += [] if quiet else hanging([], text, width)
    return lines + [line for note in report.notes for line in hanging([], [(note, "yellow")], width)]
