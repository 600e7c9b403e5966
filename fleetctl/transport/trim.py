"""Cutting a Python module down to the part that is used.

pynvml defines about 2,000 names, and the agent needs a dozen. Sending and compiling all of it would cost each host more
than the rest of a pass. Trimming happens at most once in a process, and only when a host has not cached the agent.
"""

import ast
from collections.abc import Collection


def attributes_used(source: bytes, module: str) -> set[str]:
    """Each NAME that the source refers to as `module.NAME`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == module
    }


def trim(source: bytes, used: Collection[str], keep_prefix: str) -> bytes:
    """Remove the top-level definitions that are not needed by the names in `used` or those with `keep_prefix`.

    A statement that is not a plain definition, such as a call or an `if`, is always kept, with all that it needs.
    """
    statements = ast.parse(source).body
    definitions: dict[str, list[ast.stmt]] = {}
    pending = []
    for statement in statements:
        name = _defined_name(statement)
        if name and name not in used and not name.startswith(keep_prefix):
            definitions.setdefault(name, []).append(statement)
        else:
            pending.append(statement)
    kept = set(pending)
    while pending:
        for node in ast.walk(pending.pop()):
            if isinstance(node, ast.Name):
                needed = definitions.pop(node.id, [])
                kept.update(needed)
                pending += needed
    lines = source.splitlines()
    return b"".join(_source_of(statement, lines) for statement in statements if statement in kept)


def _defined_name(statement: ast.stmt) -> str | None:
    """The name that a statement defines, if it defines exactly one."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]) if alias.name != "*":
            return alias.asname or alias.name.partition(".")[0]
    return None


def _source_of(statement: ast.stmt, lines: list[bytes]) -> bytes:
    """The statement as it was written. `ast.unparse` could produce syntax that a host's older Python cannot read."""
    first_line = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
    own = lines[first_line - 1 : statement.end_lineno]
    own[-1] = own[-1][: statement.end_col_offset]
    return b"\n".join(own)[statement.col_offset :] + b"\n"
