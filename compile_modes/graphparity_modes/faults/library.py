"""The table of changes, and the places where one can be made.

A file in this package adds to the table with `@fault` or `@harmless`. Classes are patched for good, since the
worker ends with the run.
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import torch

from graphparity.audit import Change
from graphparity.mode import Part
from graphparity_modes import faults
from graphparity_modes.inprocess import executor as executor_module
from graphparity_modes.inprocess.cache import SlotCache
from graphparity_modes.inprocess.executor import Executor
from graphparity_modes.inprocess.loop import PlainLoop
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.inprocess.site import Site
from graphparity_modes.inprocess.step import StepFunction
from graphparity_modes.models.layers import decoder_layers, input_embeddings, output_head
from graphparity_modes.speculation.loop import SpeculativeLoop

Injector = Callable[["Injection"], None]

_INJECTORS: dict[Change, Injector] = {}


def fault(family: str, **traits: Any) -> Callable[[Injector], Injector]:
    """Register a fault under the function's name and docstring. `traits` are fields of `Change`."""

    def register(injector: Injector) -> Injector:
        name, summary = injector.__name__.replace("_", "-"), (injector.__doc__ or "").partition("\n")[0]
        _INJECTORS[Change(name, family, summary, **traits)] = injector
        return injector

    return register


def harmless(family: str) -> Callable[[Injector], Injector]:
    return fault(family, harmless=True)


@cache
def catalogue() -> dict[str, Change]:
    for module in pkgutil.iter_modules(faults.__path__):
        import_module(f"{faults.__name__}.{module.name}")
    return {change.name: change for change in sorted(_INJECTORS, key=lambda c: (c.harmless, c.family))}


def inject(part: Part, name: str, size: float | None, model: Any, site: Site) -> None:
    change = catalogue()[name]
    _INJECTORS[change](Injection(part, model, site, max(change.sizes, default=0.0) if size is None else size))


def around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a function or method. The replacement gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))


class Injection:
    def __init__(self, part: Part, model: Any, site: Site, size: float) -> None:
        self.model, self.site, self.size = model, site, size
        self._counts = site.counts(part)
        self._counts.setdefault("fired", 0)
        self._never_fired = f"{part} never fired"
        site.doubt(self._never_fired)
        site.mark_always(part)

    def fire(self, condition: object = True) -> bool:
        """Note that the change's trigger was met. Call it from host code only, never from a traced step."""
        if condition:
            self._counts["fired"] += 1
            if self._never_fired in self.site.log.doubts:
                self.site.log.doubts.remove(self._never_fired)
        return bool(condition)

    def with_executor(self, change: Callable[[Executor], None]) -> None:
        """Change the model's executor, once its steps are compiled and captured."""

        def make_executor(original: Callable[..., Executor], *arguments: Any) -> Executor:
            change(executor := original(*arguments))
            return executor

        around(ModelRunner, "make_executor", make_executor)

    def with_feeds(
        self, phase: str, change: Callable[[Executor, Sequence[Feed]], Sequence[Feed] | None]
    ) -> None:
        """Call `change` on the feeds of each call of this executor method. It may return replacements."""
        self.with_executor(
            lambda executor: around(executor, phase, lambda run, feeds: run(change(executor, feeds) or feeds))
        )

    def track_prompt_ends(self) -> dict[int, int]:
        """A dict from each slot to its request's prompt length, which every prefill updates."""
        ends: dict[int, int] = {}

        def admit(original: Any, loop: Any, executor: Executor, rows: Any) -> None:
            ends.update({row.slot: len(row.request.prompt) for row in rows})
            original(loop, executor, rows)

        for kind in (PlainLoop, SpeculativeLoop):
            around(kind, "admit", admit)
        return ends

    def fire_on(self, trigger: Callable[[Sequence[Feed]], object], *phases: str) -> None:
        def watch(executor: Executor, feeds: Sequence[Feed]) -> None:
            self.fire(trigger(feeds))

        for phase in phases or ("prefill", "chunks", "decode"):
            self.with_feeds(phase, watch)

    def with_step(self, wrap: Callable[[StepFunction, SlotCache], StepFunction]) -> None:
        """Wrap the step function, inside whatever compiles or captures it."""

        def prepare_step(original: Callable[..., Any], model: Any, *arguments: Any) -> Any:
            step, cache = original(model, *arguments)
            return (wrap(step, cache) if model is self.model else step), cache

        around(executor_module, "prepare_step", prepare_step)

    @property
    def layers(self) -> Sequence[torch.nn.Module]:
        return list(decoder_layers(self.model).values())

    def pick(self, depth: float, wanted: Callable[[torch.nn.Module], bool]) -> Any:
        """The last wanted module of the layer at this share of the depth, or of the nearest that has one."""
        layers = self.layers
        for index in sorted(range(len(layers)), key=lambda index: abs(index - depth * (len(layers) - 1))):
            if found := [module for module in layers[index].modules() if wanted(module)]:
                return self._named(found[-1])
        return None

    @property
    def head(self) -> Any:
        """None where a decoder of one's own has no such module."""
        return (head := output_head(self.model)) and self._named(head)

    def _named(self, module: torch.nn.Module) -> torch.nn.Module:
        """Record the faulted module's name in the evidence, so that `explain` can be scored."""
        self._counts["module"] = next(name for name, other in self.model.named_modules() if other is module)
        return module

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = next(
            input_embeddings(self.model).parameters(), next(self.model.parameters())
        ).dtype
        return dtype


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def lose_values(cache: SlotCache, slot: int, positions: range) -> bool:
    """Zero the cached values at these positions in every layer. False if the model caches none."""
    cells, stores = cache.cells_of(slot, positions), [store for store in cache.values if store is not None]
    for store in stores:
        store[cells] = 0
    return bool(stores)
