"""Variants of a compiled mode that stop after each compiler stage. Imports no torch."""

from dataclasses import replace

from graphparity.base.mode import Mode
from graphparity_modes.compile.part import Compile

_STAGES = {"eager": "Dynamo alone", "aot_eager": "AOTAutograd"}


def compiler_stages(mode: Mode) -> list[tuple[str, Mode]]:
    """The mode under Dynamo alone, with AOTAutograd, then whole. Empty if nothing in it compiles."""
    part = next((part for part in mode.parts if isinstance(part, Compile)), None)
    if part is None:
        return []
    others = [other for other in mode.parts if other is not part]
    stages: list[tuple[str, Mode]] = []
    for backend, name in _STAGES.items():
        if backend == part.backend:
            return [*stages, (name, mode)]
        stages.append((name, Mode((*others, replace(part, backend=backend, mode=None, options={})))))
    return [*stages, ("Inductor" if part.backend == "inductor" else f"the back end {part.backend}", mode)]
