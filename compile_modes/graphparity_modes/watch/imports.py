"""Reads a module's source for imports that it guards with `try`, and that did not succeed."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path


@cache
def _guards(file: str) -> list[ast.Try]:
    with suppress(OSError, SyntaxError, ValueError):
        return [node for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.Try)]
    return []


def failed_imports(file: str, package: str | None) -> Iterator[tuple[str, int, set[str]]]:
    """Each one's name and line, and the names by which the module's functions can tell that it failed."""
    for guard in _guards(file):
        for statement in guard.body:
            if absent := next(_absent(statement, package), None):
                nodes = list(ast.walk(guard))
                names = {
                    node.id
                    for node in nodes
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
                }
                names |= {
                    (node.asname or node.name).partition(".")[0]
                    for node in nodes
                    if isinstance(node, ast.alias)
                }
                yield (
                    absent,
                    statement.lineno,
                    names | {node.name for node in nodes if isinstance(node, ast.FunctionDef)},
                )
                break


def _absent(statement: ast.stmt, package: str | None) -> Iterator[str]:
    if isinstance(statement, ast.Import):
        yield from (each.name for each in statement.names if sys.modules.get(each.name) is None)
    elif isinstance(statement, ast.ImportFrom) and (package or not statement.level):
        name = resolve_name("." * statement.level + (statement.module or ""), package)
        wanted = (each.name for each in statement.names if each.name != "*")
        if (module := sys.modules.get(name)) is None:
            yield name
        else:
            yield from (f"{name}.{each}" for each in wanted if not hasattr(module, each))
