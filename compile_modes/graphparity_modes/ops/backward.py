"""One call with gradients on, followed by its backward."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from graphparity.ops.outcome import GRADIENT
from graphparity_modes.machine.devices import for_float64
from graphparity_modes.machine.storage import is_strided, overlap
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.observe import Differentiated, named_leaves

# What autograd puts in place of a backward that a registered op lacks.
_STAND_INS = ("NotImplemented", "WarnNotImplemented")


@dataclass(eq=False)
class Backward:
    own: dict[str, torch.Tensor]  # parameters of the callable itself, by name
    written: set[str]  # inputs that the op changes in place, which autograd allows on no leaf
    meanwhile: Callable[[], object] = lambda: None  # runs between the forward and the backward
    # What the latest call showed.
    results: dict[str, torch.Tensor] = field(default_factory=dict)  # those that have a backward
    reached: set[str] = field(default_factory=set)  # the parameters that they depend on
    missing: set[str] = field(default_factory=set)  # gradients that came back as None

    def __call__(self, function: Callable[..., Any], placed: Arguments) -> Differentiated:
        """With no upstream gradient in `placed`, only the forward runs."""
        inputs = {name: x for name, x in placed.tensors().items() if x.requires_grad}
        written = {name: inputs[name] for name in self.written & inputs.keys()}
        # Autograd's own threads would not see which launches are being logged.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            try:
                leaves = inputs | {name: _put_behind(x) for name, x in written.items()} | self.own
                starts = {name: x.grad_fn for name, x in written.items()}
                output = placed.call(function)
                unseen = [x for name, x in written.items() if x.grad_fn is starts[name]]
                results = {
                    name: x
                    for name, x in (named_leaves(output, placed)[0] | written).items()
                    if isinstance(x, torch.Tensor) and x.grad_fn and not _is_within(x, unseen)
                }
                if not placed.upstream:
                    self._survey(results)
                    return Differentiated(output, {})
                self.meanwhile()
                return Differentiated(output, self._gradients(results, leaves, placed.upstream))
            finally:
                for tensor in written.values():
                    tensor.detach_().requires_grad_()

    def _survey(self, results: dict[str, torch.Tensor]) -> None:
        nodes = _nodes(x.grad_fn for x in results.values())
        is_lacking = any(node.name().rpartition(":")[2] in _STAND_INS for node in nodes)
        self.results = {} if is_lacking else {name: x.detach() for name, x in results.items()}
        variables = {id(getattr(node, "variable", None)) for node in nodes}
        self.reached = {name for name, x in self.own.items() if id(x) in variables}

    def _gradients(
        self,
        results: dict[str, torch.Tensor],
        leaves: dict[str, torch.Tensor],
        upstream: dict[str, torch.Tensor],
    ) -> dict[str, torch.Tensor]:
        given = [x.to(results[name].dtype) for name, x in upstream.items()]
        found = torch.autograd.grad(
            [results[name] for name in upstream], [*leaves.values()], given, allow_unused=True
        )
        gradients = dict(zip(leaves, found, strict=True))
        self.missing = {GRADIENT + name for name, x in gradients.items() if x is None}
        return {
            name: torch.zeros_like(leaves[name]) if x is None else x.to_dense()
            for name, x in gradients.items()
        }

    def in_float64(self, function: Callable[..., Any]) -> tuple[Callable[..., Any], "Backward"]:
        """A copy of a module, since a parameter's gradient has that parameter's dtype."""
        wide = {
            id(x): torch.nn.Parameter(
                x.detach().to(for_float64(x.device)).to(torch.promote_types(x.dtype, torch.float64))
            )
            for x in self.own.values()
        }
        return copy.deepcopy(function, dict(wide)), replace(
            self, own={name: wide[id(x)] for name, x in self.own.items()}
        )


def _put_behind(tensor: torch.Tensor) -> torch.Tensor:
    """Make a leaf the result of another, in the same memory. Returns that other."""
    leaf = tensor.detach().clone().requires_grad_()
    tensor.requires_grad_(False).copy_(leaf)
    return leaf


def _is_within(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return is_strided(tensor) and any(overlap(tensor, other) for other in others)


def _nodes(roots: Iterable[Any]) -> set[Any]:
    seen: set[Any] = set()
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
    return seen
