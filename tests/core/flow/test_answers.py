import json
from pathlib import Path

import pytest

from adopted_project import GOLDEN, case, command, configure
from graphparity import LLMTestCase, check
from graphparity.store import envelope

MODEL, MODE = "tied_model:model", 'patch("user_code:nothing", waive_evidence=True)'


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answered(*answers, prompts=None, mode=MODE, **options):
    prompts = prompts or ["<>"] * len(answers)
    return check(LLMTestCase(MODEL, prompts, answers), mode, steps=4, **options).checks[0]


def places(found):
    return [(finding.kind, finding.request, finding.step) for finding in found.findings]


def test_an_answer_may_be_left_at_ties_which_are_counted():
    found = answered("ax", "b", "beg")
    assert (found.verdict, found.tally.ties, found.tally.prefill_ties) == ("pass", 3, 2)


def test_a_wrong_token_is_found_before_and_after_a_tie():
    found = answered("c", "ax", "bf", "beh")
    assert places(found) == [("golden-answer", 0, 0), ("golden-answer", 2, 1), ("golden-answer", 3, 2)]
    assert found.findings[2].place == "request 3, token 2"
    assert '"h" would fit the answer, and was 1 behind' in found.findings[2].message


@pytest.mark.parametrize("tokenizer", ["bytes-by-id", "bytes-replaced"])
def test_a_tie_may_be_with_a_longer_token_or_within_a_character(tokenizer):
    Path(tokenizer).touch()
    assert answered("tog", "é", prompts=["<=", "<?"]).ok


@pytest.mark.parametrize("options", [{"strict_prefill": True}, {"atol": 0.01}])
def test_a_strict_prefill_and_a_fixed_tolerance_allow_only_a_decode_tie(options):
    Path("another-cpu").touch()
    found = answered("a", "bd", **options)
    assert (places(found), found.tally.ties) == ([("golden-answer", 0, 0)], 1)


def test_an_engine_is_followed_past_a_tie_too():
    found = answered("beg", "bf", mode="eager", reference="generate")
    assert places(found) == [("golden-answer", 1, 1)]


def test_an_answer_that_cannot_be_followed_past_a_tie_is_unverified():
    Path("long-prompts-crash").touch()
    Path("another-cpu").touch()
    found = answered("bd!", atol=0.01)
    assert found.verdict == "unverified" and "past a tie" in found.reasons[-1]


def test_a_golden_file_keeps_its_answers_on_another_cpu_unless_a_release_wrote_it(capsys):
    graphparity = command(capsys)
    configure(case(model=MODEL, modes=[MODE], prompts=["<>", "<>"], golden_answers=["ax", "beg"], steps=12))
    assert graphparity("golden", "update").code == 0
    Path("another-cpu").touch()
    assert (ran := graphparity("golden", "check")).code == 0, ran.out
    released = json.loads(GOLDEN.read_text())
    del released["rule"]
    GOLDEN.write_text(json.dumps(released | {envelope.CHECKSUM: envelope.checksum_of(released)}))
    assert graphparity("golden", "check").code == 1
