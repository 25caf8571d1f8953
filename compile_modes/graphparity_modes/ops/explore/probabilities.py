"""Reads a sampler's probabilities on their way to its one draw. Counting draws is far less sharp."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graphparity.base.judgement import Judgement
from graphparity.ops.outcome import whole
from graphparity.stats import constants
from graphparity_modes.machine import private
from graphparity_modes.machine.storage import tensors_in
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.explore import shapes
from graphparity_modes.ops.explore.given import Given, can_be_derived_from
from graphparity_modes.ops.explore.reading import Uses
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.side import OpSide, seeded
from graphparity_modes.ops.trial import OpTrial
from graphparity_modes.triton_kernels.launches import intercept_launches


class _DrawWatch(private.DispatchMode):
    """Knows `multinomial`, a race against exponential noise, and the same race in logarithms."""

    def __init__(self) -> None:
        super().__init__()
        self.draws, self.roundoff = 0, 0.0
        self.weights: Tensor | None = None  # [..., choices]
        self.choice: Tensor | None = None
        self.orders: list[Tensor] = []  # a sort's or a top-k's indices, which a choice may be looked up in
        self._noise = self._log_noise = self._race = torch.empty(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.rstrip("_") if private.is_operator(func) else ""
        other = args[1] if len(args) > 1 else None
        is_race = (name, id(other)) in (("div", id(self._noise)), ("sub", id(self._log_noise)))
        if is_race or name == "multinomial":
            self.weights = (
                args[0].cpu().double().softmax(-1) if name == "sub" else args[0].cpu().double().clone()
            )
        output = func(*args, **kwargs or {})
        self.draws += bool(name) and torch.Tag.nondeterministic_seeded in func.tags
        if name and not func.is_view and name not in ("sort", "topk", "clone", "gather", "index"):
            rounded = (torch.finfo(x.dtype).eps / 2 for x in tensors_in(output) if x.is_floating_point())
            self.roundoff = max([self.roundoff, *rounded])
        if name == "exponential":
            self._noise = output
        elif name == "log" and args[0] is self._noise:
            self._log_noise = output
        elif is_race:
            self._race = output
        elif name == "multinomial" or (name == "argmax" and args[0] is self._race):
            self.choice = output.cpu().flatten().clone()
        elif name in ("sort", "topk"):
            self.orders.append(output[1].cpu().clone())
        return output


def _watched(side: OpSide, arguments: Arguments, seed: int) -> tuple[Tensor, float] | None:
    """Each row's probabilities, likeliest first, and their rounding; None unless they decide the result."""
    placed = side.place(arguments, Arena(FIRST, guarded=False))
    watch = _DrawWatch()
    launched = side.launches.count
    try:
        with seeded(side.main_device(arguments), seed), intercept_launches(side.launches), watch:
            results = tensors_in(side.call(placed))
    except Exception:  # other values may be outside its contract
        return None
    if watch.draws != 1 or watch.weights is None or watch.choice is None or side.launches.count != launched:
        return None
    rows, choice = watch.weights.reshape(-1, watch.weights.shape[-1]), watch.choice
    if len(choice) != len(rows):
        return None
    alike = (order.reshape(rows.shape) for order in watch.orders if order.numel() == rows.numel())
    answers = [choice, *(order.gather(1, choice[:, None])[:, 0] for order in alike)]
    if not any(x.cpu().flatten().tolist() == answer.tolist() for x in results[:1] for answer in answers):
        return None
    return (rows / rows.sum(-1, keepdim=True)).sort(descending=True).values, watch.roundoff


def judge_probabilities(trial: OpTrial) -> Judgement:
    """Rounding may move a cut past a token, but not in the same row again with other values."""
    arguments, seed, sides = trial.arguments, trial.case.options.seed, (trial.reference, trial.candidate)
    if not trial.candidate.watched or not can_be_derived_from(arguments):
        return Judgement()
    given, wrong, findings = Given(arguments, Uses(), lambda arguments: True), torch.tensor(True), []
    watched = Judgement(evidence={"probabilities": {"compared": "on their way to the draw"}})
    for turn in range(1 + constants.CONFIRMATIONS):
        values = shapes.shaken(given, arguments, seed + turn) if turn else arguments
        ours, theirs = (_watched(side, values, seed) for side in sides)
        if ours is None or theirs is None or len(ours[0]) != len(theirs[0]):
            return Judgement()
        width = max(ours[0].shape[1], theirs[0].shape[1])
        expected, actual = (torch.nn.functional.pad(x, (0, width - x.shape[1])) for x, _ in (ours, theirs))
        limit = max(constants.LEAST_MOVED_SHARE, constants.MOVED_ROUNDINGS * max(ours[1], theirs[1]))
        moved = (actual - expected).abs().sum(-1) / 2
        if not (wrong := wrong & (moved > limit)).any():
            return watched
        row = int(moved.argmax())
        rank = int((actual - expected)[row].abs().argmax())
        message = (
            f"in row {row}, {moved[row]:.3%} of the probability goes to other choices (limit {limit:.3%}); "
            f"the choice of rank {rank + 1} has {expected[row, rank]:.3%} in the reference, "
            f"and {actual[row, rank]:.3%} in the candidate"
        )
        findings.append(replace(whole("distribution", None, message), error=float(moved[row]), limit=limit))
    return watched + Judgement(tuple(findings[:1]))
