"""What `--help` shows, and what a command that does not exist is answered with."""

import pkgutil
import re
import shlex
import sys
from unittest.mock import Mock

import click
import pytest
from click.testing import CliRunner

from fleetctl.cli import actions, fleetctl
from fleetctl.cli.declarations.examples import EXAMPLES
from fleetctl.cli.invocation import Invocation


def visible(group, path=()):
    for name, command in group.commands.items():
        if not command.hidden:
            yield " ".join((*path, name))
        if isinstance(command, click.Group):
            yield from visible(command, (*path, name))


def run(*arguments):
    return CliRunner().invoke(fleetctl, arguments, obj=Invocation())


def test_the_overview_fits_80_columns_and_has_an_example_under_each_command():
    shown = run("--help").output
    listed = re.findall(r"^  (\S+) +[A-Z].*[^.]\.\n +\$ fleetctl (\S+)", shown, re.M)
    assert sorted(listed) == sorted((name, name) for name in visible(fleetctl) if " " not in name)
    assert max(map(len, shown.splitlines())) <= 80
    assert set(EXAMPLES) == set(visible(fleetctl))


@pytest.mark.parametrize("name", list(visible(fleetctl)))
def test_a_commands_help_ends_with_examples_that_it_accepts(name, monkeypatch):
    # The declarations run with all of their checks. Only the actions that they call are replaced.
    action = Mock()
    for module in pkgutil.iter_modules(actions.__path__):
        monkeypatch.setitem(sys.modules, f"{actions.__name__}.{module.name}", action)
        monkeypatch.setattr(actions, module.name, action, raising=False)
    monkeypatch.setattr("fleetctl.demo.run", action)
    examples = run(*name.split(), "--help").output.partition("Examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert example.strip().startswith(f"fleetctl {name}")
        done = run(*shlex.split(example.partition(" > ")[0])[1:])
        assert done.exit_code == 0, done.output


@pytest.mark.parametrize(
    ("typed", "suggested"), [("status", ["ps", "jobs"]), ("start", ["top-up", "submit"]), ("kill", ["stop", "cancel"])]
)
def test_another_tools_command_is_answered_with_ours(typed, suggested):
    done = run(typed, "--json")
    assert (done.exit_code, re.findall(r"`(\S+)`", done.output)) == (2, suggested)
    assert "restart" not in done.output
