"""The command that leaves the queue to the hosts."""

import click

COMMANDS: list[click.Command] = []
