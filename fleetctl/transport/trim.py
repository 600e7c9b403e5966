"""Cutting a module down to the part that is used.

pynvml defines about 2,000 names, of which the agent needs a dozen. Sent whole, it costs each host more than all the
rest of a pass.
"""

import re

_STATEMENT = re.compile(r"\n(?=[A-Za-z_@])(?!(?:else|elif|except|finally)\b)")
_DEFINES = re.compile(r"(?:@.*\n)*(?:(?:def|class)\s+(\w+)|(\w+)\s*=(?!=)|(?:from \S+ )?import (\w+)\s*$)")


def trim(source: str, used: set[str], keep_prefix: str) -> str:
    """The top-level statements that these names need. If the result does not compile, the whole source."""
    statements: list[str] = []
    for piece in _STATEMENT.split(source):
        # A decorator, or a string that goes on over several lines, belongs with what follows.
        last = statements[-1] if statements else ""
        if (last.startswith("@") and not re.search(r"\n(def|class) ", last)) or _in_string(last):
            statements[-1] += "\n" + piece
        else:
            statements.append(piece)
    definitions: dict[str, list[int]] = {}
    queue = []
    for place, statement in enumerate(statements):
        match = _DEFINES.match(statement)
        name = match and (match[1] or match[2] or match[3])
        if name and name not in used and not name.startswith(keep_prefix):
            definitions.setdefault(name, []).append(place)
        else:
            queue.append(place)
    kept = set(queue)
    while queue:
        for word in re.findall(r"\w+", re.sub(r"(?m)^\s*#.*", "", statements[queue.pop()])):
            needed = definitions.pop(word, [])
            kept.update(needed)
            queue += needed
    trimmed = "\n".join(statements[place] for place in sorted(kept)) + "\n"
    try:
        compile(trimmed, "trimmed", "exec")
    except SyntaxError:
        return source
    return trimmed


def _in_string(text: str) -> bool:
    return bool(text.count('"""') % 2 or text.count("'''") % 2)
