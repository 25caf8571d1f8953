"""The oracle's side of `score`: the log-probabilities of given tokens, raw or after a sampler's settings."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from graphparity.base.sampling import Sampling
from graphparity.base.workload import Batch, Request, Workload
from graphparity.completions import bare_step
from graphparity.judges.rollouts import shifted
from graphparity.stats.reading import Reading, bounds, recognise
from graphparity.trace import Floats, Guide, Ints, Path, Step
from graphparity.workloads.rollouts import Rollout
from graphparity_modes.oracle.alterations import MAKERS, nudged, with_error
from graphparity_modes.oracle.passes import Passes
from graphparity_modes.oracle.runner import OracleRunner

_RUNS = 2  # the two stand for a right sampler and a right trainer
_SAMPLED_TOKENS = 192  # whose whole logits are kept, to find how a side took its values


class RolloutScorer(OracleRunner):
    def readings(self, chunk: Sequence[Rollout]) -> dict[str, Reading]:
        scored = np.flatnonzero(np.concatenate([each.scored for each in chunk]))
        rows = np.random.default_rng(0).permutation(scored)[:_SAMPLED_TOKENS]
        wanted, kept = set(rows.tolist()), dict[int, Floats]()

        def keep(logits: Floats, tokens: Ints, own: list[int]) -> None:
            kept.update({row: logits[at].copy() for at, row in enumerate(own) if row in wanted})

        tokens = self._scan(chunk, keep)[rows]
        logits = np.stack([kept[row] for row in rows.tolist()])

        def values(side: str, shift: int) -> Floats:
            own = (np.where(each.scored, each.values[side], np.nan) for each in chunk)
            chosen: Floats = np.concatenate([shifted(each, shift) for each in own])[rows]
            return chosen

        return {
            side: recognise(
                logits, tokens, {by: values(side, by) for by in (0, 1, -1)}, self.spec.case.sampling
            )
            for side in chunk[0].values
        }

    def rounded(self, chunk: Sequence[Rollout], settings: Sequence[Sampling]) -> Floats:
        if self._dtype is torch.float64:  # a nudge is as large as half precision's rounding
            return np.stack([self._bounds(chunk, settings)] * _RUNS, axis=1)
        runs = []
        for seed in range(_RUNS):
            with nudged(self.model, seed):
                runs.append(self._bounds(chunk, settings))
        return np.stack(runs, axis=1)

    def true(self, chunk: Sequence[Rollout], settings: Sequence[Sampling], fits: bool) -> dict[str, Floats]:
        self._widen()
        found = {"": self._bounds(chunk, settings)}
        for name in MAKERS if fits else ():
            with with_error(self.model, name, getattr(torch, self.spec.case.dtype)) as applies:
                found |= {name: self._bounds(chunk, settings)} if applies else {}
        return found

    def _bounds(self, chunk: Sequence[Rollout], settings: Sequence[Sampling]) -> Floats:
        found = np.zeros((len(settings), sum(len(each.scored) for each in chunk), 2))

        def fill(logits: Floats, tokens: Ints, rows: list[int]) -> None:
            found[:, rows] = [bounds(logits, tokens, sampling) for sampling in settings]

        self._scan(chunk, fill)
        return found

    def _scan(self, chunk: Sequence[Rollout], see: Callable[[Floats, Ints, list[int]], None]) -> Ints:
        """Show `see` the logits before each token from a rollout's first scored one. Returns those tokens."""
        requests = (Request(tuple(each.tokens[: each.first].tolist()), len(each.scored)) for each in chunk)
        tokens = np.concatenate([each.tokens[each.first :] for each in chunk])
        guide = Guide(np.cumsum([0, *(len(each.scored) for each in chunk)]), tokens, tokens[:, None])

        def read(logits: Tensor, rows: list[int]) -> list[Step]:
            see(logits.double().cpu().numpy(), tokens[rows], rows)
            return [bare_step(0, Path())] * len(rows)

        Passes(self.model, self.device, Workload((Batch(tuple(requests)),)), guide, read).run("")
        return tokens
