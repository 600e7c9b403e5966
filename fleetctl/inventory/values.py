"""Readers for the inventory's values. Each converts a YAML node to one type, or raises an error that says why not."""

import functools
import os
import re
import typing
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

from fleetctl import files
from fleetctl.inventory.document import Node
from fleetctl.text import nearest

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)
Reader = Callable[[Node], T]

_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})"
_MIB = {"": 1, "m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def parse_size_mib(text: str) -> int | None:
    """Parse a size. A number without a unit is MiB, and GB means GiB, as it does in GPU specifications."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([mgt])i?b?)?", text.strip().lower())
    # Refuse fractions of a MiB, since `2.500` probably means 2500 with a thousands separator.
    if not match or ("." in match[1] and match[2] in (None, "m") and not match[1].endswith(".0")):
        return None
    return int((Decimal(match[1]) * _MIB[match[2] or ""]).to_integral_value("ROUND_CEILING"))


def parse_duration_s(text: str) -> float | None:
    text = text.strip().lower()
    if not re.fullmatch(rf"{_NUMBER}|(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        return None
    parts = re.findall(_NUMBER + r"\s*([a-z]*)", text)
    if any(unit not in _SECONDS for _, unit in parts):
        return None
    return float(sum(float(number) * _SECONDS[unit] for number, unit in parts))


def _parse_price(text: str) -> float | None:
    match = re.fullmatch(r"\$?" + _NUMBER, text)
    return float(match[1]) if match else None


def _parsed(parse: Callable[[str], T | None], wanted: str) -> Reader[T]:
    def read(node: Node) -> T:
        value = parse(node.value) if isinstance(node.value, str) else None
        if value is None:
            raise node.mismatch(wanted)
        return value

    return read


FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
size = _parsed(parse_size_mib, "a size, such as `3 GiB` or `2000 MiB`")
duration = _parsed(parse_duration_s, "a duration, such as `30s`, `5m` or `2h`")
flag = _parsed(lambda text: FLAGS.get(text.lower()), "true or false")
price = _parsed(_parse_price, "a price, such as 0.71")


def variable(node: Node) -> str:
    if not VARIABLE.fullmatch(name := node.text()):
        # What follows an `=` may be a secret that was pasted along.
        shown = name.partition("=")[0][:40] + ("=..." if "=" in name else "")
        raise node.error(f"expected a variable's name, such as API_KEY, and found {shown!r}", "give only the name")
    return name


def words(node: Node) -> str:
    """Text that may not be empty."""
    if not node.text().strip():
        raise node.mismatch("text")
    return node.text()


_WORD_PROCESSOR_CHARACTERS = {
    r"[\xa0\u202f\u200b]": "a non-breaking space",
    r"(?<!\S)[\u2013\u2014\u2212]-?[A-Za-z]": "a long dash where an option's `-` or `--` should be",
    r"[\u201c\u201d\u2018\u2019]": "curly quotes",
}


def shell(node: Node) -> str:
    """Read a shell command. Characters that a word processor substitutes are refused, since they are hard to spot."""
    unquoted = re.sub(r"""'[^']*'|"[^"]*"|#.*""", "x", words(node))
    for pattern, what in _WORD_PROCESSOR_CHARACTERS.items():
        if re.search(pattern, unquoted):
            raise node.error(f"this holds {what}", "type it again; if it is meant, put it inside plain quotes")
    return node.text()


def whole(least: int, most: int) -> Reader[int]:
    def parse(value: str) -> int | None:
        return int(value) if re.fullmatch(r"[0-9]{1,15}", value) and least <= int(value) <= most else None

    return _parsed(parse, f"a whole number from {least} to {most:,}")


def positive(reader: Reader[T]) -> Reader[T]:
    def read(node: Node) -> T:
        value = reader(node)
        if not value:
            raise node.error("this must be more than 0", "raise it, or leave the key out")
        return value

    return read


def unless_off(reader: Reader[T]) -> Reader[T | None]:
    return lambda node: None if str(node.value).lower() in ("off", "false", "no", "never") else reader(node)


def one_of(*choices: str) -> Reader[str]:
    def read(node: Node) -> str:
        value = str(node.value).lower().replace("_", "-")
        if value not in choices:
            near = nearest(value, choices)
            raise node.mismatch(f"one of {', '.join(choices)}", near and f"did you mean `{near}`?")
        return value

    return read


def list_of(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    return lambda node: tuple(reader(item) for item in node.items())


def gpu_indices(node: Node) -> tuple[int, ...]:
    if not isinstance(node.value, list):
        # `gpus: 2` could be a count or an index.
        raise node.mismatch("a list of the GPUs' indices", "write them in brackets: `gpus: [0, 1]`")
    return tuple(dict.fromkeys(list_of(whole(0, 255))(node)))


def pattern(node: Node) -> str:
    try:
        return re.compile(words(node)).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise node.error(f"this is not a regular expression: {error}", "correct it, in single quotes") from None


def local_path(node: Node) -> str:
    """A path on the controller. It is relative to the file that names it, wherever fleetctl is run from."""
    return files.under(os.path.dirname(os.path.abspath(node.file)), words(node))


def check_keys(node: Node, known: Iterable[str]) -> dict[str, Node]:
    known = list(known)
    for key, value in node.mapping().items():
        if key not in known:
            near = nearest(key, known)
            fix = f"did you mean `{near}`?" if near else f"the keys here are {', '.join(known)}"
            if ":" in key:
                fix = "put a space after the colon"
            raise value.under("", value.line).error(f"unknown key `{key}`", fix)
    return node.mapping()


@functools.cache
def readers(kind: type[msgspec.Struct]) -> dict[str, tuple[str, Reader[Any]]]:
    """Map each of a struct's inventory keys to its field's name and the reader in that field's annotation."""
    return {
        field.encode_name: (field.name, typing.get_args(field.type)[1])
        for field in msgspec.structs.fields(kind)
        if typing.get_origin(field.type) is typing.Annotated
    }


@functools.cache
def _required(kind: type[msgspec.Struct]) -> list[msgspec.structs.FieldInfo]:
    return [field for field in msgspec.structs.fields(kind) if field.required]


def read_struct(kind: type[S], node: Node, also: Iterable[str] = (), **given: object) -> S:
    """Read a mapping into a struct. `also` lists further keys that are allowed, which the caller reads itself."""
    entries = check_keys(node, [*readers(kind), *also])
    values = {
        field: read(entries[key])
        for key, (field, read) in readers(kind).items()
        if key in entries and entries[key].value is not None
    }
    for field in _required(kind):
        if field.name not in values and field.name not in given:
            raise node.error(f"`{field.encode_name}` is missing", f"add `{field.encode_name}: ...`")
    return kind(**values, **given)
