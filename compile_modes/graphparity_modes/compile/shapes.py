"""Spares Dynamo graphs that it would soon give up: it makes a size dynamic only once that has changed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from graphparity.workloads.shapes import compiles_lightly
from graphparity_modes.compile.settings import CompileSettings
from graphparity_modes.inprocess.site import Site


class Shapes:
    """For a model's step. Its first graphs stay static, as a user's own would be."""

    def __init__(self, part: CompileSettings, site: Site) -> None:
        automatic = part.dynamic is None
        self._spans_vary = automatic and bool(site.tensors and site.tensors.spans_vary)
        self._light = automatic and bool(site.spec and site.spec.twin and compiles_lightly(site.spec.case))
        self._has_had_rows = False
        if self._light:
            site.note("as a twin it compiles only steps of several rows (--effort thorough compiles all)")

    def is_left_eager(self, arguments: tuple[Any, ...]) -> bool:
        """A batch of one row needs graphs of its own. A twin leaves those to the check that it repeats."""
        return self._light and len(arguments[0]) == 1

    def hinting(self, arguments: tuple[Any, ...], graphs: int) -> AbstractContextManager[Any]:
        self._has_had_rows |= self._spans_vary and len(arguments[0]) > 1
        names = ("tokens", "positions", "slots", "span") if self._light else ("span",)
        if not (self._light or (self._has_had_rows and graphs)):
            return nullcontext()
        config: Any = torch.compiler.config
        sources = ",".join([*filter(None, [config.dynamic_sources]), *(f"L['{name}']" for name in names)])
        hint: AbstractContextManager[Any] = config.patch(dynamic_sources=sources)
        return hint
