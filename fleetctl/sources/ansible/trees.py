"""Ansible's YAML, the JSON of `ansible-inventory --list`, and the files of group_vars and host_vars."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.inventory import document
from fleetctl.inventory.document import Node
from fleetctl.sources.ansible.connection import NEEDED, Value, Variables
from fleetctl.sources.ansible.groups import Groups
from fleetctl.sources.entries import error_at

_SUFFIXES = ("", ".yml", ".yaml", ".json")
_ASK_ANSIBLE = "let Ansible read it: {type: command, command: ansible-inventory -i FILE --list}"
_MOST_JSON_NODES = 300_000
_DEEPEST_FOLDER = 8


def _where(node: Node) -> str:
    return f"{node.file}:{node.line}" if node.line else node.file


def _parse(text: str, origin: str) -> Node:
    if text.lstrip().startswith("$ANSIBLE_VAULT"):
        raise error_at(f"{origin}:1", "this file is encrypted, and may say how to reach a host", _ASK_ANSIBLE)
    try:
        # Read tagged values as plain text. An encrypted one is still recognisable, and is refused only if it is needed.
        return document.parse(re.sub(r"(?<=\s)!(vault|vault-encrypted|unsafe)(?=\s)", "!!str", text), origin)
    except FleetError as error:
        # What looks to YAML like a tag or an alias is often an unquoted password, so the error must not repeat it.
        raise FleetError("source", re.sub(r"takes [!*]\S*", "takes this value", error.message), error.fix) from None


def _mapping(node: Node, what: str) -> dict[str, Node]:
    if node.value is not None and not isinstance(node.value, dict):
        fix = "write `key: value` lines, as in an Ansible inventory, or list one host a line"
        raise error_at(_where(node), f"{what} must be a mapping", fix)
    return node.mapping()


def _variables(node: Node) -> Variables:
    return {
        key: Value(None if isinstance(item.value, list | dict) else item.value or "", _where(item))
        for key, item in _mapping(node, "variables").items()
        if key in NEEDED
    }


def _members(node: Node, from_json: bool) -> dict[str, Node]:
    """A group's hosts or children: a mapping, a single name, or in JSON a list of names."""
    if isinstance(node.value, str) or (from_json and isinstance(node.value, list)):
        return {item.text(): Node(None, item.file, item.line) for item in node.items()}
    return _mapping(node, f"`{node.key}`")


def _add_group(groups: Groups, name: str, node: Node, from_json: bool) -> None:
    group = groups.group(name, _where(node))
    bare = from_json and isinstance(node.value, list)
    sections = {"hosts": node} if bare else _mapping(node, "a group")
    for key, section in sections.items():
        if key == "vars":
            group.variables.update(_variables(section))
        elif key == "hosts":
            for pattern, item in _members(section, from_json).items():
                if pattern in NEEDED or pattern in ("vars", "children"):
                    raise error_at(_where(item), f"`{pattern}` stands where a host should", "check its indentation")
                groups.add_hosts(pattern, name, _variables(item), _where(item))
        elif key == "children":
            for child, item in _members(section, from_json).items():
                _add_group(groups, child, item, from_json)
                groups.groups[child].parents[name] = _where(item)
        else:
            cause = f"an Ansible group has hosts, vars and children, and `{name[:40]}` has `{key[:40]}`"
            raise error_at(_where(section), cause, "check its spelling and its indentation")


def read_yaml(text: str, origin: str) -> Groups:
    top = _mapping(_parse(text, origin), "an Ansible inventory")
    if "plugin" in top and isinstance(top["plugin"].value, str):
        raise error_at(_where(top["plugin"]), "this sets up one of Ansible's inventory plugins", _ASK_ANSIBLE)
    groups = Groups(origin)
    for name, node in top.items():
        _add_group(groups, name, node, from_json=False)
    return groups


def _tree(value: object, origin: str, made: Iterator[int], path: tuple[str, ...] = ()) -> Node:
    """`made` counts the nodes. A host's variables are left out unless they are needed, since they can be many."""
    if next(made) > _MOST_JSON_NODES:
        raise error_at(
            origin, f"this has more than {_MOST_JSON_NODES:,} hosts, groups and settings", "list a part of it"
        )
    if isinstance(value, dict):
        if wrapped := value.get("__ansible_vault") or value.get("__ansible_unsafe"):
            return _tree(wrapped, origin, made, path)
        of_host = len(path) == 3 and path[:2] == ("_meta", "hostvars")
        kept = (key for key in value if not of_host or key in NEEDED)
        return Node({key: _tree(value[key], origin, made, (*path, key)).under(key, 0) for key in kept}, origin, 0)
    if isinstance(value, list):
        return Node([_tree(item, origin, made, path) for item in value], origin, 0)
    return Node(None if value is None else str(value), origin, 0)


def read_json(parsed: object, origin: str) -> Groups:
    top = _tree(parsed, origin, itertools.count()).mapping()
    meta = _mapping(top.pop("_meta"), "`_meta`") if "_meta" in top else {}
    groups = Groups(origin)
    for name, node in top.items():
        _add_group(groups, name, node, from_json=True)
    hostvars = _mapping(meta["hostvars"], "`hostvars`") if "hostvars" in meta else {}
    for name, node in hostvars.items():
        if name in groups.hosts:
            groups.hosts[name].variables.update(_variables(node))
    return groups


class VarsFolders:
    """The group_vars and host_vars beside an inventory. Each file is read once."""

    def __init__(self, folder: str | None) -> None:
        self._folders = {
            kind: Path(folder, kind)
            for kind in ("group_vars", "host_vars")
            if folder and os.path.isdir(os.path.join(folder, kind))
        }
        self._read: dict[tuple[str, str], Variables] = {}

    def read(self, kind: str, name: str) -> Variables:
        if kind not in self._folders or "/" in name or name.startswith("."):
            return {}
        if (kind, name) not in self._read:
            # As in Ansible, the first of these that exists hides the others.
            found = next(filter(os.path.exists, (self._folders[kind] / (name + end) for end in _SUFFIXES)), None)
            self._read[kind, name] = _read_vars(found, 0) if found else {}
        return self._read[kind, name]


def _read_vars(path: Path, depth: int) -> Variables:
    if not os.path.isdir(path):
        return _variables(_parse(files.read_text(path), str(path)))
    if depth > _DEEPEST_FOLDER:
        raise error_at(str(path), f"folders are nested more than {_DEEPEST_FOLDER} deep", "check for a loop of links")
    try:
        inside = sorted(path.iterdir())
    except OSError as error:
        raise error_at(str(path), f"cannot read this folder: {error.strerror}", "check its mode") from None
    variables: Variables = {}
    for item in inside:
        wanted = item.suffix in (("",) if os.path.isdir(item) else _SUFFIXES)
        if wanted and not item.name.startswith(".") and not item.name.endswith("~"):
            variables.update(_read_vars(item, depth + 1))
    return variables
