"""The inventory's JSON Schema, for editors.

Its keys come from the structs. fleetctl itself validates with the readers in `values`, which are stricter.
"""

import json
from typing import Any

import msgspec

from fleetctl.inventory import values
from fleetctl.inventory.backlog import Backlog
from fleetctl.inventory.job import Expect, Job, Then
from fleetctl.inventory.job_outputs import CollectRule
from fleetctl.inventory.override import Override
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.queue import NOT_DEFAULTS, Queue
from fleetctl.inventory.rentals import TERMS, CollectEntry, IdleEntry, RentalEntry
from fleetctl.inventory.schema import LOGIN_KEYS, SOURCE_TYPES, Heartbeat, HostEntry, Inventory, Notify, Webhook

Json = dict[str, Any]
FILE_NAME = "inventory.schema.json"


def _any_of(*shapes: Json) -> Json:
    return {"anyOf": list(shapes)}


def _one_or_list(shape: Json) -> Json:
    return _any_of({"type": "array", "items": shape}, shape)


def _map(shape: Json) -> Json:
    return {"type": "object", "additionalProperties": shape}


def _choice(*words: str) -> Json:
    return {"enum": list(words)}


def _ref(name: str) -> Json:
    return {"$ref": f"#/definitions/{name}"}


_TEXT: Json = {"type": "string"}
_SCALAR: Json = {"type": ["string", "number", "boolean"]}
_ARGUMENTS = _one_or_list(_SCALAR)
_FLAG: Json = _any_of({"type": "boolean"}, _choice(*values.FLAGS))
_WHOLE: Json = {"type": "integer", "minimum": 0}
_AMOUNT: Json = {"type": ["string", "number"], "pattern": r"^[0-9.]"}
_OR_OFF = _any_of(_AMOUNT, _choice("off", "never"), {"const": False})
_TARGET = _any_of(_WHOLE, _choice("auto"))

