"""Loads weights into a running model, as a weight update or a wake-up does."""

from collections.abc import Mapping
from typing import Any

from graphparity.base.errors import CouldNotRun, first_line

_FIX = "have the patch take them in a load_state_dict pre-hook, or drop --update-weights"


def reload_weights(model: Any) -> None:
    """The same weights again, so no right answer changes."""
    model.load_state_dict(model.state_dict(), strict=False)


def load_in_place(model: Any, stock: Any, weights: Mapping[str, Any]) -> None:
    """Load weights by their stock names, into the stock model if a patch has only wrapped that."""
    target = stock if any(module is stock for module in model.modules()) else model
    try:
        strays = target.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        reason = first_line(RuntimeError(str(error).partition("\n")[2].strip() or error))
        raise CouldNotRun(f"the updated weights do not load ({reason}); {_FIX}") from None
    if strays:
        raise CouldNotRun(f"the model has no place for the updated {strays[0]}; {_FIX}")
