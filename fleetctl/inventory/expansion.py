"""Where `~`, `$HOME` and a variable's own name are expanded in text that no shell reads.

Only what is written in the inventory is expanded. A placeholder's value stays text.
"""

import re
from collections.abc import Callable, Mapping

from fleetctl.files import home_as_tilde
from fleetctl.inventory.template import Value, fill

HOME = "~"
_REFERENCE = re.compile(r"~(?=[/:]|\Z)|(?<![\\$])\$(?:([A-Za-z_][A-Za-z0-9_]*)|\{([A-Za-z_][A-Za-z0-9_]*)\})")


def fill_path(template: str, values: Mapping[str, Value], escape: Callable[[str], str] = str) -> str:
    """Fill in a path on a host. The agent expands a leading `~`."""
    return fill(home_as_tilde(template), values, escape)


def split_variable(name: str, template: str) -> list[str]:
    """Cut a value of `env` into text and references, in turn. A reference is HOME, or the variable's own name."""
    parts, done, template = [], 0, _without_guards(name, template)
    for match in _REFERENCE.finditer(template):
        variable, before = match[1] or match[2], template[: match.start()]
        if variable == name:
            reference = name
        elif variable in (None, "HOME") and _begins_a_path(name, before, tilde=variable is None):
            reference = HOME
        else:
            continue
        parts += [template[done : match.start()], reference]
        done = match.end()
    return [*parts, template[done:]]


def _without_guards(name: str, template: str) -> str:
    """Write `${PATH:+:$PATH}` as `:${PATH}`, and so on. The agent drops the colon of an unset variable anyway."""
    own = re.escape(name)
    guarded = rf"(?<![\\$])\$\{{{own}(?::?\+(:?)\$(?:{own}|\{{{own}\}})(:?)|:?-)\}}"
    return re.sub(guarded, lambda match: f"{match[1] or ''}${{{name}}}{match[2] or ''}", template)


def _begins_a_path(name: str, before: str, tilde: bool) -> bool:
    if before.endswith(":"):
        # `/opt/bin:~/bin` is a list of folders, but `box:~/data` is a folder on another machine.
        return name.endswith(("PATH", "DIRS")) or before.startswith(("/", "~", "$", "."))
    return not before or (not tilde and bool(re.search(r"(?:[=/]|(?<!\S)-[A-Za-z])\Z", before)))


def fill_variable(name: str, template: str, values: Mapping[str, Value]) -> str | list[str]:
    """Fill in a value of `env`. One with references stays in parts, which the agent joins."""
    parts = split_variable(name, template)
    parts[::2] = [fill(text, values) for text in parts[::2]]
    return parts if len(parts) > 1 else parts[0]
