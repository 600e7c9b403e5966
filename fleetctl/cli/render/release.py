"""What `release` shows before it asks."""

from fleetctl.cli.render.lines import Cell, Line, hanging, stacked
from fleetctl.cli.render.tables import table
from fleetctl.commands.release import Proposal
from fleetctl.text import count


def proposal_lines(proposal: Proposal, force: bool, width: int | None) -> list[Line]:
    rows: list[list[Cell]] = [
        [
            host.name,
            host.instance or "",
            "?" if host.usd_per_hour is None else f"{host.usd_per_hour:.2f}",
            ", ".join(path.remote for path in (host.idle and host.idle.collect) or ()) or "nothing",
            [(effect.erases, "red")] if effect.erases else "nothing",
            effect.still_billed or "nothing",
        ]
        for host, effect in proposal.hosts
    ]
    caveat = "Whatever runs there is ended." if force else "One that is in use, or cannot be read, stays."
    text = f"This will {proposal.action} {count(len(rows), 'rental')}. {caveat}"
    text += " Jobs' uncollected outputs are fetched first."
    columns = ["HOST", "INSTANCE", ">$/H", "FETCHES FIRST", "ERASES", "STILL BILLED"]
    return stacked(table(columns, rows, width), hanging([], [(text, "bold")], width))
