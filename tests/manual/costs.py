"""Why an example is read and not run. Each function returns the reason, or None."""

import re
from importlib.util import find_spec
from pathlib import Path

from graphparity.base.dotted import is_reference
from graphparity.case import Case
from graphparity.mode import Mode, Stage
from graphparity_modes.compile.part import Compile
from graphparity_modes.export.part import Export

_OUTSIDE = re.compile(r"://|\b(server|vllm|llamacpp|cuda|ray)\b")


def first(reasons):
    return next(filter(None, reasons), None)


def of_text(text):
    """Whatever else is known of it, an example that names an address or an engine never runs."""
    if found := _OUTSIDE.search(text):
        return f"it names {found[0]}"
    return first(_of_module(name) for name in re.findall(r"\b(?!tiny:)([a-z_][\w.]*):[a-z_]\w*", text))


def of_checked(checked):
    if isinstance(checked, Mode):
        return first(map(_of_part, checked.parts))
    if not isinstance(checked, Case):
        return "its cost cannot be told without running it"
    if checked.effort == "thorough" or (checked.dtype != "float32" and not _is_short(checked)):
        return "it takes too long"
    sides = [mode for mode in (checked.reference, *checked.modes) if mode.engine != "elsewhere"]
    return of_model(checked.model, checked.device) or first(map(of_checked, sides))


def of_model(model, device=None):
    if device not in (None, "cpu"):
        return f"it needs {device}"
    return (
        None
        if model.startswith("tiny:") or is_reference(model) or Path(model).is_dir()
        else f"it needs {model}"
    )


def _is_short(case):
    return case.effort == "quick" or case.prompts is not None


def _of_part(part):
    if part.stage is Stage.ENGINE and part.name not in ("port", "generate"):
        return f"it needs the engine {part.name}"
    if (isinstance(part, Compile) and part.backend == "inductor") or (isinstance(part, Export) and part.aot):
        return "it needs Inductor"
    return of_model(part.model) if hasattr(part, "model") else None


def _of_module(name):
    return None if find_spec(name.partition(".")[0]) else f"{name} is the reader's own"
