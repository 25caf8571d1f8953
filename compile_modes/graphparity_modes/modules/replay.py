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

from torch import Tensor

from graphparity.workloads.sample import Call
from graphparity_modes.modules import boundary
from graphparity_modes.modules.boundary import MAIN, Arguments, Key, Tokens
from graphparity_modes.modules.choices import Choice, WatchingChoices
from graphparity_modes.modules.host import LOGITS, ModuleHost
from graphparity_modes.modules.record import Recording
from graphparity_modes.modules.spool import Kept, Spool

Output = tuple[str, int]  # a module's name, and a place among its results
Addition = Callable[[Call], Tensor | None]  # what to add to an output's vectors

# Rotary tables further apart than this share of their size have another layout, and each side keeps its own.
_SAME_TABLE = 0.25


@dataclass(frozen=True)
class Replayed:
    """One call of one plain module. It has only the outputs that the candidate's has too."""

    outputs: dict[int, Kept] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)


Replays = dict[Call, dict[str, Replayed]]


class Replay:
    def __init__(self, host: ModuleHost, recording: Recording, spool: Spool) -> None:
        self._host, self._recording, self._spool = host, recording, spool
        self._may_choose = True  # until a call shows otherwise: watching slows every op

    def run(
        self,
        calls: Sequence[Call],
        names: Collection[str],
        additions: Mapping[Output, Addition] | None = None,
    ) -> Replays:
        """What the named modules return, in each call where they could be given the candidate's input."""
        modules, replays = self._host.modules(), {}
        self._shared, self._chose = set(names), False
        with ExitStack() as hooks:
            for (name, place), addition in (additions or {}).items():
                hooks.callback(boundary.after(modules[name], partial(self._add, place, addition)).remove)
            for name in self._shared - {LOGITS}:
                hooks.callback(boundary.before(modules[name], partial(self._enter, name)).remove)
                hooks.callback(boundary.after(modules[name], partial(self._leave, name)).remove)
            run = self._host.logits(calls)
            for call in calls:
                self._begin(call)
                with WatchingChoices(self._choose) if self._may_choose else nullcontext():
                    logits = next(run)
                replays[call] = self._end(logits)
        self._may_choose = self._chose
        return replays

    def _begin(self, call: Call) -> None:
        self._tokens, self._crossings = Tokens(call), self._recording.crossings[call]
        self._replayed = {LOGITS: Replayed()}
        self._times, self._running = Counter([LOGITS]), LOGITS

    def _end(self, logits: Tensor) -> dict[str, Replayed]:
        self._leave(LOGITS, logits)
        # A module that missed one call's input may have other state in the next.
        self._shared = {name for name in self._shared if self._times[name] == 1 and name in self._replayed}
        return {name: each for name, each in self._replayed.items() if name in self._shared}

    def _enter(self, name: str, arguments: Arguments) -> Arguments | None:
        self._times[name] += 1
        if name not in self._crossings or (new := self._inputs(name, arguments)) is None:
            return None
        self._replayed[name], self._running = Replayed(), name
        return boundary.with_inputs(arguments, new)

    def _inputs(self, name: str, arguments: Arguments) -> dict[Key, Tensor] | None:
        """The candidate's inputs in the plain module's form. None if it lacks one that is needed."""
        recorded, new = self._crossings[name].inputs, {}
        for key, tensor in boundary.inputs_of(arguments).items():
            if (own := self._tokens.read(tensor)) is None:
                continue
            is_table = len(key) > 1
            if not _fits(recorded.get(key), own):
                if own.is_floating_point() and not is_table:
                    return None
                continue
            theirs = self._spool.get(recorded[key]).to(own)
            if not is_table or (theirs - own).float().norm() <= _SAME_TABLE * own.float().norm():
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
