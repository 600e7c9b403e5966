"""YAML as a tree of text, with the line of every value.

Scalars keep their spelling. YAML's own typing would turn `no` into False, `0123` into 83 and `22:22` into 1342, so a
value becomes a number only where the schema asks for one.
"""

import re
from collections.abc import Iterator

import yaml

from fleetctl.errors import UsageError

MAX_DEPTH = 32
MAX_VALUES = 250_000


class Node:
    __slots__ = ("file", "key", "line", "size", "value")

    def __init__(self, value: "str | list[Node] | dict[str, Node] | None", file: str, line: int) -> None:
        self.value = value
        self.file = file
        self.line = line
        self.key = ""
        self.size = 1  # The number of values in this subtree, with aliases expanded.

    def error(self, message: str, fix: str | None = None) -> UsageError:
        subject = f"{self.key}: " if self.key else ""
        if not self.line:
            return UsageError("usage", f"{subject}{message}", fix)
        return UsageError("inventory", f"{self.file}:{self.line}: {subject}{message}", fix)

    def mismatch(self, wanted: str, fix: str | None = None) -> UsageError:
        kinds = {list: "a list", dict: "a mapping", type(None): "nothing"}
        found = kinds.get(type(self.value)) or repr(str(self.value)[:60])
        return self.error(f"expected {wanted}, and found {found}", fix)

    def under(self, key: str, line: int) -> "Node":
        """A copy of this node whose errors name `key` and `line`."""
        node = Node(self.value, self.file, line)
        node.key, node.size = key, self.size
        return node

    def with_text(self, text: str) -> "Node":
        """A copy of this node with another value, so that an error about a nested value points to this line."""
        node = self.under(self.key, self.line)
        node.value = text
        return node

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.mismatch("text", 'put the value in quotes: "..."')
        if "\0" in self.value:
            raise self.error("the value holds a NUL character", "remove it")
        return self.value

    def items(self) -> "list[Node]":
        """The items of a list. A single value counts as a list of one."""
        if self.value is None:
            return []
        return [item.under(self.key, item.line) for item in self.value] if isinstance(self.value, list) else [self]

    def mapping(self) -> "dict[str, Node]":
        if isinstance(self.value, str) and "\xa0" in self.value:
            raise self.error("this holds a non-breaking space", "replace it with an ordinary one")
        if self.value is not None and not isinstance(self.value, dict):
            raise self.mismatch("a mapping", "write it as `key: value` lines, with a space after each colon")
        return self.value or {}


def from_command_line(value: object, key: str = "") -> Node:
    """A node for text, lists and mappings that were given as options. Its errors name no file."""
    node = Node(None if value is None else str(value), "", 0)
    if isinstance(value, dict):
        node.value = {name: from_command_line(item, name) for name, item in value.items()}
    elif isinstance(value, list | tuple):
        node.value = [from_command_line(item, key) for item in value]
    node.key = key
    return node


def parse(text: str, file: str) -> Node:
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        documents = [
            _Builder(events, file).build(next(events), 0)
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(error.character)))) + 1
        raise Node(None, file, line).error("this line holds a control character", "remove it") from None
    documents = [document for document in documents if document.value is not None]
    if len(documents) > 1:
        raise documents[1].error("a second YAML document begins here", "remove the `---` line")
    return documents[0] if documents else Node(None, file, 1)


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], file: str) -> None:
        self.events = events
        self.file = file
        self.anchors: dict[str, Node] = {}

    def build(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        node = Node(None, self.file, event.start_mark.line + 1)
        if depth > MAX_DEPTH:
            raise node.error(f"this is nested more than {MAX_DEPTH} deep", "flatten it")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise node.error(f"YAML takes *{event.anchor} for an alias", "put a value that begins with * in quotes")
            return self.anchors[event.anchor or ""].under("", node.line)
        tag = getattr(event, "tag", None)
        if tag and not tag.startswith("tag:yaml.org,2002:"):
            raise node.error(f"YAML takes {tag} for a tag", "put a value that begins with ! in quotes")
        if isinstance(event, yaml.ScalarEvent):
            empty = not event.style and not tag and event.value in ("", "~", "null", "Null", "NULL")
            node.value = None if empty else event.value
        else:
            children = self._children(node, depth + 1)
            node.value = children if isinstance(event, yaml.SequenceStartEvent) else _to_mapping(children)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _children(self, parent: Node, depth: int) -> list[Node]:
        children = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            children.append(self.build(event, depth))
            parent.size += children[-1].size
            if parent.size > MAX_VALUES:
                raise parent.error(f"this expands to more than {MAX_VALUES:,} values", "use fewer aliases")
        return children


def _to_mapping(children: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        name = key.text()
        if name == "<<":
            for base in value.items():
                merged = {**base.mapping(), **merged}
        elif name in own:
            raise key.error(f"the key `{name}` is already on line {own[name].line}", "keep one of the two")
        else:
            own[name] = value.under(name, key.line)
    return {**merged, **own}


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> UsageError:
    # An unclosed quote or bracket is noticed far from where it began.
    unclosed = any(word in (error.context or "") for word in ("quoted", "flow", "simple key"))
    mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
    number = mark.line if mark else 0
    lines = text.split("\n")
    line = lines[min(number, len(lines) - 1)]
    nearby = "".join(lines[max(0, number - 1) : number + 1])
    if "nesting depth" in str(error.problem):
        return Node(None, file, number + 1).error(f"this is nested more than {MAX_DEPTH} deep", "flatten it")
    if "\t" in line:
        fix = "replace the tabs on this line with spaces"
    elif "\xa0" in nearby:
        fix = "replace the non-breaking spaces on or above this line with ordinary ones"
    elif re.search(r"(: |- |[\[,]) *!", line):
        fix = "put a value that begins with ! in quotes"
    elif re.search(r"(: |- |\[|, )[*@%`]|\[[^\]]*\[|(: |- )[\[{].*[\]}]\S|\.\.\{|: .*: ", line):
        fix = 'put the value in quotes: "..."'
    else:
        fix = "check the indentation, quotes and brackets on and above this line"
    return Node(None, file, number + 1).error(f"this is not valid YAML: {error.problem}", fix)
