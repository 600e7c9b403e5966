"""Describe the fleetctl that Python imports: its commands, its public API and its inventory keys.

Each part maps a name to a list of facts about it. A later release may add names and facts, and may drop none. The
exception is a fact that begins with `requires`, which it may drop and may not add.
"""

import inspect
import json
import re
import runpy
import subprocess
import sys
import typing
from unittest import mock

import click

REQUIRES = "requires "


def root_command():
    """The click command that `python -m fleetctl` runs, wherever the package defines it."""
    with mock.patch.object(click.Command, "main", autospec=True, side_effect=SystemExit) as main:
        try:
            runpy.run_module("fleetctl", run_name="__main__")
        except SystemExit:
            return main.call_args.args[0]


def parameter_facts(name, parameter):
    kind = parameter["type"]
    if parameter.get("is_flag"):
        yield f"{name} is a flag"
    else:
        yield f"{name} takes {'any number of values' if parameter['nargs'] == -1 else 'a value'}"
    if parameter["multiple"]:
        yield f"{name} may be repeated"
    if parameter["required"]:
        yield REQUIRES + name
    if isinstance(parameter["default"], str | int | float) and not parameter.get("is_flag"):
        yield f"{name} defaults to {parameter['default']}"
    yield from (f"{name} accepts {choice}" for choice in kind.get("choices", ()))


def command_facts(command, context=None, words=("fleetctl",)):
    context = click.Context(command, parent=context, **command.context_settings)
    facts, position = [], 0
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            position += 1
            names = [f"argument {position}"]
        else:
            names = parameter.opts + parameter.secondary_opts
        facts += [fact for name in names for fact in parameter_facts(name, parameter.to_info_dict())]
    found = {" ".join(words): sorted(facts)}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        found |= command_facts(command.get_command(context, name), context, (*words, name))
    return found


def type_name(annotation):
    """Without modules, which are private."""
    return re.sub(r"(\w+\.)+(?=\w)", "", inspect.formatannotation(annotation))


def signature_facts(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield f"takes any number of arguments from position {position}"
        elif parameter.kind is not parameter.VAR_KEYWORD and parameter.name != "self":
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"takes {parameter.name} by name"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"takes {parameter.name} at position {position}"
            if parameter.default is parameter.empty:
                yield REQUIRES + parameter.name
            else:
                yield f"{parameter.name} defaults to {parameter.default!r}"


def method_facts(method):
    kind = "a coroutine" if inspect.iscoroutinefunction(method) else "a function"
    yield f"is {'an async generator' if inspect.isasyncgenfunction(method) else kind}"
    yield from signature_facts(method)


def api_facts():
    import fleetctl

    found = {"fleetctl": ["has __version__"] * hasattr(fleetctl, "__version__")}
    public = {name: getattr(fleetctl, name) for name in fleetctl.__all__}
    for name, value in public.items():
        found["fleetctl"].append(f"exports {name}")
        if not isinstance(value, type):
            continue
        bases = {**public, "Exception": Exception}
        facts = [f"is a kind of {other}" for other, base in bases.items() if base in value.__mro__[1:]]
        facts += signature_facts(value)
        hints = typing.get_type_hints(value) if hasattr(value, "__struct_fields__") else {}
        facts += [f"has {field}: {type_name(hint)}" for field, hint in hints.items()]
        found[name] = sorted(facts)
        for member, method in inspect.getmembers(value, inspect.isfunction):
            if not member.startswith("_") or member in ("__aenter__", "__aexit__"):
                found[f"{name}.{member}"] = sorted(method_facts(method))
    return found


def schema_facts(node, definitions, path=""):
    """Pairs of a place in the inventory, such as `pools.*`, and a fact about it."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for choice in [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())]:
        yield from schema_facts(choice, definitions, path)
    if isinstance(node.get("items"), dict):
        yield from schema_facts(node["items"], definitions, path)
    if isinstance(node.get("additionalProperties"), dict):
        yield from schema_facts(node["additionalProperties"], definitions, f"{path}.*")
    for key, child in node.get("properties", {}).items():
        yield path, f"has {key}"
        yield from schema_facts(child, definitions, f"{path}.{key}")
    yield from ((path, f"accepts {value}") for value in node.get("enum", ()))


def inventory_facts():
    printed = subprocess.run([sys.executable, "-P", "-m", "fleetctl", "schema"], capture_output=True, check=True)
    schema, found = json.loads(printed.stdout), {}
    for path, fact in sorted(set(schema_facts(schema, schema["definitions"], "inventory"))):
        found.setdefault(path, []).append(fact)
    return found


def describe(env=None):
    """Run this file in a fresh Python, where PYTHONPATH in `env` may name another release."""
    done = subprocess.run([sys.executable, "-P", __file__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def breaks(promised, found):
    """What was promised and is no longer so, in sentences."""
    broken = []
    for name, facts in promised.items():
        if name not in found:
            broken.append(f"{name} is gone")
            continue
        lost, added = set(facts) - set(found[name]), set(found[name]) - set(facts)
        broken += [f"{name}: no longer true: {fact}" for fact in sorted(lost) if not fact.startswith(REQUIRES)]
        broken += [f"{name} now {fact}" for fact in sorted(added) if fact.startswith(REQUIRES)]
    return broken


if __name__ == "__main__":
    json.dump(
        {"commands": command_facts(root_command()), "api": api_facts(), "inventory": inventory_facts()}, sys.stdout
    )
