"""Half precision from log-probabilities alone: each step's limit, lasting errors, and the fits."""

import re
from dataclasses import replace

import numpy as np
import pytest

from checking import MEMO
from graphparity.base.words import silent
from graphparity.checks.api import make_case
from graphparity.checks.greedy import run_check
from graphparity.flow.baseline import StoredBaseline, live_baselines
from graphparity.judges.comparison import compare
from graphparity.stats.noise import step_limits
from graphparity.store.baseline import Recording, read_trace, write_trace

CASE = make_case("tiny:llama", "graph", dtype="bfloat16", effort="quick", twin=False, modules=False)
SCALE = 'inject("half-attention-scale", size=0.015)'


@pytest.fixture(scope="module")
def baseline():
    return live_baselines(CASE, CASE.modes, silent, MEMO)[0]


def checked(spec, baseline):
    return run_check(CASE, make_case(CASE.model, spec).modes[0], baseline, silent).close()


def compared(baseline, errors, **columns):
    """The reference against itself, with errors in the probes that neither side chooses."""
    reference = baseline.reference
    probes = reference.trace.top_logprobs + errors * (np.arange(CASE.top_k) >= 2)
    candidate = replace(reference.trace, **{"probe_logprobs": probes, "forced": True, **columns})
    return compare(reference.workload, reference.trace, candidate, baseline.tolerance)


def size_in(finding, what):
    return float(re.search(rf"behaves as if the {what} were ([\d.]+)% too high", finding.message)[1])


def test_a_quiet_step_does_not_pay_for_the_noisiest(baseline):
    noise = baseline.tolerance.anchor.noise
    each = step_limits(baseline.tolerance, np.arange(len(noise)))["largest"].each
    assert each[noise.argmin()] < 0.4 < 0.7 < each[noise.argmax()]
    for row, found in ((noise.argmin(), True), (noise.argmax(), False)):
        errors = np.zeros((len(noise), CASE.top_k))
        errors[row, -1] = 0.5
        assert bool(compared(baseline, errors).findings) is found


def test_a_small_error_that_lasts_for_one_request_is_found(baseline):
    trace, noise = baseline.reference.trace, baseline.tolerance.anchor.noise
    request = int(np.diff(trace.offsets).argmax())
    errors = np.zeros(trace.top_logprobs.shape)
    errors[trace.span(request)] = 4 * noise[trace.span(request), None]
    assert [(f.kind, f.request) for f in compared(baseline, errors).findings] == [("request-drift", request)]


@pytest.mark.parametrize(
    ("spec", "what", "size"),
    [(SCALE, "attention scale", 1.5), ('inject("half-rope-base", size=0.1)', "RoPE base", 10)],
)
def test_a_wrong_constant_is_diagnosed_with_its_size(baseline, spec, what, size):
    check = checked(spec, baseline)
    assert size_in(check.findings[0], what) == pytest.approx(size, rel=0.25)
    assert check.tally.smallest_fits[what] < size / 100


def test_a_fit_needs_only_the_top_tokens_that_an_engine_lists(baseline):
    anchor = baseline.tolerance.anchor
    values = baseline.reference.trace.top_logprobs + 1.5 * anchor.effects[:, 0]
    order = np.argsort(-values, kind="stable")
    ids, values = (np.take_along_axis(x, order, 1) for x in (baseline.reference.trace.top_ids, values))
    listed = {"top_ids": ids, "top_logprobs": values, "tokens": ids[:, 0], "token_logprobs": values[:, 0]}
    found = compared(baseline, 0, probe_logprobs=None, vocab_mean=None, **listed).findings
    assert size_in(found[0], "attention scale") == pytest.approx(1.5, rel=0.25)


def test_a_gross_error_gets_no_diagnosis_that_it_does_not_resemble(baseline):
    errors = np.random.default_rng(0).normal(0, 3, baseline.reference.trace.top_logprobs.shape)
    found = {finding.kind for finding in compared(baseline, errors).findings}
    assert found and "likely-error" not in found


@pytest.mark.parametrize("decimals", [None, 7], ids=["trace", "golden"])
def test_a_stored_baseline_is_as_sharp_in_at_most_twice_the_bytes(baseline, tmp_path, decimals):
    write_trace(
        path := tmp_path / "half.json", Recording.of(baseline.reference, baseline.tolerance), decimals
    )
    stored = read_trace(path)
    found = checked(SCALE, StoredBaseline(stored.side("the file"), stored.measured, CASE)).findings[0]
    assert size_in(found, "attention scale")
    text = path.read_text()
    assert len(text) < 2 * len(re.sub(r',"noise":.*"effects":"[^"]*"', "", text)) < 2 * len(text)
