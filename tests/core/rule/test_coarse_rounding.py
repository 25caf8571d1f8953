"""Half precision from log-probabilities alone: each step's limit, lasting errors, and the fits."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from checking import MEMO
from graphparity.base.schema import to_data
from graphparity.flow.api import make_case
from graphparity.flow.baseline import StoredBaseline, live_baselines
from graphparity.flow.run import run_check
from graphparity.golden.file import read_golden, write_golden
from graphparity.golden.record import as_baseline, golden_of
from graphparity.rule.compare import compare
from graphparity.rule.noise import limits
from graphparity.traces.file import Recording, read_trace, write_trace
from graphparity.workers.worker import silent

CASE = make_case("tiny:llama", "graph", dtype="bfloat16", effort="quick", twin=False, modules=False)
SCALE = 'inject("half-attention-scale", size=0.015)'


@pytest.fixture(scope="module")
def baseline():
    return live_baselines(CASE, CASE.modes, silent, MEMO)[0]


def checked(spec, baseline):
    return run_check(CASE, make_case(CASE.model, spec).modes[0], baseline, silent)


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
    each = limits(baseline.tolerance, np.arange(len(noise)))["largest"].each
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


def test_a_golden_file_is_as_sharp_in_at_most_twice_the_bytes(baseline, tmp_path):
    golden = golden_of("half", CASE, baseline.reference, baseline.tolerance, None)
    write_golden(path := tmp_path / "half.json", golden)
    assert size_in(checked(SCALE, as_baseline(read_golden(path), CASE)).findings[0], "attention scale")
    now, before = (
        len(
            json.dumps(
                [{key: step[key] for key in step.keys() - left_out} for step in to_data(golden.steps)],
                separators=(",", ":"),
            )
        )
        for left_out in (set(), {"noise", "effects"})
    )
    assert before < now < 2 * before


def test_a_trace_file_is_as_sharp(baseline, tmp_path):
    reference = baseline.reference
    recording = Recording("transformers", reference.workload, reference.trace, measured=baseline.tolerance)
    write_trace(path := tmp_path / "half.json", recording)
    stored = StoredBaseline(reference, read_trace(path).measured, CASE)
    assert size_in(checked(SCALE, stored).findings[0], "attention scale")
