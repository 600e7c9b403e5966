"""Reading Ansible inventories by Ansible's own rules. Only the variables that say how to reach a host are used."""

import os

from fleetctl.errors import FleetError
from fleetctl.model import Host
from fleetctl.sources.ansible.connection import to_host
from fleetctl.sources.ansible.groups import Groups
from fleetctl.sources.ansible.ini import read_ini
from fleetctl.sources.ansible.trees import VarsFolders, read_json, read_yaml


def from_ini(text: str, origin: str, folder: str) -> list[Host]:
    return _hosts(read_ini(text, origin), origin, folder)


def from_yaml(text: str, origin: str, folder: str) -> list[Host]:
    return _hosts(read_yaml(text, origin), origin, folder)


def from_json(document: object, origin: str, folder: str) -> list[Host]:
    try:
        return _hosts(read_json(document, origin), origin, folder)
    except RecursionError:
        raise FleetError("source", f"{origin} is nested too deep", "check that this is the file you meant") from None


def _hosts(groups: Groups, origin: str, folder: str) -> list[Host]:
    # A command's output has no folder of its own, and so no group_vars.
    vars_folders = VarsFolders(folder if os.path.isabs(origin) else None)
    hosts = []
    for name, member, group_names in groups.hosts_with_groups():
        layers = [groups.groups[group].variables for group in group_names]
        layers += [vars_folders.read("group_vars", group) for group in group_names]
        layers += [member.variables, vars_folders.read("host_vars", name)]
        variables = {key: value for layer in layers for key, value in layer.items()}
        tags = tuple(sorted(set(group_names) - {"all", "ungrouped"}))
        hosts.append(to_host(name, member.where, variables, tags, folder))
    return hosts
