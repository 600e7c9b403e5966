"""The inventory that `init` writes."""

import json
import os
import re
from pathlib import Path

import click

from fleetctl import files
from fleetctl.cli.options import Names
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.document import parse
from fleetctl.inventory.hosts import parse_hosts
from fleetctl.inventory.json_schema import FILE_NAME, schema_text
from fleetctl.inventory.schema import read_inventory
from fleetctl.text import encodable

_HEADING = f"""\
# yaml-language-server: $schema={FILE_NAME}
# What fleetctl keeps running, and where. `fleetctl doctor` checks it.
"""
_SSH = """\
# ssh:                        # optional: your ssh config, agent and default keys work as they are
#   user: root
#   key: ~/.ssh/id_ed25519
"""
_HOSTS = "hosts:                        # gpu1, me@gpu2:2222, node[01-08], a pasted ssh command, local\n"
_ANY_LABEL = '# label: "*my-job*"       # a glob; default: every rental'
_VAST = """\
sources:
  - type: vast                # the key comes from VAST_API_KEY, the Vast CLI, or `fleetctl secret set VAST_API_KEY`
    {label}
    # name_from: 'nc-\\d+'     # the part of the label that names the host
"""
_POOLS = """\
pools:
  work:
    command: {command}
    # workdir: /app           # default: the home folder
    # activate: source ~/venv/bin/activate
    per_gpu: 1                # or by model: {{RTX 4090: 4, RTX 3090: 3, default: 2}}
    # vram: 3 GiB             # what one worker needs; none starts without room for it
    # env: {{BUCKET: my-data}}
    # secrets: [DATABASE_URL] # store it with `fleetctl secret set DATABASE_URL`
"""


def _scalar(text: str) -> str:
    harmless = re.fullmatch(r"[\w./][\w ./@{}\[\]=:-]*[\w}\]]", text) and ": " not in text and text.lower() != "null"
    return text if harmless else json.dumps(text, ensure_ascii=False)


def _entries(hosts: Names) -> list[str]:
    entries = []
    for text in hosts:
        # A comma inside brackets belongs to a range, and one in an ssh command to its options.
        pieces = [text] if text.startswith("ssh ") else re.split(r"[,\s]+(?![^\[]*\])", text)
        entries += [piece for piece in pieces if piece]
    for entry in entries:
        try:
            parse_hosts(entry, ".")
        except FleetError as error:
            raise UsageError("usage", error.message, error.fix) from None
    return entries


def _text(entries: list[str], vast: str | None, command: str | None) -> str:
    parts = [_HEADING, _SSH]
    if entries or not vast:
        parts.append(_HOSTS + "".join(f"  - {_scalar(entry)}\n" for entry in entries or ["local"]))
    if vast:
        parts.append(_VAST.format(label=_ANY_LABEL if vast == "*" else f"label: {_scalar(vast)}"))
    parts.append(_POOLS.format(command=_scalar(command or "python3 worker.py --worker-id {worker}")))
    return "\n".join(parts)


def write_starter(
    given: str | None, hosts: Names, vast: str | None, command: str | None, force: bool, dry_run: bool
) -> None:
    path = Path(os.path.expanduser(given or "inventory.yaml"))
    text = _text(_entries(hosts), vast, command)
    if encodable(text) != text:
        raise UsageError("usage", "an argument is not UTF-8 text", "type it again in a UTF-8 terminal")
    read_inventory(parse(text, str(path)), path)
    if dry_run:
        click.echo(text, nl=False)
        return
    if os.path.lexists(path) and not force:
        raise UsageError("usage", f"{path} exists already", "edit it, name another file with -i, or add --force")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        path.with_name(FILE_NAME).write_text(schema_text())
    except OSError as error:
        raise files.cannot_write(path, error) from None
    click.echo(f"Wrote {path}, and its schema for editors. Put in your command and targets, then:")
    click.echo("  fleetctl doctor\n  fleetctl top-up --dry-run")
