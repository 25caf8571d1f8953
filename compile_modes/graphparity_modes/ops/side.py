"""One side of an op check, and one call of it in fresh, guarded memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from graphparity.base.judgement import Finding
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.ops.outcome import Outcome, whole
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import as_current, reaches_pinned_memory, synchronize
from graphparity_modes.machine.storage import gaps_between, is_strided, overlap
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.backward import Backward
from graphparity_modes.ops.guards import Arena, Surroundings, Watch
from graphparity_modes.ops.observe import named_leaves, observe
from graphparity_modes.triton_kernels.launches import intercept_launches
from graphparity_modes.triton_kernels.log import LaunchLog, OutOfBounds

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class OpCall:
    outcome: Outcome
    faults: tuple[Finding, ...]  # out-of-bounds reads and writes
    watch: Watch
    drew_random: bool
    returned: dict[str, torch.Tensor]
    declared: frozenset[str] = frozenset()  # the inputs that autograd knows it wrote

    def shared_with(self, other: "OpCall") -> set[str]:
        """The outputs that are in the same memory at each call."""
        return {
            name
            for name, x in self.returned.items()
            if name in other.returned and overlap(x, other.returned[name])
        }


@dataclass(eq=False)
class OpSide:
    label: str
    function: Callable[..., Any]
    device: torch.device | None  # None leaves each tensor where it is
    on_host: tuple[str, ...] = ()
    launches: LaunchLog = field(default_factory=LaunchLog)
    watched: bool = True  # a compiler is left alone, so that it does just what it does for its users
    guarded: bool = True
    owns_gaps: bool = False  # what lies between the elements of a view is the call's to use
    lent: frozenset[str] = frozenset()  # inputs that the other side may keep their gradients in
    backward: Backward | None = None  # each call is followed by its backward
    ties: Callable[[], AbstractContextManager[Any]] = nullcontext  # breaks them another way

    def call(self, placed: Arguments) -> Any:
        with self.ties():
            return self.backward(self.function, placed) if self.backward else placed.call(self.function)

    def is_on_host(self, name: str) -> bool:
        return any(is_within(name, parameter) for parameter in self.on_host)

    def main_device(self, arguments: Arguments) -> torch.device:
        return self.device or next((x.device for x in arguments.tensors().values() if not x.is_cpu), CPU)

    def place(self, arguments: Arguments, arena: Arena) -> Arguments:
        pins = reaches_pinned_memory(self.main_device(arguments))

        def relocate(views: dict[str, torch.Tensor]) -> tuple[torch.UntypedStorage, None]:
            first, stays = next(iter(views.values())), any(map(self.is_on_host, views))
            device = CPU if stays else self.device or first.device
            gaps = None if self.owns_gaps else gaps_between(list(views.values()))
            pinned = pins and device.type == "cpu"
            return arena.copy(first.untyped_storage(), first.dtype, device, gaps, pinned), None

        def move(name: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(CPU if self.is_on_host(name) else self.device or tensor.device, copy=True)

        return arguments.copy(relocate, move)

    def run(self, arguments: Arguments, surroundings: Surroundings, seed: int) -> OpCall:
        arena = Arena(surroundings, self.guarded)
        placed, watch = self.place(arguments, arena), Watch(arena)
        output, error, versions = None, None, _versions(placed)
        with seeded(self.main_device(arguments), seed) as drew, intercept_launches(self.launches):
            try:
                with watch if self.watched else nullcontext():
                    output = self.call(placed)
                synchronize(self.main_device(arguments))
            except (CouldNotRun, UsageError, OutOfBounds) as raised:
                self.launches.failure = self.launches.failure or raised
            except Exception as raised:
                if private.is_compiler_error(raised):
                    raise CouldNotRun(f"{self.label} did not compile: {first_line(raised)}") from raised
                error = first_line(raised)
            drew_random = drew()
        if error and "not resizable" in error and self.guarded:
            self.guarded = False
            return self.run(arguments, surroundings, seed)
        failure, self.launches.failure = self.launches.failure, None
        if failure is not None and not isinstance(failure, OutOfBounds):
            raise failure
        faults = memory_faults(arena, failure, output, placed)
        error = str(failure) if failure else error
        outcome = Outcome(error=error) if error else observe(output, placed)
        declared = frozenset(name for name, _ in _versions(placed).items() - versions.items())
        returned = _strided(named_leaves(output, placed)[0])
        return OpCall(outcome, faults, watch, drew_random, returned, declared)


def _versions(placed: Arguments) -> dict[str, int]:
    return {name: private.version_of(x) for name, x in placed.tensors().items() if x.requires_grad}


def memory_faults(
    arena: Arena, stray: OutOfBounds | None, output: Any, placed: Arguments
) -> tuple[Finding, ...]:
    outputs, inputs = named_leaves(output, placed)
    owners = {x.untyped_storage(): name for name, x in _strided(outputs | inputs).items()}
    faults = [
        whole("out-of-bounds write", owners.get(storage, "a temporary buffer"), f"the call wrote {where}")
        for storage, where in arena.trespasses()
    ]
    if stray:
        kind = f"out-of-bounds {'write' if stray.writes else 'read'}"
        faults.append(whole(kind, owners.get(stray.storage), str(stray)))
    return tuple(faults)


def _strided(values: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: x for name, x in values.items() if isinstance(x, torch.Tensor) and is_strided(x)}


def is_within(name: str, parameter: str) -> bool:
    return name == parameter or name.startswith((f"{parameter}[", f"{parameter}."))


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[Callable[[], bool]]:
    """Seed the generators, and restore them afterwards. Yields a test of whether numbers were drawn."""
    module: Any = None if device.type == "cpu" else torch.get_device_module(device)

    def state() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *([module.get_rng_state(device)] if module else [])]

    def restore(states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        if module:
            module.set_rng_state(states[1], device)

    callers = state()
    places = [CPU, device] if module else [CPU]
    restore(start := [torch.Generator(place).manual_seed(seed).get_state() for place in places])
    try:
        with as_current(device):
            yield lambda: not all(map(torch.equal, start, state()))
    finally:
        restore(callers)


def new_values(side: OpSide, arguments: Arguments, first: OpCall) -> Iterator[Arguments]:
    """Yield varied inputs, most changed first. A kernel's integers stay: they may be offsets or links."""
    has_kernels = side.launches.count or first.watch.library_calls
    for changes_integers in (True, False):
        varied = arguments.copy()
        for name, tensor in varied.tensors().items():
            if not is_strided(tensor) or not tensor.numel():
                continue
            is_quantized = tensor.itemsize == 1 and tensor.dim() > 1 and tensor.dtype is not torch.bool
            with suppress(NotImplementedError):  # a dtype with no arithmetic keeps its values
                if tensor.is_complex() or (tensor.is_floating_point() and tensor.itemsize > 1):
                    load(tensor, 0.75 * _rolled(tensor))
                elif changes_integers and side.is_on_host(name):  # a smaller length is the safe way to go
                    load(
                        tensor,
                        ~tensor if tensor.dtype is torch.bool else tensor - (tensor > 0).to(tensor.dtype),
                    )
                elif changes_integers and (is_quantized or not has_kernels):
                    load(tensor, _rolled(tensor))
        yield varied


def _rolled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.roll(1, 0) if tensor.dim() else tensor.clone()


def load(target: torch.Tensor, values: torch.Tensor) -> None:
    if is_strided(target):
        for dimension, stride in enumerate(target.stride()):
            if stride == 0 and target.shape[dimension]:  # an expanded tensor holds each value once
                target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
    target.copy_(values)


def load_all(targets: dict[str, torch.Tensor], arguments: Arguments) -> None:
    for name, values in arguments.tensors().items():
        load(targets[name], values)
