"""The tensors that a function uses besides its arguments. A part that saves the function must know them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


@dataclass(frozen=True)
class Holdings:
    module: nn.Module | None = None  # holds what it only reads
    places: tuple[tuple[Any, Any], ...] = ()  # a container and a key for each tensor that it writes

    @staticmethod
    def of(function: Any) -> "Holdings":
        own = Holdings(function if isinstance(function, nn.Module) else None)
        declared = getattr(function, "holdings", None)
        return declared if isinstance(declared, Holdings) else own

    def declare(self, function: Any) -> None:
        function.holdings = self

    @property
    def state(self) -> list[Tensor]:
        return [container[key] for container, key in self.places]

    @contextmanager
    def using(self, state: Sequence[Tensor]) -> Iterator[None]:
        """Let the function write to these tensors in place of its own."""
        own = self.state
        self._put(state)
        try:
            yield
        finally:
            self._put(own)

    def _put(self, state: Sequence[Tensor]) -> None:
        for (container, key), tensor in zip(self.places, state, strict=True):
            container[key] = tensor
