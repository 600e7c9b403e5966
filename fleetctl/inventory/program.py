"""What a pool and a job have in common: a command, and where and how it runs."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Struct, field

from fleetctl.inventory import values
from fleetctl.inventory.document import Node
from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.selectors import selects
from fleetctl.inventory.template import placeholders
from fleetctl.lazy import LazySequence, batches
from fleetctl.model import Host
from fleetctl.text import nearest


def read_env(node: Node) -> dict[str, str]:
    return {values.variable(Node(name, node.file, value.line)): value.text() for name, value in node.mapping().items()}


def digest(*parts: object) -> str:
    """Hash some values. Hosts store the result and later releases compare it, so the input's form must never change."""
    hashed = hashlib.sha256()
    for text in _json_pieces(parts):
        hashed.update(text.encode())
    return hashed.hexdigest()[:16]


def _json_pieces(parts: Sequence[object]) -> Iterator[str]:
    """The text of `json.dumps(parts, sort_keys=True)`, without holding all of a lazy sequence at once."""
    yield "["
    for index, part in enumerate(parts):
        yield ", " if index else ""
        if isinstance(part, LazySequence):
            yield "["
            for number, batch in enumerate(batches(part)):
                yield (", " if number else "") + json.dumps(batch, sort_keys=True)[1:-1]
            yield "]"
        else:
            yield json.dumps(part, sort_keys=True)
    yield "]"


class Program(Struct, frozen=True, kw_only=True):
    name: str
    constants: dict[str, str] = {}
    """The values of a job's parameters, filled in when the job is run."""
    command: Annotated[str, values.shell]
    workdir: Annotated[str | None, values.words] = None
    activate: Annotated[str | None, values.shell] = None
    strict: Annotated[bool | None, values.flag] = None
    """Whether a failing line stops the command. None only notes it, and False leaves everything to the shell."""
    container_env: Annotated[bool, values.flag] = True
    hosts: Annotated[tuple[str, ...] | None, values.list_of(values.words)] = None
    gpu_count: Annotated[int, values.whole(1, 256)] = 1
    vram_mib: Annotated[int | None, values.positive(values.size)] = field(default=None, name="vram")
    pin: Annotated[bool, values.flag] = True
    env: Annotated[dict[str, str], read_env] = {}
    secrets: Annotated[tuple[str, ...], values.list_of(values.variable)] = ()
    log: Annotated[str | None, values.words] = None
    files: Annotated[tuple[str, ...], values.list_of(values.words)] = ()
    setup: Annotated[str | None, values.shell] = None
    stop_timeout_s: Annotated[float, values.duration] = field(default=30.0, name="stop_timeout")
    stall_after_s: Annotated[float | None, values.unless_off(values.duration)] = field(default=None, name="stall_after")

    def runs_on(self, host: Host) -> bool:
        return self.hosts is None or selects(self.hosts, host)

    @property
    def all_selectors(self) -> tuple[str, ...]:
        """Every selector that is written in it."""
        return self.hosts or ()

    @property
    def needs_preparing(self) -> bool:
        return bool(self.files or self.setup)

    @property
    def recipe(self) -> str:
        """A digest that is equal for programs that run the same command in the same folder."""
        return digest(self.command, self.workdir)

    def revision(self, files: Sequence[object] = ()) -> str:
        """A digest of the settings that affect a running worker. A worker with another revision is outdated."""
        # A key that older releases lack counts only when it is set, so that an upgrade outdates no worker.
        newer = [] if self.strict is None else [{"strict": self.strict}]
        return digest(self.command, self.workdir, self.activate, self.env, sorted(self.secrets), *files, *newer)


def check_placeholders(node: Node | None, known: Sequence[str]) -> None:
    if node is None or not isinstance(node.value, str):
        return
    for name in placeholders(node.value):
        if name not in known:
            near = nearest(name, known)
            hint = f"did you mean {{{near}}}?" if near else f"use one of {', '.join(known)}."
            raise node.error(f"unknown placeholder {{{name}}}", f"{hint} Write {{{{{name}}}}} for the text itself")


def check_program(program: Program, node: Node, known: Sequence[str], shared: Sequence[str], pinned: bool) -> None:
    """Check a program's name, placeholders and variables.

    `known` holds all of its placeholders, and `shared` those that have one value for the whole host.
    """
    if safe_name(program.name) != program.name:
        fix = f"call it `{safe_name(program.name) or 'work'}`"
        raise node.error("this name may hold only letters, digits and ._-", fix)
    keys = node.mapping()
    for key in ("command", "activate", "log"):
        check_placeholders(keys.get(key), known)
    check_placeholders(keys.get("workdir"), shared)
    if program.setup:
        # The setup runs once for the host, after `activate`.
        check_placeholders(keys["setup"], shared)
        check_placeholders(keys.get("activate"), shared)
    check_env(program, keys.get("env"), known, pinned)


def check_env(program: Program, env: Node | None, known: Sequence[str], pinned: bool) -> None:
    variables = env.mapping() if env else {}
    for variable, value in variables.items():
        check_placeholders(value, known)
        if variable in program.secrets:
            raise value.error("this is also one of the secrets", "take it out of `env`")
        if variable == "CUDA_VISIBLE_DEVICES" and program.pin and pinned:
            raise value.error("fleetctl sets this", "limit the GPUs with `gpus:` on the host, or set `pin: false`")
