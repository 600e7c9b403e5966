"""A job in the inventory: a command, and the values to run it with, one task for each set of values."""

import re
from collections.abc import Container, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from fleetctl.errors import FleetError
from fleetctl.inventory import values
from fleetctl.inventory.document import Node, from_command_line
from fleetctl.inventory.job_outputs import CollectRule, read_collect, read_metrics
from fleetctl.inventory.program import Program, check_placeholders, check_program
from fleetctl.inventory.ranges import Span, is_range, is_simple, read_span
from fleetctl.inventory.rows import SUFFIXES, Row
from fleetctl.inventory.template import LAUNCH_PLACEHOLDERS, NAME, Field, Value, fields, placeholders

FREE_BELOW_MIB = 2000
JOB_PLACEHOLDERS = ("job", "task_count")
TASK_PLACEHOLDERS = ("task", "task_number")
RUN = "run"
"""The placeholder for the job's name and first revision. A parameter or a column of this name wins over it."""
NODE_PLACEHOLDERS = ("node_rank", "node_count", "master_addr", "master_port")
"""Only a job with `nodes` has them, and a parameter or a column of the same name wins."""
BUILT_IN = (*JOB_PLACEHOLDERS, *TASK_PLACEHOLDERS, *LAUNCH_PLACEHOLDERS)


Choice = Value | Span
Choices = dict[str, tuple[Choice, ...]]
Each = Choices | tuple[Row, ...] | str


def _value(node: Node) -> Value:
    """A list stands for as many arguments as it has items."""
    if node.value is None:
        raise node.mismatch("a value", 'write [] for no argument, or "" for an empty one')
    return tuple(item.text() for item in node.items()) if isinstance(node.value, list) else node.text()


def _choice(node: Node) -> Choice:
    if isinstance(node.value, dict) and is_range(written := next(iter(node.value), ""), ()):
        raise node.mismatch("a value", f"write the range without braces: {written}")
    value = _value(node)
    try:
        return read_span(value, {}) if isinstance(value, str) and is_simple(value) else value
    except FleetError as error:
        raise node.error(error.message, error.fix) from None


def _named(node: Node) -> dict[str, Node]:
    for name, value in node.mapping().items():
        if not re.fullmatch(NAME, name):
            # What follows an `=` may be a secret that was pasted along.
            key = value.under(name.partition("=")[0][:40], value.line)
            fix = "write `name: value`" if "=" in name or ":" in name else "write it as lr, learning-rate or model.lr"
            raise key.error("this cannot be a placeholder's name", fix)
        if name in BUILT_IN or name.startswith("rows."):
            raise value.error(f"{{{name}}} is one of fleetctl's own placeholders", "give it another name")
    return node.mapping()


def _each(node: Node) -> Each:
    if isinstance(node.value, str):
        if not node.value.lower().endswith(SUFFIXES) and not fields(node.value):
            raise node.mismatch("a mapping such as {seed: 0..5}, a list of mappings, or a .csv, .jsonl or .txt file")
        return node.value
    if isinstance(node.value, list):
        rows = tuple({name: _value(value) for name, value in _named(item).items()} for item in node.items())
        for row, item in zip(rows, node.items(), strict=True):
            if row.keys() != rows[0].keys():
                raise item.error("this row has other keys than the first", f"give each row {', '.join(rows[0])}")
        each: Each = rows
    else:
        each = {name: tuple(map(_choice, value.items())) for name, value in _named(node).items()}
    if not each or (isinstance(each, dict) and not all(each.values())):
        raise node.error("this gives no tasks", "list at least one value for each name")
    return each


def _params(node: Node) -> dict[str, str | None]:
    return {name: None if value.value is None else value.text() for name, value in _named(node).items()}


class Expect(Struct, frozen=True, kw_only=True):
    rows: Annotated[str | None, values.words] = None
    paths: Annotated[tuple[str, ...], values.list_of(values.words)] = field(default=(), name="path")
    more_paths: Annotated[tuple[str, ...], values.list_of(values.words)] = field(default=(), name="paths")

    @property
    def templates(self) -> tuple[str, ...]:
        return self.paths + self.more_paths

    @property
    def filled_by_task(self) -> tuple[str, ...]:
        """The templates that only a task's own values fill in. With `rows`, the paths also use that file's columns."""
        return (self.rows,) if self.rows else self.templates


def _expect(node: Node) -> Expect:
    if isinstance(node.value, dict):
        expect = values.read_struct(Expect, node)
    else:
        expect = Expect(paths=values.list_of(values.words)(node))
    if not expect.templates:
        raise node.error("this names no output", "add `path: ...`")
    return expect


class Then(Struct, frozen=True, kw_only=True):
    command: Annotated[str, values.shell]
    gpu_count: Annotated[int, values.whole(0, 256)] = 0
    where: Annotated[str, values.one_of("host", "controller")] = "host"


