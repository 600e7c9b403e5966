"""Write a commented inventory to start from."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from msgspec import Struct

from fleetctl import files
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
_QUEUE = """\
# queue:                      # optional: `fleetctl submit -- python3 train.py` needs only hosts
#   max_gpus: 4               # the most GPUs that your jobs hold at once
#   defaults:
#     activate: source ~/venv/bin/activate
"""
_POOLS = """\
pools:                        # workers that `fleetctl top-up` keeps running; `submit` needs none
  work:
    command: {command}
    strict: true              # the command stops at a line that fails
    # workdir: /app           # default: the home folder
    # activate: source ~/venv/bin/activate
    per_gpu: 1                # or by model: {{RTX 4090: 4, RTX 3090: 3, default: 2}}
    # vram: 3 GiB             # what one worker needs; none starts without room for it
    # env: {{BUCKET: my-data}}
    # secrets: [DATABASE_URL] # store it with `fleetctl secret set DATABASE_URL`
"""


class Starter(Struct, frozen=True):
    path: Path
    text: str


def _scalar(text: str) -> str:
    """The text as a YAML scalar on one line, quoted only if it has to be."""
    # Only double quotes can keep a line break on one line, as an escape.
    style = None if text.isprintable() else '"'
    # PyYAML ends a bare scalar with a document marker, so dump a list of one item and take the item.
    item = yaml.safe_dump([text], default_style=style, allow_unicode=True, width=math.inf)
    return item.removeprefix("- ").removesuffix("\n")


def _host_entries(hosts: Sequence[str]) -> list[str]:
    """Split the arguments at commas and spaces into entries for `hosts:`, and check each."""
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


def _inventory_text(entries: list[str], vast: str | None, command: str | None) -> str:
    parts = [_HEADING, _SSH]
    if entries or not vast:
        parts.append(_HOSTS + "".join(f"  - {_scalar(entry)}\n" for entry in entries or ["local"]))
    if vast:
        parts.append(_VAST.format(label=_ANY_LABEL if vast == "*" else f"label: {_scalar(vast)}"))
    parts.append(_QUEUE)
    parts.append(_POOLS.format(command=_scalar(command or "python3 worker.py --worker-id {worker}")))
    return "\n".join(parts)


def init(
    target: str | None, hosts: Sequence[str], vast_label: str | None, command: str | None, force: bool, dry_run: bool
) -> Starter:
    """Write the inventory to `target`, or to ./inventory.yaml, and put its JSON Schema beside it."""
    path = Path(os.path.expanduser(target or "inventory.yaml"))
    entries = _host_entries(hosts)
    if any(encodable(argument) != argument for argument in (*entries, vast_label or "", command or "")):
        raise UsageError("usage", "an argument is not UTF-8 text", "type it again in a UTF-8 terminal")
    text = _inventory_text(entries, vast_label, command)
    read_inventory(parse(text, str(path)), path)  # Raises if the arguments make an invalid inventory.
    if dry_run:
        return Starter(path, text)
    if os.path.lexists(path) and not force:
        raise UsageError("usage", f"{path} exists already", "edit it, name another file with -i, or add --force")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        path.with_name(FILE_NAME).write_text(schema_text())
    except OSError as error:
        raise files.cannot_write(path, error) from None
    return Starter(path, text)
