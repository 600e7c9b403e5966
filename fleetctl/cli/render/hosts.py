"""The table of `hosts`: what the inventory and its sources list."""

import collections

from fleetctl.cli.render.lines import Cell, Line, hanging, stacked
from fleetctl.cli.render.tables import table
from fleetctl.report import HostReport, Report
from fleetctl.text import count, plain, some


def _login(host: HostReport) -> str:
    """user@address:port. The user and the port are left out if the ssh config cannot be read."""
    if host.address == "local" and host.port is None:
        return "local"
    user = f"{host.user}@" if host.user else ""
    address = f"[{host.address}]" if ":" in (host.address or "") else host.address
    port = f":{host.port}" if host.port else ""
    return f"{user}{address}{port}"


def _listed_row(host: HostReport) -> list[Cell]:
    price = "" if host.usd_per_hour is None else f"{host.usd_per_hour:.2f}"
    tags = plain(" ".join(host.tags))
    return [host.name, plain(_login(host)), host.listed_gpus or "", price, host.source or "", tags]


def host_table(report: Report, width: int | None) -> list[Line]:
    usable = [host for host in report.hosts if host.state != "skipped"]
    cost = sum(host.usd_per_hour or 0 for host in usable)
    footer = [[(count(len(usable), "host") + (f", ${cost:,.2f} an hour." if cost else "."), "bold")]]
    reasons: dict[str, list[str]] = collections.defaultdict(list)
    for host in report.hosts:
        if host.state == "skipped":
            reasons[host.reason or ""].append(host.name)
    for reason, names in reasons.items():
        footer += hanging([("Left out: ", "dim")], f"{some(names, 12)}: {plain(reason)}", width)
    rows = [_listed_row(host) for host in usable]
    return stacked(table(["HOST", "LOGIN", "GPUS", ">$/H", "SOURCE", "TAGS"], rows, width, ["SOURCE", "GPUS"]), footer)
