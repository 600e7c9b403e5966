"""The command that opens a shell on reserved GPUs."""

import click

COMMANDS: list[click.Command] = []
