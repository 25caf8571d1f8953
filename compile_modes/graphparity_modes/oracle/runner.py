"""The oracle: the same weights at higher precision. Where rounding is coarse, it also maps that rounding."""

from dataclasses import replace
from functools import reduce
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from graphparity.base.precisions import DTYPES, FULL_PRECISION
from graphparity.base.sampling import DRAW, Draws
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.completions import bare_step
from graphparity.runner import Facts, RunSpec
from graphparity.stats.arrays import Values, like, on_host
from graphparity.stats.constants import DECLARED_RERUNS, JUMP_ALLOWANCE, LEAST_DRAW_NOISE, PRECISIONS, RERUNS
from graphparity.stats.draws import place_draws
from graphparity.trace import Floats, Guide, OracleTrace, Path, Step, Trace
from graphparity_modes.inprocess.host import ModelHost, context_of
from graphparity_modes.inprocess.loop import Sampler
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine.devices import for_float64, in_float64
from graphparity_modes.models.experts import choosers
from graphparity_modes.models.load import load_model
from graphparity_modes.oracle.alterations import MAKERS, nudged, widen, with_error
from graphparity_modes.oracle.passes import Passes, probing
from graphparity_modes.oracle.rounding import rounded_to
from graphparity_modes.oracle.routing import CannotFollow

_SMALL_VOCABULARY = 4096  # below this, each call costs more than its work, and numpy's cost less
_DRAFT_TOKENS = 64  # the best ones stand for its whole distribution


class OracleRunner(ModelHost):
    """With a `RunSpec.variant`, it gives the true numbers and nothing more."""

    exact = True

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        torch.compiler.set_stance("force_eager")
        self._precision = spec.precision or self.facts.precision or spec.case.dtype
        self._dtype = torch.float64 if self._precision == FULL_PRECISION else torch.float32
        self._widened = self._updated = self._patched = False

    def choose_device(self, precision: str) -> torch.device:
        device, precision = super().choose_device(precision), self.spec.precision or precision
        return for_float64(device) if precision == FULL_PRECISION and not self.spec.case.sampling else device

    def describe(self) -> Facts:
        dtype = str(self._dtype).removeprefix("torch.")
        return replace(self.facts, provenance={**super().describe().provenance, "dtype": dtype})

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        assert guide is not None, "the oracle only ever scores another side's tokens"
        try:
            return self._run_stretches(workload, guide)
        except CannotFollow:
            return self._run_stretches(workload, replace(guide, routes=None))

    def _run_stretches(self, workload: Workload, guide: Guide) -> OracleTrace:
        """Each stretch of batches that share their weights gets a model of its own."""
        traces = []
        for updated, stretch in groupby(workload.numbered(), lambda each: each[1].updated):
            if updated != self._updated:
                self.model = None  # so that the two are never held at once
                self.model, self._updated, self._widened = self.load(updated)[0], updated, False
                self._patched = False
            for part in () if self._patched else self.spec.mode.parts:  # the reference's, which quantize it
                self.model = part.unproved().apply(
                    self.model, Site(self.device, self.spec, workload=workload)
                )
            self._patched = True
            numbers = [number for own, _ in stretch for number in own]
            traces.append(self._run(workload.only(set(numbers)), guide.only(numbers)))
        return reduce(_joined, traces)

    def _run(self, workload: Workload, guide: Guide) -> OracleTrace:
        if workload.requests[0].sampling:
            return self._place_draws(workload, guide)
        case, measures = self.spec.case, self.spec.variant is None
        coarse = measures and self._precision != FULL_PRECISION and not self._widened
        if self._precision == FULL_PRECISION:
            self._widen()
        passes = Passes(self.model, self.device, workload, guide, probing(guide, case.top_k))
        reruns, altered = [], {}
        count = DECLARED_RERUNS if self.spec.precision else RERUNS
        for seed in range(count if coarse else 0):
            with rounded_to(self.model, self.spec.precision, seed), nudged(self.model, seed):
                reruns.append(passes.run(f"nudged run {seed + 1} of {count}, "))
        self._widen()
        truth = passes.run("", PRECISIONS[self._precision].near_tie if measures else None)
        half = self._precision if self.spec.precision in DTYPES else case.dtype
        for name in MAKERS if coarse else ():
            with with_error(self.model, name, getattr(torch, half)) as applies:
                if applies:
                    altered[name] = passes.run(f"the effect of the {name}, ")
        return OracleTrace(**vars(truth), reruns=tuple(reruns), altered=altered)

    def _place_draws(self, workload: Workload, guide: Guide) -> OracleTrace:
        """float32 is exact enough for this. Where rounding is coarse, a run with it shows its noise."""
        rounded = None
        if self._precision != FULL_PRECISION:
            if self._widened:  # by a run that could not follow the routes
                self.model, self._widened = self.load()[0], False
            with nudged(self.model, 0):
                passes = Passes(self.model, self.device, workload, guide, probing(guide, Case.top_k))
                rounded = passes.run("measuring rounding, ")
            self._widen()
        placing = Placing(workload, guide, rounded, self._draft_s_run(workload, guide))
        trace = Passes(self.model, self.device, workload, guide, placing).run("")
        if guide.routes is None and choosers(self.model):
            self._allow_for_routing(workload, guide, placing.draws)
        return OracleTrace(**vars(trace), draws=placing.draws)

    def _allow_for_routing(self, workload: Workload, guide: Guide, draws: Draws) -> None:
        """A token past the cut may be inside it where a near tie between experts went the other way."""
        beyond = np.split(draws["beyond"], guide.offsets[1:-1])
        if not (numbers := [number for number, own in enumerate(beyond) if own.any()]):
            return
        workload, guide = workload.only(set(numbers)), guide.only(numbers)
        passes = Passes(self.model, self.device, workload, guide, probing(guide, Case.top_k))
        trace = passes.run("near ties between experts, ", PRECISIONS[self._precision].near_tie)
        for at, (number, request) in enumerate(zip(numbers, workload.requests, strict=True)):
            if request.sampling and trace.jump is not None:
                allowed = JUMP_ALLOWANCE * trace.jump[trace.span(at)] / request.sampling.cut.temperature
                beyond[number] -= np.minimum(allowed, beyond[number])

    def _draft_s_run(self, workload: Workload, guide: Guide) -> Trace | None:
        case = self.spec.case
        for name in filter(None, (part.draft_model for mode in case.modes for part in mode.parts)):
            draft = load_model(name, FULL_PRECISION, self.device, case.trust_remote_code)[0]
            if max(each.positions for each in workload.requests) <= context_of(draft):
                plain = replace(guide, routes=None)
                return Passes(draft, self.device, workload, plain, probing(guide, _DRAFT_TOKENS)).run(
                    "the draft, "
                )
        return None

    def _widen(self) -> None:
        if not self._widened:
            widen(self.model, self._dtype, self.device)
        self._widened = True