def _then(node: Node) -> Then:
    then = values.read_struct(Then, node) if isinstance(node.value, dict) else Then(command=values.shell(node))
    if then.gpu_count and then.where == "controller":
        raise node.error("a `then` on the controller gets no GPUs", "take out `gpu_count`, or `where`")
    if then.where == "controller" and "port" in placeholders(then.command):
        raise node.error("a `then` on the controller has no {port}", "write the port's number")
    return then


def read_priority(node: Node) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,9}", str(node.value)):
        raise node.mismatch("a whole number, such as 10 or -1")
    return int(node.text())


def _per_gpu(node: Node) -> int | None:
    return None if str(node.value).lower() == "auto" else values.whole(1, 1000)(node)


def _free_below(node: Node) -> int:
    mib = values.unless_off(values.size)(node)
    return 1 << 40 if mib is None else mib


class Needs(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The keys of a job that decide where its tasks can start. Jobs with equal needs can use the same GPUs."""

    hosts: tuple[str, ...] | None = None
    gpu_count: int = 1
    gpus: tuple[int, ...] | None = None
    models: tuple[str, ...] = ()
    vram_mib: int | None = None
    per_gpu: int | None = 1
    per_host: int | None = None
    group_gpus: bool = False
    when_busy: str = "wait"
    free_below_mib: int | None = None
    nodes: int | None = None

    def as_job(self, name: str) -> "Job":
        return Job(name=name, command="", **asdict(self))


class Job(Program, frozen=True, kw_only=True):
    snapshot_of: str | None = None
    """For a submitted job, the folder on the controller whose files it takes along."""
    gpu_count: Annotated[int, values.whole(0, 256)] = 1
    each: Annotated[Each | None, _each] = None
    params: Annotated[dict[str, str | None], _params] = field(default_factory=dict)
    split: Annotated[int | None, values.whole(1, 10**14)] = None
    shards: Annotated[int | None, values.whole(1, 10**14)] = None
    per_gpu: Annotated[int | None, _per_gpu] = 1
    """None stands for `auto`."""
    group_gpus: Annotated[bool, values.flag] = False
    gpus: Annotated[tuple[int, ...] | None, values.gpu_indices] = None
    when_busy: Annotated[str, values.one_of("wait", "share")] = "wait"
    free_below_mib: Annotated[int | None, _free_below] = field(default=None, name="free_below")
    retries: Annotated[int, values.whole(0, 1000)] = 0
    timeout_s: Annotated[float | None, values.unless_off(values.duration)] = field(default=None, name="timeout")
    lost_after_s: Annotated[float | None, values.unless_off(values.duration)] = field(default=None, name="lost_after")
    expect: Annotated[Expect | None, _expect] = None
    skip_existing: Annotated[bool, values.flag] = False
    then: Annotated[Then | None, _then] = None
    markers: Annotated[str | None, values.words] = None
    models: Annotated[tuple[str, ...], values.list_of(values.words)] = field(default=(), name="gpu")
    per_host: Annotated[int | None, values.whole(1, 10_000)] = None
    nodes: Annotated[int | None, values.whole(1, 1000)] = None
    priority: Annotated[int, read_priority] = 0
    after: Annotated[tuple[str, ...], values.list_of(values.words)] = ()
    metrics: Annotated[dict[str, str], read_metrics] = field(default_factory=dict)
    collect: Annotated[tuple[CollectRule, ...], read_collect] = ()

    @property
    def needs(self) -> Needs:
        return Needs(**{name: getattr(self, name) for name in Needs.__struct_fields__})

    @property
    def gpus_for_a_task(self) -> int:
        """On each of its hosts. With `group_gpus` it may take more."""
        return len(self.gpus or ()) or self.gpu_count

    @property
    def collect_templates(self) -> list[str]:
        return [text for rule in self.collect for text in rule.templates]

    def _commands(self) -> list[str]:
        return [self.command, self.activate or "", self.log or "", *self.env.values()]

    def own_names(self) -> set[str]:
        """The placeholders that every task has, apart from those that `each` defines."""
        of_nodes = {*NODE_PLACEHOLDERS} - {*self.written_columns} if self.nodes else ()
        return {*BUILT_IN, *self.params, *(("start", "end") if self.split else ()), *of_nodes}

    @property
    def written_columns(self) -> list[str]:
        """The names that `each` gives in the inventory itself."""
        if isinstance(self.each, tuple):
            return list(self.each[0])
        return list(self.each) if isinstance(self.each, dict) else []

    def optional_fields(self) -> list[Field]:
        """The text, such as {seed:03d} or {learning-rate}, that is a placeholder only if its name has a value."""
        texts = [*self._commands(), self.workdir, self.setup, self.markers, self.then and self.then.command]
        texts += [*self.expect.templates, self.expect.rows] if self.expect else []
        texts += self.collect_templates
        return [field for text in texts for field in fields(text or "") if not field.certain and not field.escaped]

    def used_by_tasks(self, columns: Container[str] = ()) -> list[str]:
        """The placeholders that each task must have a value for, given the columns that there are."""
        outputs = [*(self.expect.filled_by_task if self.expect else ()), *self.collect_templates]
        names = (name for text in [*self._commands(), *outputs] for name in placeholders(text, columns))
        return [name for name in dict.fromkeys(names) if not name.startswith("rows.")]

    def used_only_beside_the_work(self, columns: Container[str]) -> set[str]:
        """The columns that only `log` and `then` use. Their values do not change what a task does."""
        texts = [self.command, self.activate or "", *self.env.values()]
        texts += [*self.expect.templates, self.expect.rows or ""] if self.expect else []
        work = {name.removeprefix("rows.") for text in texts for name in placeholders(text, columns)}
        return {*placeholders(self.log or "", columns), *self.listed_columns()} - work

    def listed_columns(self, then: bool = True) -> list[str]:
        """The columns that the job's commands refer to as {rows.COLUMN}."""
        texts = self._commands()
        if then and self.then:
            texts.append(self.then.command)
        names = dict.fromkeys(name for text in texts for name in placeholders(text))
        return [name.removeprefix("rows.") for name in names if name.startswith("rows.")]


def read_job(name: str, node: Node) -> Job:
    job = values.read_struct(Job, node, name=name)
    _check_names(job, node)
    _check_key_combinations(job, node.mapping())
    return job


def as_stored(job: Job) -> dict[str, Any]:
    """The fields that differ from the defaults. One row is enough, since the job store has the tasks."""
    plain = msgspec.to_builtins(Job(name="", command=""))
    found = msgspec.to_builtins(
        replace(job, each=job.each[:1] if isinstance(job.each, tuple) else job.each, constants={})
    )
    return {key: value for key, value in found.items() if value != plain[key]}


def with_keys(job: Job, keys: Mapping[str, object]) -> Job:
    """A job of the inventory, with some keys as the command line gives them."""
    given = from_command_line(dict(keys)).mapping()
    changes = {name: read(given[key]) for key, (name, read) in values.readers(Job).items() if key in given}
    return replace(job, **changes)


def _check_names(job: Job, node: Node) -> None:
    keys, columns = node.mapping(), job.written_columns
    if clash := next((column for column in columns if column in job.own_names()), None):
        raise keys["each"].error(f"`{clash}` has a value already, from `params` or `split`", "give it another name")
    from_file = isinstance(job.each, str)
    has_rows = from_file or (job.expect and job.expect.rows)
    lists = [f"rows.{column}" for column in (job.listed_columns() if has_rows else columns)]
    known = [*sorted(job.own_names()), RUN, *columns, *lists]
    if from_file:
        known += job.used_by_tasks()  # A file's columns are checked when it is read.
    job_wide = ("job", *job.params)
    run = () if RUN in columns else (RUN,)
    check_program(job, node, known, ("host", *job_wide, *run), pinned=True)
    check_placeholders(keys.get("markers"), (*job_wide, *run))
    check_placeholders(keys.get("each"), job_wide)
    if job.then:
        check_placeholders(
            keys["then"].with_text(job.then.command),
            [*JOB_PLACEHOLDERS, *LAUNCH_PLACEHOLDERS, *job.params, *run, *lists],
        )
    changing = {*LAUNCH_PLACEHOLDERS, *lists, *(NODE_PLACEHOLDERS if job.nodes else ())} - {*columns, *job.params}
    stable = [name for name in known if name not in changing] + ["host"]
    for key, texts in (("expect", job.expect.filled_by_task if job.expect else ()), ("collect", job.collect_templates)):
        for text in texts:
            check_placeholders(keys[key].with_text(text), stable)


def _check_key_combinations(job: Job, keys: dict[str, Node]) -> None:
    """Check the keys that require each other, or that cannot be used together."""
    if job.per_gpu is None and not job.vram_mib:
        raise keys["per_gpu"].error("`auto` must know what a task needs", "add `vram`")
    if job.group_gpus and not job.vram_mib:
        raise keys["group_gpus"].error("this must know what a task needs", "add `vram`")
    if job.group_gpus and (job.gpus or job.gpu_count > 1):
        raise keys["group_gpus"].error("the GPUs are fixed", "remove one key")
    if job.gpus and "gpu_count" in keys and job.gpu_count != len(job.gpus):
        raise keys["gpus"].error("gpu_count differs", "remove it")
    for key in ("vram", "gpu") if job.gpu_count == 0 else ():
        if key in keys:
            raise keys[key].error("a task with `gpu_count: 0` uses no GPU", "take out one of the two")
    if job.name in job.after:
        raise keys["after"].error("a job cannot come after itself", "name another job")
    if job.gpus == ():
        raise keys["gpus"].error("this names no GPU", "list at least one")
    if job.skip_existing and not job.expect:
        raise keys["skip_existing"].error("this must know the outputs", "add `expect`")
    if job.split and job.shards and job.shards > job.split:
        raise keys["shards"].error("some would be empty", "use at most `split`")
