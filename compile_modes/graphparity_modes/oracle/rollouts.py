"""The oracle's side of `score`: the log-probabilities of given tokens, raw or after a sampler's settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphparity.base.sampling import Sampling
from graphparity.base.workload import Batch, Request, Workload
from graphparity.completions import bare_step
from graphparity.errors import UsageError
from graphparity.judges.rollouts import shifted
from graphparity.stats.constants import OLD_PREFIX, OLD_WEIGHTS
from graphparity.stats.reading import Reading, bounds, recognise
from graphparity.trace import Floats, Guide, Ints, Path, Step
from graphparity.workers.serve import heartbeat
from graphparity.workloads.rollouts import Rollout
from graphparity_modes.inprocess.cache import is_recurrent
from graphparity_modes.machine.devices import in_float64
from graphparity_modes.models.layers import text_config
from graphparity_modes.oracle.alterations import MAKERS, nudged, with_error
from graphparity_modes.oracle.passes import Passes
from graphparity_modes.oracle.runner import OracleRunner

_RUNS = 2  # the two stand for a right sampler and a right trainer
_SAMPLED_TOKENS = 192  # whose whole logits are kept, to find how a side took its values


class RolloutScorer(OracleRunner):
    _previous: "RolloutScorer | None" = None

    def load_previous(self, model: str) -> None:
        self._previous = RolloutScorer(replace(self.spec, case=replace(self.spec.case, model=model)))
        if _shapes(self._previous.model) != _shapes(self.model):
            raise UsageError(
                f"{model} has other tensors than {self.spec.case.model}; "
                "give --previous the same model before its last update"
            )
        self._previous._widen()

    def readings(self, chunk: Sequence[Rollout], declared: Sampling | None) -> dict[str, Reading]:
        scored = np.flatnonzero(np.concatenate([each.scored for each in chunk]))
        rows = np.random.default_rng(0).permutation(scored)[:_SAMPLED_TOKENS]
        wanted, kept = set(rows.tolist()), dict[int, Tensor]()

        def keep(logits: Tensor, tokens: Ints, own: list[int]) -> None:
            kept.update({row: logits[at].clone() for at, row in enumerate(own) if row in wanted})

        tokens = self._scan(chunk, keep)[rows]
        logits = torch.stack([kept[row] for row in rows.tolist()])

        def values(side: str, shift: int) -> Floats:
            own = (np.where(each.scored, each.values[side], np.nan) for each in chunk)
            chosen: Floats = np.concatenate([shifted(each, shift) for each in own])[rows]
            return chosen

        return {
            side: recognise(logits, tokens, {by: values(side, by) for by in (0, 1, -1)}, declared)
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
        if self._previous:
            found[OLD_WEIGHTS] = self._previous._bounds(chunk, settings)
            if not (self.facts.own_cache or is_recurrent(text_config(self.model))):
                pieces = (self._after_prefix(self._previous.model, each, settings) for each in chunk)
                found[OLD_PREFIX] = np.concatenate([piece for own in pieces for piece in own], axis=1)
        return found

    def _after_prefix(self, earlier: Any, rollout: Rollout, settings: Sequence[Sampling]) -> Iterator[Floats]:
        """The `earlier` model fills the cache up to the prompt's last token, as a prefix cache would have."""
        tokens, cache, start = torch.tensor(rollout.tokens, device=self.device)[None], None, rollout.first - 1
        if start:
            cache = earlier.get_decoder()(input_ids=tokens[:, :start], use_cache=True).past_key_values
        for at in range(start, tokens.shape[1] - 1, _SAMPLED_TOKENS):
            heartbeat()
            following = rollout.tokens[at + 1 : at + 1 + _SAMPLED_TOKENS]
            output = self.model(tokens[:, at : at + len(following)], past_key_values=cache, use_cache=True)
            cache, logits = output.past_key_values, in_float64(output.logits[0])
            yield np.array([bounds(logits, following, sampling) for sampling in settings])

    def _bounds(self, chunk: Sequence[Rollout], settings: Sequence[Sampling]) -> Floats:
        found = np.zeros((len(settings), sum(len(each.scored) for each in chunk), 2))

        def fill(logits: Tensor, tokens: Ints, rows: list[int]) -> None:
            found[:, rows] = [bounds(logits, tokens, sampling) for sampling in settings]

        self._scan(chunk, fill)
        return found

    def _scan(self, chunk: Sequence[Rollout], see: Callable[[Tensor, Ints, list[int]], None]) -> Ints:
        """Show `see` the logits before each token from a rollout's first scored one. Returns those tokens."""
        requests = (Request(tuple(each.tokens[: each.first].tolist()), len(each.scored)) for each in chunk)
        tokens = np.concatenate([each.tokens[each.first :] for each in chunk])
        guide = Guide(np.cumsum([0, *(len(each.scored) for each in chunk)]), tokens, tokens[:, None])

        def read(logits: Tensor, rows: list[int]) -> list[Step]:
            see(in_float64(logits), tokens[rows], rows)
            return [bare_step(0, Path())] * len(rows)

        Passes(self.model, self.device, Workload((Batch(tuple(requests)),)), guide, read).run("")
        return tokens


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in model.named_parameters()}
