"""Places each drawn token in the oracle's whole distribution, as the logits go by."""

import numpy as np
import torch
from torch import Tensor

from graphparity.base.completions import bare_step
from graphparity.base.sampling import DRAW
from graphparity.base.trace import Floats, Guide, Path, Step, Trace
from graphparity.base.workload import Workload
from graphparity.rule.draws import place
from graphparity.rule.tolerance import LEAST_DRAW_NOISE
from graphparity_modes.inprocess.sampler import Sampler


class Placing:
    def __init__(self, workload: Workload, guide: Guide, rounded: Trace | None, draft: Trace | None) -> None:
        """`rounded` is a run of the same steps in the candidate's precision, if that is coarse."""
        self._draft, self._sampler = draft, Sampler(seed=0)
        self._tokens, self._rounded = guide.tokens, rounded
        self._settings = [
            r.sampling for at, r in enumerate(workload.requests) for _ in range(guide.length(at))
        ]
        self._medians: list[float] = []
        self.draws = np.zeros(len(guide.tokens), DRAW)

    def __call__(self, logits: Tensor, rows: list[int]) -> list[Step]:
        values, own = logits.double().cpu().numpy(), np.array(rows)
        noise, settings = self._noise(values, rows), [self._settings[row] for row in rows]
        draft = self._drafted(rows, logits.shape[1])
        for sampling in filter(None, set(settings)):
            alike = np.array([each == sampling for each in settings])
            self.draws[own[alike]] = place(
                values[alike],
                self._tokens[own[alike]],
                sampling,
                noise[alike],
                draft=None if draft is None else draft[alike],
            )
        return [bare_step(int(token), Path()) for token in self._tokens[rows]]

    def _drafted(self, rows: list[int], vocabulary: int) -> Floats | None:
        if self._draft is None or self._draft.top_ids[rows].max() >= vocabulary:
            return None
        logits = np.full((len(rows), vocabulary), -np.inf, np.float32)
        np.put_along_axis(logits, self._draft.top_ids[rows], self._draft.top_logprobs[rows], 1)
        settings = list(filter(None, (self._settings[row] for row in rows)))
        return self._sampler.probabilities(torch.from_numpy(logits), settings).double().numpy()

    def _noise(self, logits: Floats, rows: list[int]) -> Floats:
        """How rounding moves each step's best tokens against each other; never less than is usual."""
        if self._rounded is None:
            return np.full(len(rows), LEAST_DRAW_NOISE)
        with np.errstate(invalid="ignore"):
            errors = self._rounded.top_logprobs[rows] - np.take_along_axis(
                logits, self._rounded.top_ids[rows], 1
            )
        each = np.ma.masked_invalid(errors).std(axis=1).filled(0)
        self._medians.append(float(np.median(each)))
        return np.asarray(np.maximum(each, max(float(np.mean(self._medians)), LEAST_DRAW_NOISE)))
