"""Runs the plain model on a batch's calls, with the candidate's inputs put into chosen modules.

The rest of the model runs as ever, and so makes the masks and fills the cache. The chosen modules must not
hold each other.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphparity.stats.constants import SAME_TABLE
from graphparity.workloads.sample import ModelCall
from graphparity_modes.watch import boundary
from graphparity_modes.watch.boundary import MAIN, Key, ModuleInputs, Tokens
from graphparity_modes.watch.crossings import LOGITS, Kept, ModuleHost, ModuleRecording, Spool

Output = tuple[str, int]  # a module's name, and a place among its results
Addition = Callable[[ModelCall], Tensor | None]  # what to add to an output's vectors


@dataclass(frozen=True)
class Choice:
    scores: Tensor  # [tokens, groups, options]
    count: int  # how many of the options are taken


class WatchingChoices(TorchFunctionMode):
    def __init__(self, see: Callable[[Tensor, int], None]) -> None:
        """`see` gets the scores, with the options last, and how many are taken."""
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, Tensor.topk):
            self._topk(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _topk(self, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
        if input.is_floating_point() and 0 < k < input.shape[dim]:
            self._see((input if largest else -input).movedim(dim, -1), k)


def chose_others(ours: Sequence[Choice], theirs: Sequence[Choice]) -> Tensor:
    """For each token, whether two runs of the same choices took different options."""

    def taken(choice: Choice) -> Tensor:
        return choice.scores.topk(choice.count).indices.sort().values.flatten(1)

    return torch.cat([taken(a) != taken(b) for a, b in zip(ours, theirs, strict=True)], dim=1).any(dim=1)


def closeness(plain: Sequence[Choice], wide: Sequence[Choice]) -> tuple[Tensor, Tensor]:
    """For each token, its narrowest choice's gap, and how far the plain module's scores are off.

    Both are shares of the scores' range. A score of zero or minus infinity marks an option as ruled out.
    """
    gaps, wobbles = [], []
    for rounded, exact in zip(plain, wide, strict=True):
        ours, scores = rounded.scores.cpu().double(), exact.scores.cpu().double()
        open_ = scores.isfinite() & (scores != 0)
        best = scores.topk(exact.count + 1).values
        span = (best[..., 0] - scores.where(open_, torch.inf).amin(-1)).clamp(min=1e-30)
        gaps.append(((best[..., -2] - best[..., -1]) / span).nan_to_num(torch.inf).amin(-1))
        off = (ours - scores).abs().where(open_ & ours.isfinite() & (ours != 0), 0)
        wobbles.append((off.amax(-1) / span).nan_to_num().amax(-1))
    return torch.stack(gaps).amin(0), torch.stack(wobbles).amax(0)


@dataclass(frozen=True)
class Replayed:
    """One call of one plain module. It has only the outputs that the candidate's has too."""

    outputs: dict[int, Kept] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)


Replays = dict[ModelCall, dict[str, Replayed]]


class Replay:
    def __init__(self, host: ModuleHost, recording: ModuleRecording, spool: Spool) -> None:
        self._host, self._recording, self._spool = host, recording, spool
        self._may_choose = True  # until a call shows otherwise: watching slows every op

    def run(
        self,
        calls: Sequence[ModelCall],
        names: Collection[str],
        additions: Mapping[Output, Addition] | None = None,
    ) -> Replays:
        """What the named modules return, in each call where they could be given the candidate's input."""
        modules, replays = self._host.modules(), {}
        self._shared, self._chose = set(names), False
        with ExitStack() as hooks:
            for (name, place), addition in (additions or {}).items():
                hooks.callback(
                    boundary.hook_output(modules[name], partial(self._add, place, addition)).remove
                )
            for name in self._shared - {LOGITS}:
                hooks.callback(boundary.hook_input(modules[name], partial(self._enter, name)).remove)
                hooks.callback(boundary.hook_output(modules[name], partial(self._leave, name)).remove)
            run = self._host.logits(calls)
            for call in calls:
                self._begin(call)
                with WatchingChoices(self._choose) if self._may_choose else nullcontext():
                    logits = next(run)
                replays[call] = self._end(logits)
        self._may_choose = self._chose
        return replays

    def _begin(self, call: ModelCall) -> None:
        self._tokens, self._crossings = Tokens(call), self._recording.crossings[call]
        self._replayed = {LOGITS: Replayed()}
        self._times, self._running = Counter([LOGITS]), LOGITS

    def _end(self, logits: Tensor) -> dict[str, Replayed]:
        self._leave(LOGITS, logits)
        # A module that missed one call's input may have other state in the next.
        self._shared = {name for name in self._shared if self._times[name] == 1 and name in self._replayed}
        return {name: each for name, each in self._replayed.items() if name in self._shared}

    def _enter(self, name: str, arguments: ModuleInputs) -> ModuleInputs | None:
        self._times[name] += 1
        if name not in self._crossings or (new := self._inputs(name, arguments)) is None:
            return None
        self._replayed[name], self._running = Replayed(), name
        return boundary.with_inputs(arguments, new)

    def _inputs(self, name: str, arguments: ModuleInputs) -> dict[Key, Tensor] | None:
        """The candidate's inputs in the plain module's form. None if it lacks one that is needed."""
        recorded, new = self._crossings[name].inputs, {}
        for key, tensor in boundary.input_tensors(arguments).items():
            if (own := self._tokens.read(tensor)) is None:
                continue
            is_table = len(key) > 1
            if not _fits(recorded.get(key), own):
                if own.is_floating_point() and not is_table:
                    return None
                continue
            theirs = self._spool.get(recorded[key]).to(own)
            if not is_table or (theirs - own).float().norm() <= SAME_TABLE * own.float().norm():
                new[key] = self._tokens.written(tensor, theirs)
        return new if MAIN in new else None

    def _leave(self, name: str, output: Any) -> None:
        self._running = LOGITS
        for place, tensor in boundary.outputs_of(output).items() if name in self._replayed else ():
            own = self._tokens.read(tensor)
            if own is not None and _fits(self._crossings[name].outputs.get(place), own):
                self._replayed[name].outputs[place] = self._spool.put(own)

    def _choose(self, scores: Tensor, count: int) -> None:
        self._chose = True
        if (vectors := self._tokens.read(scores)) is not None and self._running != LOGITS:
            grouped = vectors.cpu().reshape(len(vectors), -1, scores.shape[-1])
            self._replayed[self._running].choices.append(Choice(grouped.clone(), count))

    def _add(self, place: int, addition: Addition, output: Any) -> Any:
        if (added := addition(self._tokens.call)) is None:
            return None
        tensor = boundary.outputs_of(output)[place]
        if (own := self._tokens.read(tensor)) is None or own.shape != added.shape:
            return None
        return boundary.with_output(output, place, self._tokens.written(tensor, own + added.to(own)))


def _fits(kept: Kept | None, own: Tensor) -> bool:
    return (
        kept is not None
        and kept.shape == own.shape
        and kept.dtype.is_floating_point == own.is_floating_point()
    )
