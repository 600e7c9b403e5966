"""Changing the text of a YAML or JSON document as little as possible, so that it holds other data.

PyYAML's events give the position of every value. Its composed nodes would not do, since they hide where aliases stand.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml
from msgspec import Struct

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGED_DEPTH = 2
"""An alias to a mapping this near the top, such as a whole pool, becomes a merge. A deeper one is written out."""


class Unsafe(Exception):
    """The change cannot be made without rewriting more than the values concerned."""


class _Span(Struct, eq=False):
    event: Any
    start: int
    """This includes its anchor."""
    end: int
    data: Any
    children: list["_Span"] = []

    @property
    def pairs(self) -> list[tuple["_Span", "_Span"]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))


def _read(event: Any, events: Iterator[Any], text: str, anchors: dict[str, Any]) -> _Span:
    span = _Span(event, event.start_mark.index, event.end_mark.index, None)
    if isinstance(event, yaml.AliasEvent):
        span.data = anchors[span.event.anchor]
        return span
    if isinstance(event, yaml.ScalarEvent):
        is_plain = not event.style and not event.tag
        if is_plain and re.fullmatch(r"0|[1-9][0-9]{0,8}", event.value):
            span.data = int(event.value)
        elif not (is_plain and event.value in ("", "~", "null", "Null", "NULL")):
            span.data = event.value
        if event.style in ("|", ">"):
            span.end = span.start + len(text[span.start : span.end].rstrip())
    else:
        while not isinstance(inner := next(events), yaml.CollectionEndEvent):
            span.children.append(_read(inner, events, text, anchors))
        span.end = inner.end_mark.index if event.flow_style and inner.end_mark else span.children[-1].end
        is_list = isinstance(event, yaml.SequenceStartEvent)
        span.data = [child.data for child in span.children] if is_list else _mapping(span)
    if event.anchor:
        anchors[event.anchor] = span.data
    return span


def _mapping(span: _Span) -> dict[str, Any]:
    own, merged = {}, dict[str, Any]()
    for key, value in span.pairs:
        if key.data != "<<":
            own[str(key.data)] = value.data
            continue
        for base in value.data if isinstance(value.data, list) else [value.data]:
            merged = (base or {}) | merged
    return merged | own


def _root(text: str) -> _Span:
    events = yaml.parse(text, Loader=_LOADER)
    roots = (_read(next(events), events, text, {}) for event in events if isinstance(event, yaml.DocumentStartEvent))
    return next(root for root in roots if root.data is not None)


def data_of(text: str) -> Any:
    """Lists, mappings, text, whole numbers and None. The text must be a valid document, and not an empty one."""
    return _root(text).data


def flow(data: Any, as_json: bool = False) -> str:
    """Write data on one line."""
    if as_json or data is None or isinstance(data, int):
        return json.dumps(data, ensure_ascii=False)
    if isinstance(data, list):
        return f"[{', '.join(map(flow, data))}]"
    if isinstance(data, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(value)}" for key, value in data.items()) + "}"
    is_plain = re.fullmatch(r"[A-Za-z]([\w ./-]*\w)?", data, re.ASCII) and yaml.load(data, _LOADER) == data
    return data if is_plain else json.dumps(data, ensure_ascii=False)


class Splicer:
    """Mends one difference at a time, in the document's order.

    Changing an anchored value changes its aliases too. Those come later, so they are found as further differences, and
    get their old values written in.
    """

    def __init__(self, text: str, empty_keys: tuple[str, ...]) -> None:
        """`empty_keys` are those for which an empty list means the same as no key."""
        self.text = text
        self._empty_keys = empty_keys
        line_end = re.search(r"\r\n|\r|\n", text)
        self._newline = line_end[0] if line_end else "\n"
        try:
            self._is_json = isinstance(json.loads(text), dict)
        except ValueError:
            self._is_json = False

    def make(self, wanted: Any, most_steps: int) -> None:
        for _ in range(most_steps):
            root = _root(self.text)
            if self.is_same(root.data, wanted):
                return
            self._mend(root, wanted, 0)
        raise Unsafe

    def is_same(self, found: Any, wanted: Any) -> bool:
        if isinstance(found, dict) and isinstance(wanted, dict):
            return not any(self._differing(found, wanted))
        if isinstance(found, list) and isinstance(wanted, list):
            return len(found) == len(wanted) and all(map(self.is_same, found, wanted))
        scalars = isinstance(found, str | int) and isinstance(wanted, str | int)
        return str(found) == str(wanted) if scalars else found is wanted

    def _differing(self, found: dict[str, Any], wanted: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key in found | wanted:
            if key in self._empty_keys and not found.get(key) and not wanted.get(key):
                continue
            if key not in found or key not in wanted or not self.is_same(found[key], wanted[key]):
                yield key, wanted.get(key, [] if key in self._empty_keys else None)

    def _mend(self, span: _Span, wanted: Any, depth: int) -> None:
        written = self.text[span.start : span.end]
        if isinstance(span.event, yaml.AliasEvent):
            merges = isinstance(wanted, dict) and depth <= _MERGED_DEPTH
            self._splice(span.start, span.end, f"{{<<: {written}}}" if merges else flow(wanted))
        elif isinstance(span.event, yaml.ScalarEvent):
            self._mend_scalar(span, wanted)
        elif isinstance(span.data, dict) and isinstance(wanted, dict):
            differing = dict(self._differing(span.data, wanted))
            for key, value in span.pairs:
                if str(key.data) in differing:
                    return self._mend(value, differing[str(key.data)], depth + 1)
            key_text, new = next(iter(differing.items()))
            if new is None:
                raise Unsafe  # A key that comes through a merge cannot be taken away.
            self._add_pair(span, key_text, new)
        elif isinstance(span.data, list) and isinstance(wanted, list) and len(wanted) >= len(span.data):
            for child, item in zip(span.children, wanted, strict=False):
                if not self.is_same(child.data, item):
                    return self._mend(child, item, depth + 1)
            self._add_item(span, wanted[len(span.data)])
        else:
            raise Unsafe
        return None

    def _mend_scalar(self, span: _Span, wanted: Any) -> None:
        written, old = self.text[span.start : span.end], span.event.value
        if span.data is None:
            self._splice(span.end - len(old), span.end, ("" if old else " ") + self._flow(wanted))
        elif isinstance(wanted, dict) and self.is_same(span.data, [*wanted.values()][-1]):
            # The old value becomes the mapping's last, with its quotes and its anchor.
            *first, (last, _) = wanted.items()
            pairs = [*(self._pair(key, value) for key, value in first), f"{self._flow(last)}: {written}"]
            self._splice(span.start, span.end, "{" + ", ".join(pairs) + "}")
        else:
            quote = span.event.style or ""
            if not written.endswith(literal := quote + old + quote):
                raise Unsafe
            keeps_quotes = isinstance(wanted, int) and old.isdigit()
            self._splice(
                span.end - len(literal), span.end, f"{quote}{wanted}{quote}" if keeps_quotes else self._flow(wanted)
            )

    def _add_pair(self, span: _Span, key: str, value: Any) -> None:
        if span.event.flow_style:
            self._add_in_brackets(span, span.children[-2] if span.children else None, self._pair(key, value))
            return
        column = self._column(span.children[0].start)
        lines = [self._pair(key, value)]
        if value and isinstance(value, list):
            lines = [f"{flow(key)}:", *(f"  - {flow(item)}" for item in value)]
        # A line after a `|` block could change how that block ends.
        ends = [found.end for _, found in span.pairs if not self._ends_in_block_text(found)]
        self._add_lines(ends[-1] if ends else span.end, column, lines)

    def _add_item(self, span: _Span, item: Any) -> None:
        last = span.children[-1] if span.children else None
        if span.event.flow_style or last is None:
            self._add_in_brackets(span, last, self._flow(item))
            return
        dashes = re.finditer(r"(?:^|(?<=\r)) *(-)(\s+)", self.text[: last.start], re.MULTILINE)
        *_, dash = dashes
        lead = "-" + (dash[2] if not dash[2].strip(" ") else " ")
        lines = [lead + flow(item)]
        if isinstance(item, dict) and isinstance(last.event, yaml.MappingStartEvent) and not last.event.flow_style:
            lines = [(" " * len(lead) if at else lead) + self._pair(*pair) for at, pair in enumerate(item.items())]
        self._add_lines(span.end, self._column(dash.start(1)), lines)

    def _add_in_brackets(self, span: _Span, last: _Span | None, entry: str) -> None:
        """`last` is the last key or item. If that begins a line, so does the new entry."""
        if last is None:
            self._splice(span.end - 1, span.end - 1, entry)
            return
        end = span.children[-1].end
        indent = self.text[last.start - self._column(last.start) : last.start]
        rest = re.fullmatch(r"[ \t]*(,?)[ \t]*(#.*)?", self.text[end : self._line_end(end)])
        if indent.strip() or not rest:
            self._splice(end, end, f", {entry}")
            return
        self._splice(self._line_end(end), self._line_end(end), self._newline + indent + entry + rest[1])
        self._splice(end, end, "" if rest[1] else ",")

    def _add_lines(self, after: int, column: int, lines: list[str]) -> None:
        at = self._line_end(after)
        self._splice(at, at, "".join(self._newline + " " * column + line for line in lines))

    def _ends_in_block_text(self, span: _Span) -> bool:
        if span.children:
            return self._ends_in_block_text(span.children[-1])
        return getattr(span.event, "style", None) in ("|", ">")

    def _column(self, index: int) -> int:
        return index - max(self.text.rfind("\n", 0, index), self.text.rfind("\r", 0, index)) - 1

    def _line_end(self, index: int) -> int:
        found = re.compile(r"[\r\n]").search(self.text, index)
        return found.start() if found else len(self.text)

    def _flow(self, data: Any) -> str:
        return flow(data, self._is_json)

    def _pair(self, key: str, value: Any) -> str:
        return f"{self._flow(key)}: {self._flow(value)}"

    def _splice(self, start: int, end: int, new: str) -> None:
        self.text = self.text[:start] + new + self.text[end:]
