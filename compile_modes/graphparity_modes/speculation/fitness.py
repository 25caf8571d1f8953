"""Which models can speculate, and which can draft for them."""

from typing import Any

from graphparity.errors import UsageError
from graphparity.runner import RunSpec
from graphparity_modes.cache import is_recurrent
from graphparity_modes.parallel.plan import sharding_plan
from graphparity_modes.parts.draft import Draft


def require_roll_back(name: str, model: Any) -> None:
    if is_recurrent(model.config):
        raise UsageError(
            f"{name} keeps recurrent state, which cannot roll back after a rejected token; "
            "speculate with a model that has attention layers only"
        )


def require_fit_draft(part: Draft, spec: RunSpec, target: Any | None, draft: Any) -> None:
    """The target is None where only loading it would tell."""
    require_roll_back(part.model, draft)
    if target is not None:
        ours, theirs = (model.config.get_text_config(decoder=True).vocab_size for model in (target, draft))
        if ours != theirs:
            raise UsageError(
                f"the draft {part.model} has {theirs} tokens and {spec.case.model} has {ours}; "
                "choose a draft with the same vocabulary"
            )
    if (ranks := part.ranks(spec.mode)) > 1:
        try:
            sharding_plan(f"the draft {part.model}", draft, ranks)
        except UsageError as error:
            raise UsageError(f"{error}, or give the draft tp=1") from None
