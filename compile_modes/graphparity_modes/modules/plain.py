"""The plain modules' outputs on the candidate's inputs, in the case's dtype and at higher precision."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.workload import Workload
from graphparity.runner import RunSpec
from graphparity.stats.modules import Outputs, near_ties
from graphparity.trace import Bools, Floats
from graphparity.workers.serve import progress_through
from graphparity.workloads.sample import ModelCall, Sample
from graphparity_modes.machine.devices import has_float64
from graphparity_modes.machine.precision import settle_precision
from graphparity_modes.models.layers import decoder_layers, unwrapped
from graphparity_modes.modules.replay import Choice, Output, Replay, Replays, chose_others, closeness
from graphparity_modes.oracle.alterations import widen
from graphparity_modes.watch.boundary import Tokens
from graphparity_modes.watch.crossings import LOGITS, Kept, ModuleHost, ModuleRecording, Spool

_SCALE_STEP = 0.01


class Token(NamedTuple):
    call: ModelCall
    request: int
    position: int


def holds(outer: str, inner: str) -> bool:
    return outer != inner and (outer == LOGITS or inner.startswith(f"{outer}."))


class PlainModules:
    def __init__(self, spec: RunSpec, workload: Workload, sample: Sample, recording: ModuleRecording) -> None:
        wide = torch.float64 if spec.case.dtype == FULL_PRECISION else torch.float32
        if wide is torch.float64 and not has_float64(torch.device(spec.case.device)):
            spec = replace(spec, case=replace(spec.case, device="cpu"))
        host = ModuleHost(spec, workload, recording.masked)
        self.sample, self._recording, self._spool = sample, recording, Spool(recording.file)
        self.precision = host.facts.precision or spec.case.dtype
        self.replay = Replay(host, recording, self._spool)
        self._own = host.modules()
        self._layers = list(decoder_layers(unwrapped(host.model)))
        recorded = dict.fromkeys(name for crossings in recording.crossings.values() for name in crossings)
        self.levels = self._levels([name for name in recorded if name in self._own or name == LOGITS])
        self._plain = self._run_levels(f"in {spec.case.dtype}")
        settle_precision(True)
        widen(host.model, wide, host.device)
        self._wide = self._run_levels("at higher precision")
        self._rescaled = self._run_rescaled()

    def _levels(self, names: Sequence[str]) -> list[list[str]]:
        """The names by depth. Level 0 holds the layers: errors pile up there, so it is never judged."""
        holders = [n for n in names if n == LOGITS or any(holds(n, layer) for layer in self._layers[:1])]
        inner = set(names) - set(holders)
        depths = {name: sum(outer in inner for outer in _enclosing(name)) for name in names if name in inner}
        deepest = max(depths.values(), default=-1)
        return [
            holders,
            *([name for name in depths if depths[name] == depth] for depth in range(deepest + 1)),
        ]

    def _run_levels(self, how: str) -> Replays:
        replays: Replays = {call: {} for calls in self.sample for call in calls}
        for depth, names in enumerate(self.levels[1:], start=1):
            progress_through(f"{how}, depth", depth - 1, len(self.levels) - 1)
            for calls in self.sample:
                for call, replayed in self.replay.run(calls, names).items():
                    replays[call] |= replayed
        return replays

    def _run_rescaled(self) -> Replays:
        """The attention modules, each with a slightly larger scale."""
        scaled = [name for level in self.levels[1:] for name in level if _has_scale(self._own[name])]
        names = [name for name in scaled if not any(holds(name, other) for other in scaled)]
        with ExitStack() as changes:
            for module in (self._own[name] for name in names):
                changes.enter_context(
                    mock.patch.object(module, "scaling", module.scaling * (1 + _SCALE_STEP))
                )
            runs = [self.replay.run(calls, names) for calls in self.sample if names]
        return {call: replayed for run in runs for call, replayed in run.items()}

    def outermost(self) -> list[str]:
        """The plain model's layers, and the modules with weights beside them."""
        holders = {LOGITS, *(outer for layer in self._layers[:1] for outer in _enclosing(layer))}
        beside = (name for name in self._own if name not in holders and name.rpartition(".")[0] in holders)
        return [name for name in beside if any(True for _ in self._own[name].parameters())]

    def shared(self) -> Iterator[tuple[Output, list[Token], Outputs]]:
        """Each output that both sides have, on the tokens that can be judged."""
        for name in (name for level in self.levels[1:] for name in level):
            seen = [call for call in self._wide if name in self._wide[call] and name in self._plain[call]]
            for place in sorted({place for call in seen for place in self._wide[call][name].outputs}):
                calls = [call for call in seen if self._has(call, name, place)]
                if calls and (gathered := self._gather(calls, name, place)):
                    yield (name, place), *gathered

    def candidate(self, call: ModelCall, output: Output) -> Tensor:
        return self.values(self._recording.crossings[call][output[0]].outputs[output[1]])

    def difference(self, output: Output, call: ModelCall) -> Tensor | None:
        """The candidate's vectors less the plain module's at higher precision."""
        name, place = output
        if name not in self._wide[call] or place not in self._wide[call][name].outputs:
            return None
        return self.candidate(call, output) - self.values(self._wide[call][name].outputs[place])

    def values(self, kept: Kept) -> Tensor:
        return self._spool.get(kept).double()

    def _has(self, call: ModelCall, name: str, place: int) -> bool:
        plain, wide = self._plain[call][name], self._wide[call][name]
        return place in plain.outputs and place in wide.outputs and _alike(plain.choices, wide.choices)

    def _gather(
        self, calls: Sequence[ModelCall], name: str, place: int
    ) -> tuple[list[Token], Outputs] | None:
        kept = {call: self._wide[call][name].outputs[place] for call in calls}
        tokens = [Token(call, *at) for call in calls for at in Tokens(call).places(kept[call].shape[0])]
        candidate = _joined([self.candidate(call, (name, place)) for call in calls])
        plain = _joined([self.values(self._plain[call][name].outputs[place]) for call in calls])
        wide = _joined([self.values(kept[call]) for call in calls])
        if candidate is None or plain is None or wide is None:
            return None
        usable = np.isfinite(plain).all(axis=1) & np.isfinite(wide).all(axis=1)
        usable &= ~self._may_swap(calls, name, len(tokens))
        if not (tokens := [token for token, is_usable in zip(tokens, usable, strict=True) if is_usable]):
            return None
        numbers = np.repeat(np.arange(len(calls)), [kept[call].shape[0] for call in calls])[usable]
        positions = np.array([token.position for token in tokens])
        decoded = np.array([token.call.step > 0 for token in tokens])
        outputs = Outputs(candidate[usable], plain[usable], wide[usable], numbers, positions, decoded)
        if all(name in self._rescaled.get(call, ()) for call in calls):
            rescaled = torch.cat([self.values(self._rescaled[call][name].outputs[place]) for call in calls])
            outputs = replace(outputs, by_scale=(rescaled.numpy() - wide)[usable] / _SCALE_STEP)
        return tokens, outputs

    def _may_swap(self, calls: Sequence[ModelCall], name: str, count: int) -> Bools:
        choices = [(self._plain[call][name].choices, self._wide[call][name].choices) for call in calls]
        if all(wide for _, wide in choices):
            gaps, wobbles = (
                torch.cat(each).numpy() for each in zip(*(closeness(*c) for c in choices), strict=True)
            )
            if len(gaps) != count:
                return np.ones(count, bool)
            swapped = np.concatenate([self._swapped(call, name) for call in calls])
            return near_ties(gaps, wobbles, swapped, self.precision)
        # Experts that are chosen in a way that cannot be watched may swap for any token.
        inside = (inner for inner, _ in self._own[name].named_modules())
        return np.full(count, any(inner.rpartition(".")[2] == "experts" for inner in inside))

    def _swapped(self, call: ModelCall, name: str) -> Bools:
        """The tokens for which the router inside `name` takes other experts on the candidate's input."""
        outer = self._wide[call][name].choices
        swapped = np.zeros(len(outer[0].scores), bool)
        for other, inner in self._wide[call].items():
            if holds(name, other) and _alike(outer, inner.choices):
                swapped |= chose_others(outer, inner.choices).numpy()
        return swapped


def _alike(ours: Sequence[Choice], theirs: Sequence[Choice]) -> bool:
    return [(c.scores.shape, c.count) for c in ours] == [(c.scores.shape, c.count) for c in theirs]


def _has_scale(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "scaling", None), float)


def _enclosing(name: str) -> list[str]:
    return [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]


def _joined(vectors: Sequence[Tensor]) -> Floats | None:
    """None if their width varies from call to call, as with one value for each key."""
    return torch.cat(list(vectors)).numpy() if len({each.shape[1] for each in vectors}) == 1 else None
