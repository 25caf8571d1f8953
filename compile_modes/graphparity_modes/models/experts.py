"""Finds the blocks of a mixture of experts, and watches which experts they choose."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_ROUTERS = ("gate", "router")


def expert_blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(getattr(module, "experts", None), nn.Module)]


def watch_choice(block: Any, see: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """Show `see` the experts [tokens, k] that the router gives, and then those that the experts are given.

    A patch may replace either module, and what the experts are given is what counts.
    """

    def see_indices(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor) and not value.is_floating_point() and value.ndim > 1:
                return see(value.flatten(0, -2))
        return None

    def after_router(module: nn.Module, args: Any, output: Any) -> None:
        see_indices(output if isinstance(output, tuple) else ())

    def before_experts(module: nn.Module, args: Any, kwargs: Any) -> None:
        see_indices([*args, *kwargs.values()])

    routers = [child for name, child in block.named_children() if name in _ROUTERS]
    return [
        *(router.register_forward_hook(after_router) for router in routers),
        block.experts.register_forward_pre_hook(before_experts, with_kwargs=True),
    ]
