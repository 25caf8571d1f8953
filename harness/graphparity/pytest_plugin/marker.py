"""`@pytest.mark.parity`: one test for each model, mode and dtype."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import pytest

from graphparity.base import registry
from graphparity.case import LLMTestCase
from graphparity.checks.api import Model, make_case
from graphparity.environment import is_hidden, redacted
from graphparity.errors import UsageError
from graphparity.mode import parse_mode
from graphparity.pytest_plugin import options


@dataclass(frozen=True)
class MarkedCase:
    """What one test checks. An axis that the marker left out is None."""

    model: Model | None = None
    mode: str | None = None
    dtype: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    marked: bool = False
    siblings: tuple[str, ...] = ()  # the marker's own modes, which share a golden file
    model_id: str = ""

    def id(self, with_mode: bool = True) -> str:
        dtype = str(self.dtype or "").removeprefix("torch.")
        return "-".join(
            filter(None, (self.model_id, shown_spec(self.mode) if with_mode and self.mode else None, dtype))
        )


def shown_spec(spec: str) -> str:
    """A spec as written, or in canonical form if it sets a secret variable, which that leaves out."""
    pairs = re.findall(r"""["'](\w+)["']\s*:\s*["']([^"']+)""", spec)
    with suppress(UsageError):
        return str(parse_mode(spec)) if any(is_hidden(*pair) for pair in pairs) else spec
    return redacted(spec)


def parametrize(metafunc: pytest.Metafunc) -> None:
    markers, problem = list(metafunc.definition.iter_markers("parity")), None
    try:
        if "parity" not in metafunc.fixturenames:
            raise UsageError("it would check nothing; take the `parity` fixture, and call parity.check()")
        cells = _cells(markers, options.read_settings(metafunc.config).modes)
    except UsageError as error:
        problem = f"{metafunc.definition.nodeid}: {error}"
    if problem:
        pytest.fail(problem, pytrace=False)
    if markers or cells[0].mode:
        ids = [cell.id() or "parity" for cell in cells]
        metafunc.parametrize("parity", cells, ids=ids, indirect=True)


def _cells(markers: list[pytest.Mark], chosen_modes: tuple[str, ...]) -> list[MarkedCase]:
    given: dict[str, Any] = {}
    for marker in reversed(markers):  # the module's, then the class's, then the function's
        given |= _arguments(marker)
    models, modes, dtypes = (given.pop(axis, [None]) for axis in ("models", "modes", "dtypes"))
    cells = []
    for (model, model_id), mode, dtype in product(
        zip(models, _model_ids(models), strict=True), chosen_modes or modes, dtypes
    ):
        if model is not None:  # a mistake shows at collection, before anything has run
            make_case(model, mode or registry.DEFAULT_MODE, dtype=dtype, **given)
        siblings = tuple(filter(None, modes))
        cells.append(MarkedCase(model, mode and str(mode), dtype, given, bool(markers), siblings, model_id))
    return cells


def _arguments(marker: pytest.Mark) -> dict[str, Any]:
    given = dict(marker.kwargs)
    spellings = {
        "models": [*marker.args, *(given.pop(k) for k in ("model", "models", "case", "cases") if k in given)],
        "modes": [given.pop(key) for key in ("mode", "modes") if key in given],
        "dtypes": [given.pop(key) for key in ("dtype", "dtypes") if key in given],
    }
    for axis, values in spellings.items():
        if values:
            given[axis] = [item for value in values for item in _listed(value)]
            if not given[axis]:
                raise UsageError(f"{axis} is empty, so nothing would be checked; name at least one")
    return given


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _model_ids(models: list[Any]) -> list[str]:
    """A test id for each model. Cases of one model are told apart by their place in the list."""
    names = [
        "-".join(map(str, filter(None, (m.model, m.quantization))))
        if isinstance(m, LLMTestCase)
        else str(m or "")
        for m in models
    ]
    return [
        f"{name}-case{names[:place].count(name)}" if names.count(name) > 1 else name
        for place, name in enumerate(names)
    ]
