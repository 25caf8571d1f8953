from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphparity.base.workload import Batch, Request, Workload
from graphparity.judges.comparison import compare
from graphparity.stats.noise import Fixed, Measured, measure_noise
from graphparity.trace import Step, Trace

VOCABULARY, TOP_K, NOISE = 40, 5, 1e-6


def agrees(comparison):
    return not comparison.findings and not comparison.doubts


class Scene:
    """True logits, a reference that is a little off them, and the tolerances that follow."""

    def __init__(self, seed=0, lengths=(4, 4), edit=None, dtype="float32", noise=NOISE):
        random = np.random.default_rng(seed)
        self.lengths = lengths
        self.workload = Workload((Batch(tuple(Request((1,), steps) for steps in lengths)),))
        self.truth = random.normal(0, 2, (sum(lengths), VOCABULARY))
        if edit:
            edit(self.truth)
        self.logits = self.truth + random.normal(0, noise, self.truth.shape)
        self.probes = np.argsort(-self.logits)[:, :TOP_K]
        self.reference, oracle = self.trace(self.logits), self.trace(self.truth)
        self.measured = Measured(
            oracle, measure_noise(oracle, [self.reference], self.probes, dtype, "a test")
        )

    def trace(self, logits, lengths=None, forced=True):
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        tops = np.argsort(-logprobs)[:, :TOP_K]
        steps = [
            Step(top[0], row[top[0]], top, row[top], row[probes], row.mean(), 0, np.abs(raw).max())
            for raw, row, top, probes in zip(logits, logprobs, tops, self.probes, strict=True)
        ]
        starts = np.cumsum([0, *self.lengths])
        requests = [
            steps[start : start + n] for start, n in zip(starts, lengths or self.lengths, strict=False)
        ]
        return Trace.of(requests, forced=forced)

    def moved(self, row, token, amount, **options):
        logits = self.logits.copy()
        logits[row, token] += amount
        return self.trace(logits, **options)

    def compare(self, candidate, tolerance=None):
        return compare(self.workload, self.reference, candidate, tolerance or self.measured)

    def place(self, row):
        request = int(np.searchsorted(np.cumsum(self.lengths), row, side="right"))
        return request, row - sum(self.lengths[:request])


scenes = st.builds(Scene, st.integers(0, 2**32), st.lists(st.integers(1, 6), min_size=1, max_size=4))
tolerances = st.sampled_from([None, Fixed()])


def found(comparison):
    return {(f.request, f.step) for f in comparison.findings}


def kinds(comparison):
    return [finding.kind for finding in comparison.findings]


@given(scenes, tolerances)
def test_a_trace_agrees_with_itself(scene, tolerance):
    assert agrees(scene.compare(scene.reference, tolerance))


@given(scenes, st.data(), st.floats(2, 1e4), st.sampled_from([-1, 1]))
def test_any_one_probe_moved_past_the_limit_is_found_at_its_step(scene, data, multiple, sign):
    row, rank = data.draw(st.integers(0, len(scene.logits) - 1)), data.draw(st.integers(0, TOP_K - 1))
    probes = scene.reference.probe_logprobs.copy()
    probes[row, rank] += sign * multiple / 1.99 * scene.compare(scene.reference).tally.sensitivity
    assert found(scene.compare(replace(scene.reference, probe_logprobs=probes))) == {scene.place(row)}


@given(scenes, st.data(), st.floats(0.5, 0.99) | st.floats(1.01, 50))
def test_the_fixed_rule_allows_atol_at_prefill_and_twice_that_in_decode(scene, data, multiple):
    row = data.draw(st.integers(0, len(scene.logits) - 1))
    values, tops = scene.reference.token_logprobs.copy(), scene.reference.top_logprobs.copy()
    error = multiple * (0.1378 if scene.place(row)[1] else 0.0689)
    values[row] -= error
    tops[row] -= error
    comparison = scene.compare(replace(scene.reference, token_logprobs=values, top_logprobs=tops), Fixed())
    assert found(comparison) == ({scene.place(row)} if multiple > 1 else set())


@given(scenes, tolerances, st.data())
def test_a_missing_or_short_trace_never_passes(scene, tolerance, data):
    lengths = list(scene.lengths)
    lengths[data.draw(st.integers(0, len(lengths) - 1))] -= 1
    for forced in (True, False):
        assert not agrees(scene.compare(scene.trace(scene.logits, lengths, forced), tolerance))
        fewer = scene.trace(scene.logits, scene.lengths[:-1] or [0], forced)
        assert not agrees(scene.compare(fewer, tolerance))
    assert not agrees(scene.compare(Trace.of([]), tolerance))


@given(scenes, tolerances, st.data(), st.sampled_from([np.nan, np.inf]))
def test_a_nan_never_passes_even_on_both_sides(scene, tolerance, data, value):
    name = data.draw(st.sampled_from(["token_logprobs", "top_logprobs", "probe_logprobs", "vocab_mean"]))
    column = getattr(scene.reference, name).copy()
    column.flat[data.draw(st.integers(0, column.size - 1))] = value
    broken = replace(scene.reference, **{name: column})
    assert scene.compare(broken, tolerance).findings
    assert not agrees(compare(scene.workload, broken, broken, tolerance or scene.measured))