_KEYS: dict[str, tuple[Json, str]] = {
    "ssh": (_ref("ssh"), "How to log in. The same keys on a host or a source override these."),
    "Inventory.hosts": (
        _one_or_list(_any_of(_SCALAR, _ref("host"))),
        "gpu1, me@box:2222, gpu[01-08], an ssh command, or local.",
    ),
    "sources": (_one_or_list(_any_of(*map(_ref, SOURCE_TYPES))), "More hosts, from a provider, a file or a command."),
    "secret_stores": (
        _one_or_list(_any_of(_choice("keyring", "file", "env"), _ref("store"))),
        "Where secrets are looked for.",
    ),
    "pools": (_map(_ref("pool")), "Long-running commands, by name."),
    "jobs": (_map(_ref("job")), "Finite work, by name."),
    "queue": (_ref("queue"), "A limit for all jobs, and the keys that submitted jobs begin with."),
    "max_gpus": (_WHOLE, "The most GPUs that this controller's tasks hold at once."),
    "defaults": (_ref("defaults"), "Job keys for every submitted job."),
    "notify": (_ref("notify"), "Where rebalance and run send notifications."),
    "user": (_SCALAR, "The account on the host."),
    "key": (_TEXT, "The only private key to offer."),
    "config": (_TEXT, "An ssh config file, in place of the usual ones."),
    "known_hosts": (_TEXT, "A known_hosts file, in place of the usual ones."),
    "host_keys": (_choice("accept-new", "strict"), "Whether a new host's key is pinned or refused."),
    "jump": (_TEXT, "A jump host, such as me@bastion."),
    "via": (_choice("asyncssh", "openssh"), "openssh runs the ssh program."),
    "timeout": (_AMOUNT, "How long to wait for a login, a silent host, the host lock or the GPU driver."),
    "python": (_TEXT, "The agent's Python on the host."),
    "persist": (_OR_OFF, "Keep connections open between commands, until they have been unused for this long."),
    "name": (_SCALAR, "The host's name, which its workers' names begin with."),
    "address": (_SCALAR, "The host, in any form that hosts accepts."),
    "HostEntry.port": (_WHOLE, "The SSH port."),
    "internal_address": (_SCALAR, "Where the other hosts of a task with nodes reach this one."),
    "tags": (_one_or_list(_SCALAR), "For selectors such as tag:eu."),
    "gpus": ({"type": "array", "items": _WHOLE}, "The indices of the GPUs to use."),
    "usd_per_hour": ({"type": ["number", "string"]}, "What the host costs."),
    "rental": (_ref("rental"), "Which instance this host is, so that it can be released."),
    "provider": (_choice(*TERMS), "Whom it is rented from."),
    "id": (_SCALAR, "The provider's id of the instance."),
    "idle": (_ref("idle"), "What rebalance does with a rental that nothing uses."),
    "after": ({"type": "string", "pattern": r"^[0-9.]"}, "How long it must have been unused. Default: 30m."),
    "action": (
        _any_of(_choice("notify", "stop", "destroy"), _ref("action")),
        "Default: notify. A command runs on the controller, with {host}, {provider} and {id}.",
    ),
    "collect": (_any_of(_choice("none"), _one_or_list(_ref("collect"))), "What to fetch and check before a release."),
    "from": (_TEXT, "A file, folder or glob on the host."),
    "to": (_TEXT, "A folder here. The files go into HOST-ID inside it."),
    "keep": (_WHOLE, "This many running hosts, those with the lowest ids, are never released."),
    "self_stop": (_FLAG, "Leave a watcher on a Vast host that stops it with no controller."),
    "label": (_SCALAR, "A glob that a rental's label must match."),
    "name_from": (_TEXT, "A regular expression for the part of the label that names the host."),
    "url": (_TEXT, "An address that begins with https://."),
    "ProviderSource.url": (_TEXT, "Another base address for the provider's API."),
    "FileSource.path": (_TEXT, "A host list, an Ansible inventory or a saved listing."),
    "command": (_SCALAR, "A shell command."),
    "workdir": (_TEXT, "The folder on the host. Default: the home."),
    "activate": (_TEXT, "A shell line to run first, such as: source ~/venv/bin/activate"),
    "strict": (_FLAG, "true stops the command at a failing line. false leaves failures to the shell's own rule."),
    "container_env": (_FLAG, "In a container, add PID 1's environment, which sshd drops."),
    "hosts": (_one_or_list(_SCALAR), "Names, globs and tag:NAME. A quoted ! before one excludes. Default: all."),
    "gpu_count": (_WHOLE, "GPUs for each worker or task."),
    "vram": (_AMOUNT, "The memory needed on each GPU, such as 3 GiB."),
    "pin": (_FLAG, "Whether to set CUDA_VISIBLE_DEVICES."),
    "env": (_map(_SCALAR), "Variables. They are not secret. ~/, $HOME and a variable's own name are expanded."),
    "secrets": (_one_or_list(_TEXT), "Variables whose values come from the secret stores."),
    "log": (_TEXT, "A log file of your own, which is never rotated."),
    "files": (_one_or_list(_TEXT), "Copied into workdir when they differ."),
    "setup": (_SCALAR, "Runs once on each host, and again when it or the files change."),
    "stop_timeout": (_AMOUNT, "The time between SIGTERM and SIGKILL."),
    "stall_after": (_OR_OFF, "No output for this long is a failure."),
    "Pool.per_gpu": (_any_of(_TARGET, _map(_TARGET)), "Workers on each GPU: a number, auto, or a map by GPU model."),
    "per_host": (_WHOLE, "Workers with no GPU of their own, in place of per_gpu."),
    "max_per_host": (_WHOLE, "The most workers on one host."),
    "overrides": (
        {"type": "array", "items": _ref("override")},
        "Other counts, vram or env for some hosts. Later entries win.",
    ),
    "Override.hosts": (_one_or_list(_SCALAR), "Names, globs and tag:NAME. A quoted ! before one excludes."),
    "Override.per_gpu": (
        _any_of(_TARGET, _map(_TARGET)),
        "A number or auto for every GPU of these hosts, or a map that changes only the models that it names.",
    ),
    "free_below": (_OR_OFF, "Skip a GPU on which other programs hold more memory than this."),
    "port": (_WHOLE, "{port} is this plus the worker's number on the host."),
    "adopt": (_any_of(_FLAG, _TEXT), "Count workers that run already: true, false, or a regular expression."),
    "restart": (_choice("on-failure", "always", "never"), "When the keeper starts the worker again."),
    "max_restarts": (_WHOLE, "The most restarts in a row."),
    "stagger": (_AMOUNT, "The pause between starts on one host."),
    "settle": (_AMOUNT, "How long a new worker must live to be called started."),
    "ready": (_TEXT, "A regular expression for the log line that a restart waits for."),
    "progress": (_TEXT, "A regular expression whose group is a rising counter in the log."),
    "backlog": (_ref("backlog"), "How much work is left. At 0, rebalance starts no workers."),
    "Backlog.command": (_SCALAR, "A shell command on the controller that prints how many units are left."),
    "Backlog.timeout": (_AMOUNT, "How long the command may run. Default: 30s."),
    "each": (
        _any_of(_TEXT, _map(_one_or_list(_ARGUMENTS)), {"type": "array", "items": _map(_ARGUMENTS)}),
        "The tasks' values. A list in place of a value is that many arguments.",
    ),
    "params": (_map(_any_of(_SCALAR, {"type": "null"})), "Values given on the command line. null means required."),
    "split": (_WHOLE, "Cut 0 to N into ranges {start} and {end}."),
    "shards": (_WHOLE, "How many tasks. Default with split: one for each usable GPU."),
    "Job.per_gpu": (_TARGET, "How many of this job's tasks may share one GPU."),
    "group_gpus": (_FLAG, "Let a task use several small GPUs whose memory adds up to vram."),
    "when_busy": (_choice("wait", "share"), "wait waits for free GPUs, and share starts now on the least used ones."),
    "retries": (_WHOLE, "How many times to retry a task that fails."),
    "Job.timeout": (_OR_OFF, "How long a task may run."),
    "lost_after": (_OR_OFF, "Run a silent host's tasks elsewhere after this long."),
    "expect": (_any_of(_one_or_list(_TEXT), _ref("expect")), "Paths or globs that must exist for a task to be done."),
    "skip_existing": (_FLAG, "A task whose outputs exist already is done."),
    "then": (_any_of(_TEXT, _ref("then")), "Runs once, when every task is done."),
    "markers": (_TEXT, "Writes NAME.complete or NAME.incomplete when the job ends."),
    "gpu": (_one_or_list(_SCALAR), "The GPU models that a task may run on, such as A100."),
    "Job.per_host": (_WHOLE, "The most tasks on one host. With gpu_count: 0, the default is 1."),
    "nodes": (_WHOLE, "Run each task on this many hosts at once."),
    "priority": ({"type": "integer"}, "Jobs with a higher one start first. Default: 0."),
    "Job.after": (_one_or_list(_SCALAR), "Jobs that must be done first."),
    "metrics": (_map(_TEXT), "Regular expressions whose last match in a task's log joins its result."),
    "Job.collect": (_one_or_list(_any_of(_TEXT, _ref("job_collect"))), "What to fetch as tasks end."),
    "CollectRule.to": (_TEXT, "The folder here that the files are merged into."),
    "where": (_choice("host", "controller"), "Where it runs. Default: on the host of the first task."),
    "rows": (_TEXT, "A file on the host, with a row for each output."),
    "path": (_one_or_list(_TEXT), "An output's path."),
    "paths": (_one_or_list(_TEXT), "The outputs' paths."),
    "webhook": (_any_of(_TEXT, _ref("webhook")), "Slack, Discord, ntfy, or any address that takes JSON."),
    "digest": (_AMOUNT, "Send the report's summary this often, such as 24h."),
    "heartbeat": (_ref("heartbeat"), "An address to request after each finished rebalance."),
    "secret": (_TEXT, "The secret that holds the address."),
    "format": (_choice("slack", "discord", "ntfy", "json"), "Default: detected from the address."),
}


