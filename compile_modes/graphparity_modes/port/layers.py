"""Compares the layers' outputs that a function port gives with the plain model's."""

from typing import Any

import torch
from torch import Tensor

from graphparity.base.precisions import FULL_PRECISION
from graphparity.errors import CouldNotRun
from graphparity.explain.explanation import Departure
from graphparity.runner import RunSpec
from graphparity.stats.constants import PRECISIONS
from graphparity_modes.models.decoder import is_decoder
from graphparity_modes.models.layers import decoder_layers
from graphparity_modes.models.load import load_model
from graphparity_modes.oracle.alterations import widen
from graphparity_modes.oracle.rounding import rounded_to
from graphparity_modes.port.logits import as_tensor
from graphparity_modes.port.runner import make_port


def layer_departures(spec: RunSpec, tokens: list[int]) -> tuple[Departure, ...]:
    case, port, device = spec.case, make_port(spec), torch.device("cpu")
    answer = port(tokens) if callable(port) and not is_decoder(port) else None
    if not (isinstance(answer, tuple) and len(answer) == 2):
        raise CouldNotRun("the port gives no layers; a function can return (logits, [each layer's output])")
    model = load_model(case.model, case.dtype, device, case.trust_remote_code)[0]
    with rounded_to(model, spec.mode.precision, 0):
        plain = _outputs(model, tokens)
    precision = spec.mode.precision or case.dtype
    widen(model, torch.float64 if precision == FULL_PRECISION else torch.float32, device)
    truth, theirs = _outputs(model, tokens), [as_tensor(each).cpu() for each in answer[1]]
    if [each.numel() for each in theirs] != [each.numel() for each in truth.values()]:
        shape = list(next(iter(truth.values())).shape)
        raise CouldNotRun(f"the port must give {len(truth)} layers' outputs, each of shape {shape}")
    return tuple(
        Departure(name, _distance(own, true), noise, PRECISIONS[precision].worst_multiple * noise)
        for (name, true), own in zip(truth.items(), theirs, strict=True)
        for noise in [_distance(plain[name], true)]
    )


def _outputs(model: Any, tokens: list[int]) -> dict[str, Tensor]:
    seen: dict[str, Tensor] = {}

    def keep(name: str, output: Any) -> None:
        seen[name] = (output[0] if isinstance(output, tuple) else output)[0].clone()

    layers = decoder_layers(model).items()
    hooks = [
        layer.register_forward_hook(lambda _, x, out, name=name: keep(name, out)) for name, layer in layers
    ]
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def _distance(values: Tensor, truth: Tensor) -> float:
    """Each token's error is a share of its own size, so that one huge activation hides no other."""
    errors = (values.double().view_as(truth) - truth).norm(dim=-1) / truth.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).square().mean().sqrt())
