import json
import shlex
from pathlib import Path

import pytest

from adopted_project import case, command, configure, patch
from graphparity import LLMTestCase, UsageError, check
from graphparity.checks.api import make_case
from graphparity.flow.baseline import aimed_at
from graphparity.mode import Traits
from graphparity.runner import Facts
from graphparity.store.results import read_result

MODEL = "chat_models:model"


def says(role, content):
    return {"role": role, "content": content}


HELLO = [says("user", "hello")]


def ids(prompts, model=MODEL):
    built = make_case(model, "graph", prompts=prompts)
    workload, _ = aimed_at(built, Traits())(Facts(100_000, 2048), lambda texts: [])
    return [list(request.prompt) for request in workload.requests]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return command(capsys)


def test_a_chat_gets_the_template_the_generation_prompt_and_one_first_token():
    from chat_models import WORDS

    prompts = [
        [says("System", "be brief"), *HELLO],
        [8, 9],
        {"messages": HELLO, "tools": [{"name": "f"}]},
        {"messages": [*HELLO, says("assistant", "there")], "continue_final_message": True},
    ]
    assert [" ".join(WORDS[token] for token in prompt) for prompt in ids(prompts)] == [
        "<s> system be brief user hello assistant",
        "hello there",
        "<s> tools user hello assistant",
        "<s> user hello assistant there",
    ]


@pytest.mark.parametrize(
    ("model", "chat", "said"),
    [
        ("tiny:llama", HELLO, "prompt 2 is a chat, but tiny:llama has no chat template"),
        (MODEL, [*HELLO, says("system", "be")], "refuses prompt 2 .*system comes first"),
        (MODEL, [*HELLO, says("human", "hello")], "leaves out message 2 of prompt 2"),
        (MODEL, [says("user", "hello " * 3000)], "prompt 2 has 3003 tokens, too long"),
        (MODEL, HELLO[0], "prompt 2: this is one message"),
    ],
)
def test_a_chat_that_cannot_be_run_whole_is_refused(model, chat, said):
    with pytest.raises(UsageError, match=said):
        ids([[1], chat], model)


def test_a_chat_survives_the_result_and_the_rerun_command(run):
    failed = check(LLMTestCase(MODEL, [HELLO, "hello"]), patch("skewed"), steps=2, atol=0.001).checks[0]
    assert [request.prompt for request in failed.workload.requests] == [(0, 3, 8, 4), (0, 8)]
    assert run(*shlex.split(failed.rerun)[1:], "--json", "result.json").code == 1
    again = read_result("result.json").checks[0]
    assert (again.case, again.workload) == (failed.case, failed.workload)


@pytest.mark.slow
def test_a_mismatch_on_a_file_of_chats_is_explained(run):
    Path("chats.jsonl").write_text(json.dumps({"messages": HELLO}))
    words = ["--mode", patch("skewed"), "--prompts", "chats.jsonl", "--steps", 1, "--json", "result.json"]
    assert run("check", MODEL, *words).code == 1
    ran = run("explain", "result.json")
    assert (ran.code, "lm_head" in ran.out) == (0, True), ran


def test_a_chat_in_the_config_has_a_golden_file_that_its_words_make_stale(run):
    table = case(model=MODEL, prompts=None, atol=0.001) + 'prompts = [[{ role = "user", content = "%s" }]]'
    configure(table % "hello")
    assert (run("golden", "update").code, run("golden", "check").code) == (0, 0)
    configure(table % "there")
    assert "STALE" in run("golden", "check").out


@pytest.mark.parity(models=[MODEL], modes=[patch("harmless")], prompts=[HELLO], steps=2, atol=0.001)
def test_the_pytest_marker_takes_chats(parity):
    assert parity.check().checks[0].workload.requests[0].prompt == (0, 3, 8, 4)


@pytest.mark.slow
def test_a_pretrained_models_own_template_is_used():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = AutoTokenizer.from_pretrained(name).decode(ids([HELLO], name)[0])
    assert text.startswith("<|im_start|>system\n")
    assert text.endswith("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n")
