"""Hosts from CSV or TSV with a header."""

import itertools
import re

from msgspec.structs import replace

from fleetctl import files
from fleetctl.inventory.hosts import is_address, safe_name
from fleetctl.inventory.rows import Cells, find_header, plain_name, table_rows
from fleetctl.model import Host
from fleetctl.sources.entries import UniqueHosts, error_at, hosts_at, port_at
from fleetctl.sources.hostfiles.lines import with_login
from fleetctl.text import lines_of

# If a table has two headings for one field, the one that comes first in these lists is used.
_ADDRESS = ("ansible_host", "ssh_host", "address", "public_ip", "external_ip", "ip", "ip_address", "ipaddress", "ipv4")
_HOST = ("host", "hosts", "hostname", "host_name", "hostnames", "fqdn", "nodes", "servers", "machines")
_ALSO_ALIASES = ("node", "server", "machine")
"""Headings that could also be the name of a host in a plain list."""
_COLUMNS = {
    "address": _ADDRESS,
    "host": _HOST + _ALSO_ALIASES,
    "name": ("name", "alias"),
    "port": ("ansible_port", "ssh_port", "port"),
    "user": ("ansible_user", "ssh_user", "user", "username", "user_name", "login"),
    "key": ("ssh_key", "key_file", "identity_file", "identityfile", "key"),
    "jump": ("jump", "jump_host", "proxyjump", "proxy_jump", "bastion"),
    "tags": ("tags", "tag", "groups", "group"),
}
_SIMILAR_WORDS = {
    "address": {"ip", "addr", "address"},
    "port": {"port", "sshport"},
    "user": {"user", "username", "login"},
}
_HEADINGS = _COLUMNS["address"] + _COLUMNS["host"] + _COLUMNS["name"]
_EMPTY = ("", "-", "n/a", "#n/a", "na", "nan", "null", "none", "\\n")


def _without_comments(text: str) -> str:
    # A first column may be headed `#`.
    return re.sub(r"(?m)^[ \t]*#(?![,;|]|\t.*\t).*", "", text)


def recognises(text: str, origin: str) -> bool:
    text = _without_comments(text)
    found = find_header(text, (), _HEADINGS)
    if found is None:
        return False
    *above, header = (line.removesuffix("\n") for line in itertools.islice(lines_of(text), found[1]))
    if origin.lower().endswith((".csv", ".tsv")):
        return True
    if found[0] in header.strip():
        first, *rest = header.split()
        may_be_user = len(rest) == 1 and not any(plain_name(rest[0]) in names for names in _COLUMNS.values())
        if first in _ALSO_ALIASES and may_be_user:
            fix = "call the column `host`, or write user@host"
            raise error_at(f"{origin}:{found[1]}", "this may be a header, or a host and its user", fix)
        return True
    # The file has one column. `host-name` and `ip-address` are valid host names, so only exact headings count.
    if header.strip(' \t"').lower().replace(" ", "_") not in (*_ADDRESS, *_HOST, "name"):
        return False
    if any(is_address(line.strip()) for line in above):
        fix = "remove this line, or those above it; write a host of this name as ssh://NAME"
        raise error_at(f"{origin}:{found[1]}", f"`{header.strip()}` may be a column's header, or a host", fix)
    return True


def read(text: str, origin: str, folder: str) -> list[Host]:
    text = _without_comments(text)
    _, header_line = find_header(text, (), _HEADINGS) or ("", 1)
    unique = UniqueHosts()
    columns: dict[str, str] = {}
    for line, row in table_rows(text, origin, (), _HEADINGS):
        columns = columns or _columns(row, f"{origin}:{header_line}")
        cells = {field: row[heading].strip() for field, heading in columns.items()}
        if all(plain_name(cell) == columns[field] for field, cell in cells.items()):
            continue  # A repeated header, from two exports joined together.
        for host in _hosts(cells, f"{origin}:{line}", folder):
            unique.add(host, f"{origin}:{line}")
    return unique.hosts()


def _columns(row: Cells, where: str) -> dict[str, str]:
    """Find the heading of each field. Other columns are ignored, unless one resembles a field that is missing."""
    columns = {}
    for field, headings in _COLUMNS.items():
        if heading := next((heading for heading in headings if heading in row), None):
            columns[field] = heading
    for field, words in _SIMILAR_WORDS.items():
        similar = [name for name in row if words & set(name.split("_")) and name not in columns.values()]
        if similar and field not in columns:
            fix = f"call it `{field}` if it is, and if not, give it a name without that word"
            raise error_at(where, f"the column `{similar[0][:40]}` may be the {field} for SSH", fix)
    return columns


def _hosts(cells: dict[str, str], where: str, folder: str) -> list[Host]:
    given = {field: cell for field, cell in cells.items() if cell.lower() not in _EMPTY}
    only_names = "address" not in cells and "host" not in cells
    entry = given.get("address") or given.get("host") or (given.get("name") if only_names else None)
    if entry is None:
        raise error_at(where, "this row has no address", "give it one, or remove the row")
    if {"total", "totals", "sum"} & {plain_name(given.get(field, "")) for field in ("address", "host", "name")}:
        raise error_at(where, "this row looks like a total, and not like a host", "remove the row")
    if re.fullmatch(r"[0-9.,]+(E\+[0-9]+)?", entry) and entry.count(".") != 3:
        raise error_at(where, "the address is a number", "format the column as text, and enter it again")
    port = port_at(given["port"], where) if "port" in given else None
    hosts = [with_login(host, given.get("user"), port, where) for host in hosts_at(entry, where, folder)]
    label = None if only_names else given.get("name") or (given.get("host") if "address" in given else None)
    if label and len(hosts) > 1:
        raise error_at(where, f"one name cannot serve {len(hosts)} hosts", "leave it out")
    login = {"key": files.under(folder, given["key"])} if "key" in given else {}
    if "jump" in given:
        for hop in given["jump"].split(","):
            hosts_at(f"ssh://{hop.strip().removeprefix('ssh://')}", where, folder)
        login["jump"] = given["jump"]
    # As a tag, NA may mean North America and not an empty cell.
    tagged = "tags" in given or cells.get("tags", "").lower() == "na"
    tags = tuple(re.findall(r"""[^\s,;|'"\[\]]+""", cells["tags"])) if tagged else ()
    return [
        replace(host, name=safe_name(label or "") or host.name, login=replace(host.login, **login), tags=tags)
        for host in hosts
    ]
