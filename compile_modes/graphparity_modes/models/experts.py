"""Finds the modules that choose, a block its experts or an indexer its keys, and watches their choice."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_ROUTERS = ("gate", "router")


def choosers(model: nn.Module) -> list[Any]:
    """The expert blocks and the indexers, in the order in which they run."""
    return [module for module in model.modules() if _has_experts(module) or key_budget(module)]


def expert_blocks(model: nn.Module) -> list[Any]:
    return list(filter(_has_experts, model.modules()))


def key_budget(module: Any) -> int:
    """How many keys it chooses, if it is an indexer."""
    return int(getattr(module, "index_topk", 0)) if type(module).__name__.endswith("Indexer") else 0


def _has_experts(module: nn.Module) -> bool:
    return isinstance(getattr(module, "experts", None), nn.Module)


def watch_choice(block: Any, see: Callable[[Tensor], None]) -> list[RemovableHandle]:
    """Show `see` the experts [tokens, k] that the router gives, and then those that the experts are given.

    A patch may replace either module, and what the experts are given is what counts. An indexer shows its
    keys, and -1 for each that it lacks.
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

    def after_indexer(module: nn.Module, args: Any, keys: Any) -> None:
        if isinstance(keys, Tensor) and not keys.is_floating_point() and keys.ndim > 1:
            see(nn.functional.pad(keys.flatten(0, -2), (0, budget - keys.shape[-1]), value=-1))

    if budget := key_budget(block):
        return [block.register_forward_hook(after_indexer)]
    routers = [child for name, child in block.named_children() if name in _ROUTERS]
    return [
        *(router.register_forward_hook(after_router) for router in routers),
        block.experts.register_forward_pre_hook(before_experts, with_kwargs=True),
    ]