def _object(kind: type[msgspec.Struct] | None, login: bool = False, **more: Json) -> Json:
    keys = [*(values.readers(kind) if kind else ()), *(LOGIN_KEYS if login else ())]
    described = {key: _KEYS.get(f"{kind and kind.__name__}.{key}") or _KEYS[key] for key in keys}
    required = [f.encode_name for f in msgspec.structs.fields(kind) if f.required] if kind else []
    properties = more | {key: {**shape, "description": text} for key, (shape, text) in described.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": [key for key in required if key in properties],
        "additionalProperties": False,
    }


def schema_text() -> str:
    structs: dict[str, type[msgspec.Struct]] = {
        "pool": Pool,
        "override": Override,
        "backlog": Backlog,
        "rental": RentalEntry,
        "idle": IdleEntry,
        "collect": CollectEntry,
        "job": Job,
        "job_collect": CollectRule,
        "queue": Queue,
        "expect": Expect,
        "then": Then,
        "notify": Notify,
        "webhook": Webhook,
        "heartbeat": Heartbeat,
    }
    definitions = {
        "ssh": _object(None, login=True),
        "host": _object(HostEntry, login=True),
        "action": _object(None, command=_TEXT),
        "store": _object(None, file=_TEXT, command=_TEXT),
        **{name: _object(kind, login=True, type={"const": name}) for name, kind in SOURCE_TYPES.items()},
        **{name: _object(kind) for name, kind in structs.items()},
    }
    job_keys = {key: shape for key, shape in definitions["job"]["properties"].items() if key not in NOT_DEFAULTS}
    definitions["defaults"] = definitions["job"] | {"properties": job_keys, "required": []}
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fleetctl inventory"}
    return json.dumps({**head, **_object(Inventory), "definitions": definitions}, indent=1) + "\n"
