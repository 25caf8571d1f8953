"""The reference in float64, and how far each of its elements moves when its arithmetic is disturbed."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from graphparity.errors import CouldNotRun, first_line
from graphparity.ops.compare import Truth
from graphparity.ops.outcome import Array, Outcome
from graphparity.stats.constants import KEPT_SQUARES, NOISE_POOL, REACH_DIRECTIONS, REACH_NUDGE
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import for_float64
from graphparity_modes.machine.precision import exact_precision
from graphparity_modes.machine.storage import elements_of, is_strided
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.observe import observe
from graphparity_modes.ops.side import CPU, OpSide, seeded
from graphparity_modes.triton_kernels.launches import intercept_launches
from graphparity_modes.triton_kernels.log import LaunchLog

_MEAN = 1  # ATen's number for that reduction

# What code asks for when it means "precise enough". A cast to half precision is meant, so it still rounds.
_WORKING = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_WIDER = _WORKING | {torch.float16: torch.float64, torch.bfloat16: torch.float64}


class _Widen(private.DispatchMode):
    """Runs every op in float64, even after `.float()` and on weights that the reference closes over."""

    def __init__(self, nudge: float, direction: int) -> None:
        super().__init__()
        self._nudge, self._offsets = nudge, random.Random(direction)
        self.moves_to_host = False  # those weights, and whatever it makes on a device with no float64

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.view.dtype and args[0].dtype in _WIDER.values():
            raise TypeError("it looks at the bits of a float")
        if not private.is_operator(func) or func.is_view or func.overloadpacket is torch.ops.aten.set_:
            return func(*args, **kwargs)
        written = private.written_parameters(func)

        def read(name: str, value: Any) -> Any:
            items, structure = private.flatten(value)
            return value if name in written else private.unflatten(map(self._widen, items), structure)

        args = tuple(map(read, private.parameter_names(func), args))
        output = func(*args, **{k: read(k, v) for k, v in kwargs.items()})
        if self._nudge and (terms := _hidden_terms(func, args, output)) is not None:
            return output + terms.nan_to_num(0, 0, 0) * self._change(terms)
        return output

    def _change(self, tensor: torch.Tensor) -> torch.Tensor:
        """Cut from one pool of noise on the tensor's device, since drawing it anew costs most of the run."""
        pool = _noise_pool(tensor.device)
        start, count = self._offsets.randrange(NOISE_POOL), tensor.numel()
        turn = pool[start : start + min(count, NOISE_POOL)] * self._nudge
        return turn.repeat(-(-count // NOISE_POOL))[:count].view(tensor.shape)

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WORKING.get(value, value)
        if self.moves_to_host and isinstance(value, torch.Tensor | torch.device):
            value = value.cpu() if isinstance(value, torch.Tensor) else CPU
        if not isinstance(value, torch.Tensor):
            return value
        wide = value.to(_WIDER.get(value.dtype, value.dtype))
        if not self._nudge or wide.dtype not in _WIDER.values() or not is_strided(wide):
            return wide
        return wide.clone().addcmul_(wide, self._change(wide))


@cache
def _noise_pool(device: torch.device) -> torch.Tensor:
    """Twice over, so that a stretch may begin anywhere. It is the same on every device."""
    draws = torch.Generator().manual_seed(0)
    return torch.randn(NOISE_POOL, generator=draws, dtype=torch.float64, device=CPU).repeat(2).to(device)


def _hidden_terms(func: Any, args: Any, output: Any) -> torch.Tensor | None:
    """The size of the terms that cancel inside a fused op, where disturbing its operands moves both alike."""
    logits: torch.Tensor = args[0] if args else output
    if func is torch.ops.aten._log_softmax.default:  # x - logsumexp(x)
        return logits.logsumexp(args[1], keepdim=True)
    if func is torch.ops.aten.binary_cross_entropy_with_logits.default:  # softplus(x) - x * target
        if output.shape == logits.shape:
            return logits
        is_mean = len(args) < 5 or args[4] == _MEAN
        return logits.square().sum().sqrt() / (logits.numel() if is_mean else 1)
    return None


def measure_truth(side: OpSide, arguments: Arguments, expected: Outcome, seed: int) -> Truth:
    """The reference's float64 results and their sensitivity. Raises CouldNotRun if float64 fails."""

    def run(nudge: float = 0.0, direction: int = 0) -> dict[str, Array]:
        values = _run_wide(side, arguments, _Widen(nudge, direction), seed).values
        return {
            name: value.data
            for name, value in values.items()
            if value.data is not None
            and name in expected.values
            and value.shape == expected.values[name].shape
        }

    exact = run()
    floats = [name for name in exact if expected.values[name].format]
    total, largest = ({name: np.zeros(exact[name].shape) for name in floats} for _ in range(2))
    for direction in range(REACH_DIRECTIONS):
        # The slope between two points on the same side: an input that sits on a jump must not count it.
        near, far = run(REACH_NUDGE, direction), run(2 * REACH_NUDGE, direction)
        for name in near.keys() & far.keys() & set(floats):
            with np.errstate(all="ignore"):
                square = np.square((far[name] - near[name]) / REACH_NUDGE)
                total[name] = total[name] + np.minimum(square, largest[name])
                largest[name] = np.maximum(square, largest[name])
    return Truth(exact, {name: np.sqrt(total[name] / KEPT_SQUARES) for name in floats})


def _run_wide(side: OpSide, arguments: Arguments, mode: _Widen, seed: int) -> Outcome:
    own = side.main_device(arguments)
    device = for_float64(own)
    mode.moves_to_host = device != own

    def relocate(views: dict[str, torch.Tensor]) -> tuple[torch.UntypedStorage, torch.dtype | None]:
        first = next(iter(views.values()))
        stays = any(map(side.is_on_host, views)) or (first.is_cpu and side.device is None)
        wide = _WIDER.get(first.dtype) if all(x.dtype is first.dtype for x in views.values()) else None
        content = elements_of(first.untyped_storage(), first.dtype if wide else torch.uint8)
        return content.to(CPU if stays else device, wide, copy=True).untyped_storage(), wide

    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        placed = arguments.copy(relocate)
        if side.backward and side.backward.own:
            function, backward = side.backward.in_float64(side.function)
            side = replace(side, function=function, backward=backward)
        with (
            seeded(device, seed),
            exact_precision() if device.type != "cpu" else nullcontext(),
            intercept_launches(LaunchLog()),
            torch.compiler.set_stance("force_eager"),
            mode,
        ):
            output = side.call(placed)
        return observe(output, placed)
    except Exception as error:
        raise CouldNotRun(first_line(error)) from error
    finally:
        torch.set_default_dtype(default)