def _joined(first: OracleTrace, later: OracleTrace) -> OracleTrace:
    reruns = tuple(ours.then(theirs) for ours, theirs in zip(first.reruns, later.reruns, strict=False))
    altered = {
        name: each.then(later.altered[name]) for name, each in first.altered.items() if name in later.altered
    }
    return replace(first.then(later), reruns=reruns, altered=altered)


class Placing:
    def __init__(self, workload: Workload, guide: Guide, rounded: Trace | None, draft: Trace | None) -> None:
        """`rounded` is a run of the same steps in the candidate's precision, if that is coarse."""
        self._draft, self._sampler = draft, Sampler(seed=0)
        self._tokens, self._rounded = guide.tokens, rounded
        self._steps = [
            (r, guide.offsets[at]) for at, r in enumerate(workload.requests) for _ in range(guide.length(at))
        ]
        self._settings = [request.sampling and request.sampling.cut for request, _ in self._steps]
        self._medians: list[float] = []
        self.draws = np.zeros(len(guide.tokens), DRAW)

    def __call__(self, logits: Tensor, rows: list[int]) -> list[Step]:
        values: Values = in_float64(logits).clone()
        own = np.array(rows)
        noise, settings = self._noise(values, rows), [self._settings[row] for row in rows]
        if values.is_cpu and values.shape[1] < _SMALL_VOCABULARY:
            values = values.numpy()
        draft, best = self._drafted(rows, logits.shape[1]), values.argmax(1)
        for at, row in enumerate(rows):
            request, first = self._steps[row]
            if (sampling := request.sampling) and sampling.steers:
                generated = self._tokens[first:row].tolist()
                values[at] = like(sampling.steered(on_host(values[at]), request.prompt, generated), values)
                noise[at] *= max(sampling.repetition_penalty, 1 / sampling.repetition_penalty)
        for sampling in filter(None, set(settings)):
            alike = [at for at, each in enumerate(settings) if each == sampling]
            self.draws[own[alike]] = place_draws(
                values[alike],
                self._tokens[own[alike]],
                sampling,
                noise[alike],
                draft=None if draft is None else like(draft[alike], values),
            )
        self.draws["steered"][own] = on_host(values.argmax(1) != best)
        return [bare_step(int(token), Path()) for token in self._tokens[rows]]

    def _drafted(self, rows: list[int], vocabulary: int) -> Floats | None:
        if self._draft is None or self._draft.top_ids[rows].max() >= vocabulary:
            return None
        logits = np.full((len(rows), vocabulary), -np.inf, np.float32)
        np.put_along_axis(logits, self._draft.top_ids[rows], self._draft.top_logprobs[rows], 1)
        settings = list(filter(None, (self._settings[row] for row in rows)))
        return self._sampler.probabilities(torch.from_numpy(logits), settings).double().numpy()

    def _noise(self, logits: Tensor, rows: list[int]) -> Floats:
        """How rounding moves each step's best tokens against each other; never less than is usual."""
        if self._rounded is None:
            return np.full(len(rows), LEAST_DRAW_NOISE)
        with np.errstate(invalid="ignore"):
            errors = self._rounded.top_logprobs[rows] - on_host(
                logits.gather(1, like(self._rounded.top_ids[rows], logits).long())
            )
        each = np.ma.masked_invalid(errors).std(axis=1).filled(0)
        self._medians.append(float(np.median(each)))
        return np.asarray(np.maximum(each, max(float(np.mean(self._medians)), LEAST_DRAW_NOISE)))
