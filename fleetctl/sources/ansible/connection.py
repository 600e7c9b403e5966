"""Turning a host's Ansible variables into its address and login settings."""

import re
import shlex
from typing import NamedTuple

from msgspec.structs import replace

from fleetctl import files
from fleetctl.inventory.hosts import default_name, is_address, is_user, safe_name
from fleetctl.model import Host, Login, Route
from fleetctl.sources.entries import error_at, hosts_at, port_at

# If both spellings are set, at any level, Ansible's ssh plugin uses the one that contains `ssh`.
_ADDRESS = ("ansible_ssh_host", "ansible_host")
_PORT = ("ansible_ssh_port", "ansible_port")
_USER = ("ansible_ssh_user", "ansible_user")
_KEY = ("ansible_ssh_private_key_file", "ansible_private_key_file")
_ARGUMENTS = ("ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args")
PRIORITY = "ansible_group_priority"
NEEDED = frozenset((*_ADDRESS, *_PORT, *_USER, *_KEY, *_ARGUMENTS, "ansible_connection", PRIORITY))
_OVER_SSH = ("ssh", "smart", "paramiko", "paramiko_ssh")
_JUMP_BY_COMMAND = re.compile(r"(?i:ProxyCommand)[= ]ssh (?:-q )?(?:-W %h:%p (?:-q )?([\w@.-]+)|([\w@.-]+) -W %h:%p)$")


class Value(NamedTuple):
    text: str | None
    """Empty if it is unset, and None if it is a list or a mapping."""
    where: str


Variables = dict[str, Value]


def _setting(variables: Variables, *names: str) -> tuple[str, str]:
    """Return the value and the location of the first of these variables that is set. Later ones are not checked."""
    for name in names:
        text, where = variables.get(name, Value("", ""))
        if text is None:
            raise error_at(where, f"{name} is a list or a mapping, or a template without quotes", "write its value out")
        if "{{" in text or "{%" in text:
            raise error_at(where, f"{name} is a template, which only Ansible can fill in", "write its value out")
        if text.lstrip().startswith("$ANSIBLE_VAULT"):
            raise error_at(where, f"{name} is encrypted with Ansible Vault", "write its value out")
        if "\0" in text:
            raise error_at(where, f"{name} holds a NUL character", "remove it")
        if text.strip():
            return text.strip(), where
    return "", ""


def _name_from_address(variables: Variables) -> str:
    port, at = _setting(variables, *_PORT)
    return default_name(_setting(variables, *_ADDRESS)[0], port_at(port, at) if port else None)


def to_host(name: str, where: str, variables: Variables, tags: tuple[str, ...], folder: str) -> Host:
    if "{{" in name:
        raise error_at(where, "this host's name is a template", "rename the host")
    host = Host(name=safe_name(name) or _name_from_address(variables), tags=tags)
    connection = _setting(variables, "ansible_connection")[0].rpartition(".")[2]
    if connection == "local":
        return replace(host, local=True)
    if connection and connection not in _OVER_SSH:
        return replace(host, skipped=f"Ansible reaches it by {safe_name(connection)}, and not by SSH")
    address, at = _setting(variables, *_ADDRESS)
    if not is_address(address or name):
        fix = "give a name or an IP address alone, with ansible_user and ansible_port for the rest"
        raise error_at(at or where, f"{'ansible_host' if address else 'this host'} is not an address", fix)
    user, at = _setting(variables, *_USER)
    if user and not is_user(user):
        raise error_at(at, "ansible_user is not a user name", "correct it, and put a comment on a line of its own")
    port, at = _setting(variables, *_PORT)
    number = port_at(port, at) if port else None
    key = _setting(variables, *_KEY)[0]
    login = Login(user=user or None, key=files.under(folder, key) if key else None)
    for variable in _ARGUMENTS:
        arguments, at = _setting(variables, variable)
        if arguments:
            passed = _passed_to_ssh(arguments, at, folder)
            login, number = login.over(passed.login), number or passed.routes[0].port
    return replace(host, routes=(Route(address or name, number),), login=login)


def _passed_to_ssh(arguments: str, where: str, folder: str) -> Host:
    try:
        words = shlex.split(arguments)
    except ValueError:
        raise error_at(where, "a quote in ssh's arguments is not closed", "close it") from None
    # `ssh -W` is how a jump host was written before ProxyJump, and many inventories still have it.
    words = [_JUMP_BY_COMMAND.sub(r"ProxyJump=\1\2", word) for word in words]
    return hosts_at(shlex.join(["ssh", "host", *words]), where, folder)[0]