def tie_at(row):
    def edit(logits):
        logits[row, :2] = 9.0

    return edit


def flipped(scene, row, **options):
    winner, runner_up = scene.probes[row, :2]
    return scene.moved(
        row, runner_up, scene.logits[row, winner] - scene.logits[row, runner_up] + 1e-7, **options
    )


def test_a_measured_tie_is_the_one_exception_to_the_exact_prefill_token():
    scene = Scene(edit=tie_at(0))
    candidate = flipped(scene, 0)
    comparison = scene.compare(candidate)
    assert (agrees(comparison), comparison.tally.prefill_ties) == (True, 1)
    assert kinds(scene.compare(candidate, replace(scene.measured, strict_prefill=True))) == ["prefill-token"]
    assert kinds(scene.compare(candidate, Fixed())) == ["prefill-token"]


def test_a_flip_that_is_no_tie_is_found():
    scene = Scene()
    assert kinds(scene.compare(flipped(scene, 0)))[0] == "prefill-token"


def test_a_token_from_outside_the_top_k_is_found_by_its_bound():
    scene = Scene(edit=lambda logits: logits[1].put([0, 1], [5.5, -9]))
    (finding,) = scene.compare(scene.moved(1, 1, 16), Fixed(decode_atol=1.8)).findings
    assert (finding.step, "outside its top K" in finding.message) == (1, True)


def test_a_fault_below_the_top_k_is_found_by_the_vocabulary_mean():
    scene = Scene(edit=lambda logits: logits[2].put(0, -30))
    assert kinds(scene.compare(scene.moved(2, 0, -6)))[0] == "vocabulary"


def test_a_small_error_in_every_step_is_found_by_its_rms():
    scene = Scene(lengths=[50] * 8, dtype="float16", noise=0.01)
    candidate = scene.trace(scene.truth + 2.5 * (scene.logits - scene.truth))
    assert set(kinds(scene.compare(candidate))) == {"drift"}


def test_a_drift_that_no_single_step_shows_marks_its_worst_step():
    scene = Scene(lengths=[50] * 8, dtype="float16", noise=0.01)
    found = scene.compare(scene.trace(scene.truth + 2.5 * (scene.logits - scene.truth)))
    first = found.findings[0]
    assert (found.tally.differing, found.ratios[50 * first.request + first.step]) == (
        0,
        first.error / first.limit,
    )


def test_a_free_run_is_compared_up_to_its_first_divergence_and_never_past_it():
    scene = Scene(edit=tie_at(2))
    candidate = flipped(scene, 2, forced=False)
    candidate.probe_logprobs[3] -= 5
    comparison = scene.compare(candidate)
    assert (agrees(comparison), comparison.tally.steps) == (True, 7)


def test_a_free_run_that_compares_under_half_of_its_decode_steps_does_not_pass():
    scene = Scene(lengths=[8], edit=tie_at(1))
    comparison = scene.compare(flipped(scene, 1, forced=False))
    assert not comparison.findings
    assert "only 1 of 7 decode steps" in comparison.doubts[0].text


@pytest.mark.parametrize(("dtype", "noise"), [("float32", 0.01), ("bfloat16", 3.0)])
def test_noise_that_the_dtype_cannot_explain_widens_no_limit(dtype, noise):
    scene = Scene(dtype=dtype, noise=noise)
    assert "the reference itself looks wrong" in scene.compare(scene.reference).doubts[0].text


def _top_one(tokens, logprob):
    return Trace.of([[Step(token, logprob, [token], [logprob]) for token in tokens]], forced=True)


@pytest.mark.parametrize(("logprob", "mismatch"), [(-0.02, True), (-1.5, False)])
def test_a_flip_outside_the_top_k_never_passes(logprob, mismatch):
    """A sure side leaves the other's token too little probability. An unsure one leaves its size unknown."""
    workload = Workload((Batch((Request((1,), 3),)),))
    comparison = compare(workload, _top_one([1, 2, 3], logprob), _top_one([1, 9, 9], logprob), Fixed())
    assert found(comparison) == ({(0, 1), (0, 2)} if mismatch else set())
    assert mismatch or "larger --top-k" in comparison.doubts[0].text


def test_a_tie_at_a_prompt_position_is_no_prefill_flip():
    requests = (Request((1,), 1),)
    reference, candidate = (Trace.of([[Step(t, -0.7, [t, 3 - t], [-0.7, -0.7])]]) for t in (1, 2))
    assert agrees(compare(Workload((Batch(requests, scored=True),)), reference, candidate, Fixed()))
    assert kinds(compare(Workload((Batch(requests),)), reference, candidate, Fixed())) == ["prefill-token"]
