"""The command that tabulates a job's results."""

import click

COMMANDS: list[click.Command] = []
