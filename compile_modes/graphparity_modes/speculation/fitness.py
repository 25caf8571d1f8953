"""Which models can speculate, and which can draft for them."""

from typing import Any

from graphparity.base.errors import UsageError
from graphparity.base.runner import RunSpec
from graphparity_modes.inprocess.cache import is_recurrent
from graphparity_modes.models.layers import text_config
from graphparity_modes.parallel.plan import sharding_plan


def require_roll_back(name: str, model: Any) -> None:
    if is_recurrent(text_config(model)):
        raise UsageError(
            f"{name} keeps recurrent state, which cannot roll back after a rejected token; "
            "speculate with a model that has attention layers only"
        )


def require_fit_draft(name: str, ranks: int, spec: RunSpec, target: Any | None, draft: Any) -> None:
    """Refuse a draft model that cannot serve this target. `target` is None if it is unknown until loaded."""
    require_roll_back(name, draft)
    if target is not None:
        ours, theirs = (text_config(model).vocab_size for model in (target, draft))
        if ours != theirs:
            raise UsageError(
                f"the draft {name} has {theirs} tokens and {spec.case.model} has {ours}; "
                "choose a draft with the same vocabulary"
            )
    if ranks > 1:
        try:
            sharding_plan(f"the draft {name}", draft, ranks)
        except UsageError as error:
            raise UsageError(f"{error}, or give the draft tp=1") from None
