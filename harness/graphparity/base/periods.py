"""Finds how seldom a candidate does something, such as rebalancing experts, so that a run outlasts it."""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from graphparity.base.dotted import read_source

_PERIODS = range(64, 4097)  # any workload outlasts a shorter one, and a longer one would take too long
_NAME = re.compile(r"interval|period|every|(after|max|min)_?(steps|calls)", re.IGNORECASE)
_COUNTER = re.compile(r"step|call|count|iter|tick", re.IGNORECASE)


def period_in_settings(settings: Mapping[str, Any]) -> int:
    inner = (period_in_settings(value) for value in settings.values() if isinstance(value, Mapping))
    own = (value for name, value in settings.items() if _NAME.search(str(name)) and type(value) is int)
    return max((each for each in (*inner, *own) if each in _PERIODS), default=0)


def period_in_code(reference: str) -> int:
    """Read from the source of the module that "package.module:name" names, which is not imported."""
    places: Any = ["", *sys.path]
    with suppress(AttributeError, TypeError, SyntaxError, ValueError):  # the preflight says what is wrong
        for name in reference.partition(":")[0].split("."):
            spec: Any = PathFinder.find_spec(name, places)
            places = list(spec.submodule_search_locations or ())
        return _longest_period(read_source(Path(spec.origin)) or b"")
    return 0


@cache  # by its text, since `--watch` outlives an edit
def _longest_period(source: bytes) -> int:
    return max((each for each in _periods(ast.parse(source)) if each in _PERIODS), default=0)


def _periods(tree: ast.AST) -> Iterator[int]:
    """Numbers with a period's name, and those that a counter is divided by or compared with."""
    named: dict[str, int] = {}
    counted: list[ast.expr] = []
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign(targets=[name], value=ast.Constant(int(value)))
                | ast.AnnAssign(target=name, value=ast.Constant(int(value)))
            ):
                named[ast.unparse(name)] = value
            case ast.arguments(args=names, defaults=[*values]):
                pairs = zip(names[::-1], values[::-1], strict=False)
                named |= {
                    n.arg: x.value for n, x in pairs if isinstance(x, ast.Constant) and type(x.value) is int
                }
            case ast.BinOp(left, ast.Mod(), right) | ast.Compare(left, [_], [right]):
                counted += [right] if _COUNTER.search(ast.unparse(left)) else []
    yield from (value for name, value in named.items() if _NAME.search(name))
    yield from (int(text) if text.isdecimal() else named.get(text, 0) for text in map(ast.unparse, counted))
