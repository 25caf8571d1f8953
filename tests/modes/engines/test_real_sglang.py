"""The real SGLang, on a CPU. `scripts/build-engine` makes one."""

import importlib.util
import json
import shlex

import pytest

from graphparity import SHORT_PROMPTS, Verdict, check, check_invariance
from graphparity.base.serving import Event
from modes.engines.recorded_sglang import MODEL, ON_A_CPU, launch

pytestmark = [
    pytest.mark.external,
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="SGLang is not installed"),
]

LONG = [" ".join(SHORT_PROMPTS[at : at + 4]) for at in (0, 2, 4)]
WRONG_ROPE = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 90000}})


def running(flags):
    process = launch(flags)
    yield f'server("{process.url}")'
    process.stop()


@pytest.fixture(scope="module")
def plain():
    yield from running("--dtype float32 --disable-radix-cache --chunked-prefill-size -1")


@pytest.fixture(scope="module")
def by_default():
    yield from running("")


def launched(flags):
    return f"sglang(args={f'{ON_A_CPU} {flags}'!r})"


def run(mode, reference, **options):
    result = check(MODEL, mode, reference=reference, steps=8, twin=False, **options)
    print(repr(result))
    return result.checks[0]


def test_chunks_prefix_hits_and_preemption_pass_with_their_evidence(plain, monkeypatch):
    # It reserves all the room that a request without an end token needs, so only this switch preempts one.
    monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")
    process = launch("--dtype float32 --chunked-prefill-size 16")
    try:
        found = run(f'server("{process.url}", serving=True)', plain, prompts=LONG * 2, batch_size=3)
    finally:
        process.stop()
    assert found.ok
    assert "only the candidate used: prefix cache, chunked prefill by 16" in found.notes
    assert {Event.PREEMPTED_IN_DECODE, Event.LATE_ARRIVAL} <= set(found.evidence["server"]["events"])


def test_a_wrong_rope_base_is_a_mismatch(plain):
    found = run(
        launched(f"--json-model-override-args {shlex.quote(WRONG_ROPE)}"), plain, prompts=SHORT_PROMPTS
    )
    assert found.verdict is Verdict.MISMATCH


def test_one_running_server_in_its_default_dtype_is_invariant_with_no_oracle(by_default):
    result = check_invariance(MODEL, by_default, prompts=LONG, steps=8)
    print(repr(result))
    assert [(each.dtype, "oracle" in each.noise.source) for each in result.assert_ok().checks] == [
        ("bfloat16", False)
    ] * 3


def test_whole_and_chunked_prefills_agree():
    result = check_invariance(MODEL, launched(""), relations=["whole-or-chunked"], prompts=LONG, steps=4)
    print(repr(result))
    result.assert_ok()
