"""The content of a model's golden file, and its conversion from and to a baseline."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphparity.base import __version__, registry
from graphparity.base.case import Case
from graphparity.base.check import Noise
from graphparity.base.routes import StoredRoutes
from graphparity.base.rule_number import FIRST_RULE, RULE
from graphparity.base.runner import Facts
from graphparity.base.schema import to_data
from graphparity.base.trace import Features, Floats, Step, Trace
from graphparity.base.workload import Workload
from graphparity.flow.baseline import StoredBaseline
from graphparity.flow.side import Side
from graphparity.rule.noise import probe_values
from graphparity.rule.stored import read_measured, read_step, store_routes, store_step
from graphparity.rule.tolerance import Measured, Tolerance, fixed_tolerance
from graphparity.workers.worker import Progress, worker_for

# Last-bit differences move the norm by far less than this; another seed moves it by far more.
_SAME_NORM = 1e-6
# What decides the stored numbers. The modes, the device and the environment are what is being tested.
_INPUTS = (
    *("model", "reference", "dtype", "quantization", "prompts", "golden_answers"),
    *("steps", "batch_size", "effort", "seed", "top_k"),
)
# Rounding here stays under a quarter of the smallest measured limit, which is 2 ** -22.
_DECIMALS = 7
_FINEST_ROUNDED_ATOL = 1e-5


@dataclass(frozen=True)
class Weights:
    digest: str
    # For weights that code draws at random: torch's draws differ in their last bits between CPUs.
    norm: float | None = None
    drawn_on: str | None = None

    def same_as(self, other: "Weights") -> bool:
        if self.drawn_on == other.drawn_on or self.norm is None or other.norm is None:
            return self.digest == other.digest
        return math.isclose(self.norm, other.norm, rel_tol=_SAME_NORM)


_digest_weights: Callable[[Case], Weights | None] = registry.WEIGHTS_DIGEST


def weigh(case: Case, progress: Progress) -> Weights | None:
    """The weights' digest, or None if they are not on this machine. Call it once the reference has run."""
    with worker_for(case, "the weights' digest", progress) as worker:
        return worker.call(_digest_weights, case)


@dataclass(frozen=True)
class StoredStep:
    request: int
    token: int  # the reference chose it, and every replay is fed it
    logprob: float  # the reference's, for that token
    probes: tuple[int, ...]  # the reference's top K
    values: tuple[float, ...]  # the oracle's log-probabilities for them; with no oracle, the reference's
    text: str | None = None
    vocab_mean: float | None = None
    vocab_nonfinite: int | None = None
    logit_scale: float | None = None
    jump: float = 0.0
    noise: float | None = None
    effects: str | None = None


@dataclass(frozen=True)
class StoredReference:
    """The reference's stored facts, by which coverage and an engine's evidence are judged."""

    engine: str
    vocabulary: int
    context: int
    windows: tuple[int, ...] = ()
    spelling: tuple[int, ...] = ()
    features: Features = field(default_factory=dict)


@dataclass(frozen=True)
class Golden:
    name: str
    case: dict[str, Any]
    reference: StoredReference
    workload: Workload
    steps: tuple[StoredStep, ...]
    noise: Noise | None = None  # none under a fixed tolerance
    weights: Weights | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    rule: int = FIRST_RULE
    routes: StoredRoutes | None = None
    sealed: bool = True  # a checksum covered its limits; found on reading, and not stored


def inputs_of(case: Case) -> dict[str, Any]:
    kind = "exact" if case.exact else "fixed" if fixed_tolerance(case) else "measured"
    inputs = {name: to_data(getattr(case, name)) for name in _INPUTS}
    return inputs | {"update_weights": case.update_weights or None, "tolerance": kind}


