"""Judges every shared module, and tells a fault from a rewrite that moves work across a boundary.

A module that differs is a suspect. Its difference is added to the plain model, and followed outwards: a fault
shows in each enclosing module as that predicts. A scale folded into the next weights does not.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from graphparity.base.workload import Workload
from graphparity.runner import RunSpec
from graphparity.stats.limit import rms
from graphparity.stats.modules import Figure, Judged, ModuleReport, Weighed, is_idle, is_undone, weigh_module
from graphparity.trace import Floats
from graphparity.workers.serve import heartbeat, progress
from graphparity.workloads.sample import ModelCall, Sample
from graphparity_modes.modules.plain import PlainModules, Token, holds
from graphparity_modes.modules.replay import Output, Replays
from graphparity_modes.watch.boundary import Tokens
from graphparity_modes.watch.crossings import ModuleRecording


@dataclass(frozen=True, eq=False)
class _Suspect:
    """An output that is over a limit in one phase."""

    output: Output
    judged: Judged
    calls: tuple[ModelCall, ...]  # of one batch, up to the last in that phase
    noise: dict[Token, float]  # the size of the plain module's error
    ratios: dict[Token, float]  # of the tokens in that batch and phase that carry the difference


def examine_modules(
    spec: RunSpec, workload: Workload, sample: Sample, recording: ModuleRecording
) -> ModuleReport:
    plain = PlainModules(spec, workload, sample, recording)
    right: dict[str, Judged] = {}
    suspects: list[_Suspect] = []
    for output, tokens, outputs in plain.shared():
        heartbeat()
        weighed = weigh_module(outputs, plain.precision)
        for decoded in np.unique(outputs.decoded):
            figures = [figure for figure in weighed.figures if outputs.decoded[figure.tokens[0]] == decoded]
            judged = _judged(output[0], figures, weighed, tokens)
            if judged.margin > 1:
                suspects.append(_suspect(output, judged, figures, weighed, tokens, sample))
            elif judged.margin >= right.get(judged.module, judged).margin:
                right[judged.module] = judged
    wrong, rewritten = _Inquiry(plain).sort(suspects)
    differing = {suspect.judged.module for suspect in suspects}
    agreeing = tuple(judged for name, judged in right.items() if name not in differing)
    names = [judged.module for judged in (*agreeing, *wrong)]
    unjudged = (outer for outer in plain.outermost() if not any(outer == n or holds(outer, n) for n in names))
    return ModuleReport(agreeing, wrong, rewritten, tuple(unjudged))


def _judged(name: str, figures: Sequence[Figure], weighed: Weighed, tokens: Sequence[Token]) -> Judged:
    whole = next(figure for figure in figures if figure.clause == "phase")
    figure = max(figures, key=lambda figure: figure.margin)
    worst = tokens[figure.tokens[weighed.ratios[figure.tokens].argmax()]]
    size = figure.clause, figure.value, figure.limit, figure.column
    return Judged(name, whole.value, *size, worst.request, worst.call.step, worst.position)


def _suspect(
    output: Output,
    judged: Judged,
    figures: Sequence[Figure],
    weighed: Weighed,
    tokens: Sequence[Token],
    sample: Sample,
) -> _Suspect:
    """It is followed in the first batch that shows it, so that like suspects can be followed together."""
    failing = [figure for figure in figures if figure.margin > 1]
    shown = next((figure for figure in failing if figure.clause == "step"), failing[0]).tokens
    call = tokens[shown[weighed.ratios[shown].argmax()]].call
    calls = sample[call.batch] if call.step else (call,)
    own = [
        at
        for at, t in enumerate(tokens)
        if t.call.batch == call.batch and bool(t.call.step) == bool(call.step)
    ]
    least = rms(weighed.ratios[own]) / 2
    ratios = {tokens[at]: float(weighed.ratios[at]) for at in own if weighed.ratios[at] >= least}
    return _Suspect(output, judged, calls, dict(zip(tokens, weighed.noise.tolist(), strict=True)), ratios)


class _Inquiry:
    def __init__(self, plain: PlainModules) -> None:
        self._plain = plain
        self._depths = {name: depth for depth, level in enumerate(plain.levels) for name in level}
        self._undisturbed = cache(lambda calls, depth: plain.replay.run(calls, plain.levels[depth]))

    def sort(self, suspects: Sequence[_Suspect]) -> tuple[tuple[Judged, ...], tuple[str, ...]]:
        """The innermost modules that are wrong, and the names of those that are only rewritten."""
        groups = defaultdict(list)
        for suspect in suspects:
            name, place = suspect.output
            groups[self._depths[name], re.sub(r"\.\d+\b", ".*", name), place, suspect.calls].append(suspect)
        wrong: dict[str, Judged] = {}
        rewritten: dict[str, None] = {}
        for key in sorted(groups, key=lambda key: (-key[0], len(key[3]))):
            progress(f"following {key[1]}")
            left = [
                s for s in groups[key] if not any(n == s.output[0] or holds(s.output[0], n) for n in wrong)
            ]
            rewritten |= dict.fromkeys(suspect.output[0] for suspect in left)
            for depth in reversed(range(key[0])):
                left = list(self._lasting(left, depth)) if left else left
            wrong |= {suspect.output[0]: suspect.judged for suspect in left}
        worst_first = sorted(wrong.values(), key=lambda judged: -judged.margin)
        return tuple(worst_first), tuple(name for name in rewritten if name not in wrong)

    def _lasting(self, group: Sequence[_Suspect], depth: int) -> Iterator[_Suspect]:
        """Those whose difference shows in the modules that enclose them at this depth."""
        plain, calls = self._plain, group[0].calls
        run = partial(plain.replay.run, calls, plain.levels[depth])
        undisturbed = self._undisturbed(calls, depth)
        disturbed = run({suspect.output: partial(plain.difference, suspect.output) for suspect in group})
        rounded = cache(lambda: run({suspect.output: partial(self._rounding, suspect) for suspect in group}))

        def vanishes(suspect: _Suspect, witness: str) -> bool:
            if not (seen := self._at(suspect, witness, undisturbed, disturbed)):
                return False
            candidate, before, after = seen
            if is_undone(candidate - before, after - before):
                return True
            ratio = float(np.median(list(suspect.ratios.values())))
            seen = self._at(suspect, witness, undisturbed, disturbed, rounded())
            return bool(seen) and is_idle(ratio, seen[2] - seen[1], seen[3] - seen[1])

        for suspect in group:
            witnesses = (name for name in plain.levels[depth] if holds(name, suspect.output[0]))
            if not any(vanishes(suspect, witness) for witness in witnesses):
                yield suspect

    def _rounding(self, suspect: _Suspect, call: ModelCall) -> Tensor | None:
        """Noise of the size of the plain module's error."""
        if (like := self._plain.difference(suspect.output, call)) is None:
            return None
        sizes = [suspect.noise.get(Token(call, *at), 0.0) for at in Tokens(call).places(len(like))]
        return torch.randn_like(like) * torch.tensor(sizes)[:, None] / math.sqrt(like.shape[1])

    def _at(self, suspect: _Suspect, witness: str, *runs: Replays) -> list[Floats]:
        """The witness's output in the candidate and in each run, at the tokens that carry the difference."""
        rows: list[list[Tensor]] = []
        for call in dict.fromkeys(token.call for token in suspect.ratios):
            if all(witness in run[call] and 0 in run[call][witness].outputs for run in runs):
                each = [self._plain.values(run[call][witness].outputs[0]) for run in runs]
                each.insert(0, self._plain.candidate(call, (witness, 0)))
                chosen = [Token(call, *at) in suspect.ratios for at in Tokens(call).places(len(each[0]))]
                # The logits are the last tokens' alone, and a last layer may rightly skip all the others.
                if not any(chosen) and not call.step and _spares_last_tokens(suspect, call):
                    chosen = [True] * len(chosen)
                rows += [[vectors[torch.tensor(chosen)] for vectors in each]] * any(chosen)
        return [torch.cat(column).numpy() for column in zip(*rows, strict=True)]


def _spares_last_tokens(suspect: _Suspect, call: ModelCall) -> bool:
    return 2 * len(suspect.ratios) >= sum(len(piece.tokens) - 1 for piece in call.pieces)
