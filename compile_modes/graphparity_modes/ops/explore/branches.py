"""Inputs that may take the candidate down a branch that has not run. Only one that does is judged."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from graphparity.stats.constants import STEERING_SCALE
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.explore.given import Derived, Given, with_values

_VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    f"times {STEERING_SCALE}": lambda x: x * STEERING_SCALE,
    f"over {STEERING_SCALE}": lambda x: x / STEERING_SCALE,
    "all negative": lambda x: -x.abs(),
    "all zero": lambda x: x * 0,
}


def steered(given: Given, matters: Callable[[Arguments], bool]) -> Iterator[Derived]:
    """`matters` says whether the reference's result changes. A switch that it ignores has another meaning."""
    arguments = given.arguments
    named = (*zip(arguments.names, arguments.args, strict=False), *arguments.kwargs.items())
    for name, value in named:
        if type(value) is bool and matters(flipped := _with_argument(arguments, name, not value)):
            yield Derived(f"{name}={not value}", flipped, seeks_branch=True)
    for name in given.free_floats:
        x = given.tensors[name]
        for words, change in _VALUES.items() if name in given.signed_floats else ():
            yield Derived(f"{name} {words}", with_values(arguments, {name: change(x)}), seeks_branch=True)
        if x.dim() > 1 and x.is_contiguous() and not (turned := x.mT.contiguous().mT).is_contiguous():
            instead = {name: turned.requires_grad_(arguments.tensors()[name].requires_grad)}
            yield Derived(f"{name} laid out by columns", arguments.copy(instead=instead), seeks_branch=True)


def _with_argument(arguments: Arguments, name: str, value: bool) -> Arguments:
    if name in arguments.kwargs:
        return replace(arguments, kwargs=arguments.kwargs | {name: value})
    pairs = zip(arguments.names, arguments.args, strict=True)
    return replace(arguments, args=tuple(value if each == name else old for each, old in pairs))
