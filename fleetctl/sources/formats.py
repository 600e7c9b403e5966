"""Recognising the format of a file or a command's output: a host list, an Ansible inventory or a provider's JSON."""

import itertools
import json
import re
import unicodedata
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import MAX_RANGE, is_address
from fleetctl.model import Host
from fleetctl.providers.instance import Instance
from fleetctl.providers.registry import PROVIDERS
from fleetctl.sources.hostfiles import lines as host_lines
from fleetctl.sources.hostfiles import table as host_table
from fleetctl.text import lines_of

_MOST_LINES = 500_000
_MOST_CHARACTERS = 32_000_000
_LONGEST_LINE = 1_000_000
_MOST_JSON_VALUES = 1_000_000

# Byte order marks from concatenated files, zero-width spaces from web pages, and colour codes from terminals.
_INVISIBLE = re.compile(r"[\ufeff\u200b]|\x1b\[[0-9;]*m")
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_JSON_START = re.compile(r"^(?:\{|\[\s*(?:[{\]\"]|\Z))", re.MULTILINE)
_YAML_START = re.compile(r"---(\s|$)|%YAML|- |plugin: |\$ANSIBLE_VAULT|[\"']?[\w.-]+[\"']? *:(\s+[#&{\[].*|\s*)$")
_SECTION = re.compile(r"\[([^\[\]]+)\]\s*([#;].*)?")
_ANSIBLE_HOST = re.compile(r"[^#]*\sansible_\w+=|[\w.-]*\[([A-Za-z]:[A-Za-z]|\w+:\w+:[0-9]+|:[0-9]+)\]")


def read_listing_file(path: Path) -> list[Host] | list[Instance]:
    """Read a host file. It may have been pasted together from several Markdown code blocks."""
    return read_listing(_CODE_FENCE.sub("", files.read_text(path)), str(path), str(path.parent))


def read_listing(text: str, origin: str, folder: str) -> list[Host] | list[Instance]:
    """Read hosts from text in any supported format.

    `origin` is the file's absolute path, or a phrase that names a command's output. Paths in the text are relative to
    `folder`.
    """
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text).replace("\xa0", " "))
    # The Vast CLI may print notices ahead of its JSON.
    start = _JSON_START.search(text.strip())
    _check_size(text, origin, is_json=bool(start))
    try:
        if start:
            return _json(text.strip()[start.start() :], origin, folder)
        return _require_hosts(_host_list(text, origin, folder), origin)
    except FleetError as error:
        raise FleetError("source", error.message, error.fix) from None


def _check_size(text: str, origin: str, is_json: bool) -> None:
    """Refuse text that is far too large, before parsing makes it many times larger."""
    if is_json:
        limits = [(sum(map(text.count, ",[{")), _MOST_JSON_VALUES, "values")]
    else:
        limits = [(text.count("\n"), _MOST_LINES, "lines"), (len(text), _MOST_CHARACTERS, "characters")]
        longest = max(map(len, itertools.islice(lines_of(text), _MOST_LINES)), default=0)
        limits.append((longest, _LONGEST_LINE, "characters on one line"))
    for found, most, what in limits:
        if found > most:
            fix = f"check that this is the list you meant; a list may give {MAX_RANGE:,} hosts"
            raise FleetError("source", f"{origin} has more than {most:,} {what}", fix)


def _require_hosts(hosts: list[Host], origin: str) -> list[Host]:
    # `ansible-inventory` prints an empty inventory, with status 0, for a file that it cannot read.
    if not hosts:
        raise FleetError("source", f"{origin} names no hosts", "list one host a line, or write [] for none")
    return hosts


def _host_list(text: str, origin: str, folder: str) -> list[Host]:
    lines = (line for line in map(str.strip, lines_of(text)) if line and line[0] not in "#;")
    first = next(lines, "")
    is_yaml = bool(_YAML_START.match(first))
    if is_yaml or _is_ini(first) or any(map(_is_ini, lines)):
        from fleetctl.sources import ansible

        read = ansible.from_yaml if is_yaml else ansible.from_ini
    else:
        read = host_table.read if host_table.recognises(text, origin) else host_lines.read
    return read(text, origin, folder)


def _is_ini(line: str) -> bool:
    if section := _SECTION.fullmatch(line):
        return not (":" in section[1] and is_address(section[1]))  # [2001:db8::4] is a host.
    return bool(_ANSIBLE_HOST.match(line))


def _is_ansible(document: object) -> bool:
    if not isinstance(document, dict):
        return False
    # Vast's `label_counts` may count a label called `hosts`.
    members = (
        group.get(key) for group in document.values() if isinstance(group, dict) for key in ("hosts", "children")
    )
    return "_meta" in document or any(isinstance(found, list | dict) for found in members)


def _json(text: str, origin: str, folder: str) -> list[Host] | list[Instance]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise FleetError("source", f"{origin} is JSON that is damaged or cut short", "save it again") from None
    # Ansible comes first, since a group may be called `instances`, `pods` or `data`.
    if _is_ansible(document):
        from fleetctl.sources import ansible

        return _require_hosts(ansible.from_json(document, origin, folder), origin)
    provider = next((provider for provider in PROVIDERS.values() if provider.recognises(document)), None)
    if provider is None:
        fix = "save the output of `vastai show instances --raw` or `ansible-inventory --list`, or list one host a line"
        raise FleetError("source", f"{origin} is JSON, but no provider's listing", fix)
    rows, cursor = provider.read_page(document)
    if cursor:
        raise FleetError("source", f"{origin} is one page of a longer listing", "save the whole listing")
    return list({instance.rental: instance for instance in map(provider.to_instance, rows)}.values())
