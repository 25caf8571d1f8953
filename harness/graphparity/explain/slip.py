"""Names the slip behind a mismatch. It reads the result's own numbers, so the candidate need not be here."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphparity.base import registry
from graphparity.base.judgement import StepTokens
from graphparity.base.words import Progress, plural
from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.mode import Mode
from graphparity.results.check import Check
from graphparity.runner import RunSpec
from graphparity.stats.constants import LEAST_LOGPROB_ERROR, PRECISIONS, TELLING_FIT
from graphparity.trace import Floats, Guide
from graphparity.workers.worker import worker_for

_TOKENS = 384  # that each try of a slip runs on, unless one request alone is longer
_PLAINLY_OFF = 4  # times the limit. A larger error tells no more, and is harder to fit.


@dataclass(frozen=True)
class Nearest:
    words: str
    before: float  # the rms of the candidate's distance from the plain model
    left: float  # and from the model with the slip


_nearest_slip: Callable[[RunSpec, Workload, Guide, Floats, float], Nearest] = registry.SLIP_SEARCH


def name_slip(check: Check, case: Case, progress: Progress) -> str:
    """The slip in words. It is confirmed only if the mismatch disappears when the oracle makes it too."""
    if not (chosen := _telling_requests(check)):
        return ""
    workload = Workload(tuple(Batch((Request(prompt, len(steps)),)) for prompt, steps in chosen))
    every = [step for _, steps in chosen for step in steps]
    guide = Guide(
        np.cumsum([0, *(len(steps) for _, steps in chosen)]),
        np.array([step.reference.emitted for step in every]),
        np.array([step.candidate.ids for step in every]),
    )
    theirs, noise = np.array([step.candidate.logprobs for step in every]), check.noise
    enough = PRECISIONS[noise.precision].rms_multiple * noise.levels["largest"].rms if noise else 0
    enough = max(enough, LEAST_LOGPROB_ERROR)
    with worker_for(case, "the oracle", progress) as worker:
        found = worker.call(
            _nearest_slip, RunSpec(case, Mode(), role="oracle"), workload, guide, theirs, enough
        )
    change = f"over {plural(len(every), 'step')}, its error falls from {found.before:.2g} to {found.left:.2g}"
    if found.left <= min(enough, found.before / 2):
        return f"matches the model with {found.words}; {change}"
    if found.words and 1 - (found.left / found.before) ** 2 >= TELLING_FIT:
        return f"resembles the model with {found.words}, which is not confirmed; {change}"
    return "it is none of the usual slips of a port"


def _telling_requests(check: Check) -> list[tuple[tuple[int, ...], list[StepTokens]]]:
    """Those that are furthest off for their length, with their steps up to the first that is lacking."""
    if not (check.steps and check.workload):
        return []
    ratios, requests = check.steps.ratios, check.workload.requests
    steps: dict[int, list[StepTokens]] = defaultdict(list)
    for each in check.steps.tokens:
        is_usable = min(each.candidate.ids) >= 0 and all(map(math.isfinite, each.candidate.logprobs))
        if (
            is_usable
            and each.step == len(steps[each.request])
            and not any(requests[each.request].inputs.key)
            and not check.workload.batch_of(each.request).updated
        ):
            steps[each.request].append(each)

    def length(number: int) -> int:
        return len(requests[number].prompt) + len(steps[number])

    def worth(number: int) -> float:
        shown = sum(min(ratio, _PLAINLY_OFF) for ratio in ratios[number][: len(steps[number])])
        return shown / length(number)

    chosen: list[int] = []
    for number in sorted((number for number in steps if steps[number]), key=worth, reverse=True):
        if not chosen or sum(map(length, [*chosen, number])) <= _TOKENS:
            chosen.append(number)
    return [(requests[number].prompt, steps[number]) for number in chosen]
