"""Runs one scorer over a grid of proposals, and reads its scores into a trace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphparity.base.dotted import is_reference, resolve
from graphparity.base.judgement import Finding
from graphparity.base.workload import Workload
from graphparity.checks.scorers import ScorerPart
from graphparity.errors import UsageError, unknown
from graphparity.judges.comparison import MAX_FINDINGS
from graphparity.runner import RunSpec
from graphparity.stats.constants import FINEST_SCORER_ROUNDING, SCORER_ROUNDINGS
from graphparity.trace import Guide, Ints, Path, Step, Trace
from graphparity.workers.serve import progress
from graphparity_modes.inprocess.executor import Layout
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.readout import read_steps
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.step import prepare_step, step_inputs
from graphparity_modes.models.load import load_skeleton
from graphparity_modes.speculation.loop import require_roll_back
from graphparity_modes.speculation.scorers import SCORERS, Proposal, Scorer, Scores, Target


def find_scorer(name: str) -> Scorer:
    if not is_reference(name):
        if name not in SCORERS:
            raise unknown("scorer", name, [*SCORERS, "package.module:function"])
        return SCORERS[name]
    scorer: Scorer = resolve(name)
    if not callable(scorer):
        raise UsageError(f"{name} is not callable; name a function of (target, proposals)")
    return scorer


class ScorerRunner(ModelHost):
    def __init__(self, spec: RunSpec) -> None:
        case, part = spec.case, spec.mode.parts[0]
        assert isinstance(part, ScorerPart)
        for side in (*case.modes, case.reference):  # a typo in either is found before any weights load
            find_scorer(side.parts[0].arguments()["which"])
        if skeleton := load_skeleton(case.model, case.trust_remote_code):
            require_roll_back(case.model, skeleton)
        super().__init__(spec)
        require_roll_back(case.model, self.model)
        self._part, self._scorer = part, find_scorer(part.which)

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        """Score each request's proposal, which is all but the last of its tokens in the guide."""
        assert guide is not None
        layout = Layout.of(workload, self.facts.context)
        step, _ = prepare_step(self.model, layout.capacities, self.device)
        requests: list[list[Step]] = []
        findings: list[Finding] = []
        for index, (numbers, batch) in enumerate(workload.numbered()):
            progress(*workload.progress_at(index))
            target = Target(self.model, step, layout.spans[index], self.device)
            proposals = [
                Proposal(request.prompt, tuple(guide.tokens_of(number)[:-1]), slot)
                for number, request, slot in zip(numbers, batch.requests, layout.slots[index], strict=True)
            ]
            if cached := [Feed(p.context[:-1], 0, p.slot) for p in proposals if len(p.context) > 1]:
                step(*step_inputs(cached, self.device), target.span, False)
            rows = self._rows(self._scorer(target, proposals), proposals)
            for number, (probs, logprobs, token_ids) in zip(numbers, rows, strict=True):
                probes = guide.probes[guide.offsets[number] : guide.offsets[number + 1]]
                path = Path(ran=(str(self._part),), rows=len(proposals))
                requests.append(self._read(logprobs, token_ids, probes if probes.size else None, path))
                findings += _probability_findings(self._part.which, number, probs, logprobs)
        return Trace.of(
            requests, forced=True, texts=self.texts(requests), findings=(*findings[:MAX_FINDINGS],)
        )

    def _rows(self, given: Any, proposals: Sequence[Proposal]) -> list[tuple[Tensor, Tensor, Tensor]]:
        vocabulary = self.facts.vocabulary
        try:
            scores = given if isinstance(given, Scores) else Scores.of(given)
            columns = zip(proposals, scores.probs, scores.logprobs, scores.token_ids, strict=True)
            rows = []
            for proposal, probs, logprobs, ids in columns:
                count = len(proposal.tokens) + 1
                probs, logprobs, ids = probs[:count], logprobs[:count], torch.as_tensor(ids[:count])
                if not probs.shape == logprobs.shape == (count, vocabulary) or ids.shape != (count,):
                    raise ValueError(f"a row with {count - 1} proposed has the shape {list(logprobs.shape)}")
                if ids.is_floating_point() or not ((ids >= 0) & (ids < vocabulary)).all():
                    raise ValueError("a token id is not in the vocabulary")
                rows.append((probs, logprobs, ids))
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise UsageError(
                f"{self._part.which} must return Scores, or for each row logits of the shape "
                f"[proposed + 1, {vocabulary}] ({error})"
            ) from None
        return rows

    def _read(self, logprobs: Tensor, token_ids: Tensor, probes: Ints | None, path: Path) -> list[Step]:
        """Read the steps, then undo the normalisation, which would hide probabilities not summing to 1."""
        steps = read_steps(logprobs, token_ids.tolist(), self.spec.case.top_k, probes, path)
        return list(map(_shifted, steps, logprobs.cpu().double().logsumexp(dim=-1).tolist()))


def _shifted(step: Step, by: float) -> Step:
    columns = ("token_logprob", "top_logprobs", "probe_logprobs", "vocab_mean")
    values = {name: getattr(step, name) for name in columns}
    return replace(
        step, **{name: np.add(value, by).tolist() for name, value in values.items() if value is not None}
    )


def _probability_findings(scorer: str, request: int, probs: Tensor, logprobs: Tensor) -> list[Finding]:
    """Check a scorer's probabilities against its log-probabilities, which alone are compared elsewhere."""
    kinds = [torch.finfo(column.dtype) for column in (probs, logprobs)]
    rounding = SCORER_ROUNDINGS * max(FINEST_SCORER_ROUNDING, *(kind.eps for kind in kinds))
    logs, given = logprobs.cpu().double(), probs.cpu().double()
    expected = logs.exp()
    limit = rounding * (expected * (1 + logs.abs())).nan_to_num() + kinds[0].tiny
    error = (given - expected).abs().nan_to_num(nan=torch.inf)
    step, token = divmod(int((error / limit).argmax()), logs.shape[1])
    if error[step, token] <= limit[step, token]:
        return []
    message = (
        f"{scorer} gives token {token} a probability of {given[step, token]:.6g}, "
        f"though its log-probability means {expected[step, token]:.6g}"
    )
    measures = {"error": float(error[step, token]), "limit": float(limit[step, token])}
    return [Finding("probability", message, request, step, **measures)]  # type: ignore[arg-type]