def golden_of(name: str, case: Case, side: Side, tolerance: Tolerance, weights: Weights | None) -> Golden:
    reference, facts = side.trace, side.facts
    anchor = tolerance.anchor if isinstance(tolerance, Measured) else reference
    exact = not isinstance(tolerance, Measured) and (
        min(tolerance.atol, tolerance.decode_atol) < _FINEST_ROUNDED_ATOL
    )

    def kept(column: Floats | None, row: int) -> Any:
        return None if column is None else (column[row] if exact else column[row].round(_DECIMALS)).tolist()

    values, _ = probe_values(anchor, np.arange(len(reference.tokens)), reference.top_ids)
    requests = np.repeat(np.arange(reference.request_count), np.diff(reference.offsets)).tolist()
    steps = tuple(
        StoredStep(
            request=requests[row],
            token=token,
            logprob=kept(reference.token_logprobs, row),
            probes=tuple(reference.top_ids[row].tolist()),
            values=tuple(kept(values, row)),
            text=reference.texts.get(token),
            vocab_mean=kept(anchor.vocab_mean, row),
            vocab_nonfinite=None
            if reference.vocab_nonfinite is None
            else int(reference.vocab_nonfinite[row]),
            logit_scale=kept(anchor.logit_scale, row),
            jump=kept(anchor.jump, row) or 0.0,
            noise=noise,
            effects=effects,
        )
        for row, token in enumerate(reference.tokens.tolist())
        for noise, effects in [store_step(anchor, row)]
    )
    return Golden(
        name,
        inputs_of(case),
        StoredReference(
            facts.engine, facts.vocabulary, facts.context, facts.windows, facts.spelling, reference.features
        ),
        side.workload,
        steps,
        tolerance.noise if isinstance(tolerance, Measured) else None,
        weights,
        {"graphparity": __version__, **facts.provenance},
        RULE,
        store_routes(tolerance, reference) if isinstance(tolerance, Measured) else None,
    )


def by_request(golden: Golden) -> list[list[StoredStep]]:
    requests: list[list[StoredStep]] = [[] for _ in golden.workload.requests]
    for step in golden.steps:
        requests[step.request].append(step)
    return requests


def numbers_of(golden: Golden) -> tuple[Trace, Measured | None]:
    """The file's steps as a trace, and the tolerance around them. Raises UsageError if they do not unpack."""
    anchor = Trace.of(
        [[_as_step(step, golden.noise) for step in steps] for steps in by_request(golden)],
        texts={step.token: step.text for step in golden.steps if step.text is not None},
    )
    if golden.noise is None:
        return anchor, None
    return anchor, read_measured(anchor, golden.noise, golden.routes, golden.workload)


def as_baseline(golden: Golden, case: Case) -> StoredBaseline:
    """A baseline with the golden file's numbers as the reference, and its noise as the tolerance."""
    anchor, measured = numbers_of(golden)
    stored = golden.reference
    facts = Facts(
        stored.vocabulary, stored.context, stored.windows, engine=stored.engine, spelling=stored.spelling
    )
    trace = replace(anchor, probe_logprobs=None, features=stored.features)
    side = Side("the golden file", facts, golden.workload, trace, rule=golden.rule)
    return StoredBaseline(side, measured, case)


def _as_step(step: StoredStep, noise: Noise | None) -> Step:
    """A stored step as a trace's. Values are capped at the chosen token's, which the oracle may outrank."""
    probes = np.array(step.probes)
    chosen = (probes == step.token) | (step.token not in step.probes)  # left out only if all K tie with it
    own, effects = read_step(step.noise, step.effects, noise, len(probes))
    return Step(
        token=step.token,
        token_logprob=step.logprob,
        top_ids=probes,
        top_logprobs=np.where(chosen, step.logprob, np.minimum(step.values, step.logprob)),
        probe_logprobs=step.values,
        vocab_mean=step.vocab_mean,
        vocab_nonfinite=step.vocab_nonfinite,
        logit_scale=step.logit_scale,
        jump=step.jump,
        noise=own,
        effects=effects,
    )
