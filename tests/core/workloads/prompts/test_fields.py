"""`--prompt-field`: data sets as they are published."""

import argparse
import csv
import io
import json
import shlex

import pytest

from graphparity import UsageError
from graphparity.base.prompt import Chat
from graphparity.base.workload import Workload
from graphparity.checks.api import make_case
from graphparity.cli.flags import add_case_flags, case_from
from graphparity.config.project import read_project
from graphparity.explain.explanation import reproduction_source
from graphparity.golden.model import inputs_of
from graphparity.results.check import Check, Verdict
from graphparity.results.rerun import rerun_command
from graphparity.workloads.prompts.file import read_prompts

GSM8K = [
    {"question": 'Al has 2, Bo "3". Sum?', "answer": "2+3\n#### 5"},
    {"question": "Why?", "answer": "So"},
]
ALPACA = [
    {"instruction": "Translate.", "input": "Hello", "output": "Hallo", "text": "all of it"},
    {"instruction": "Count.", "input": "", "output": "1", "text": "all of it"},
]
TURNS = [("system", "Be brief"), ("human", "Hi"), ("gpt", "Yes?"), ("human", "Why"), ("gpt", "So")]
SHAREGPT = [{"id": "a", "conversations": [{"from": who, "value": said} for who, said in TURNS]}]


def chat(*turns, **variables):
    return Chat(tuple({"role": role, "content": content} for role, content in turns), variables)


def written(rows, suffix):
    if suffix == ".json":
        return json.dumps(rows, indent=2)
    if suffix in (".jsonl", ""):
        return "\n".join(map(json.dumps, rows))
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter="\t" if suffix == ".tsv" else ",")
    writer.writeheader()
    cell = repr if suffix == ".tsv" else json.dumps  # pandas writes the first
    writer.writerows({k: v if isinstance(v, str) else cell(v) for k, v in row.items()} for row in rows)
    return text.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(rows, suffix=".jsonl"):
        (path := tmp_path / f"set{suffix}").write_text(written(rows, suffix))
        return path

    return save


@pytest.mark.parametrize("suffix", [".json", ".jsonl", "", ".csv", ".tsv"])
@pytest.mark.parametrize(
    ("rows", "field", "prompts"),
    [
        (GSM8K, "Question", ('Al has 2, Bo "3". Sum?', "Why?")),
        (ALPACA, "instruction, input", ("Translate.\n\nHello", "Count.")),
        (
            SHAREGPT,
            "conversations",
            (chat(("system", "Be brief"), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why")),),
        ),
        (SHAREGPT, "conversations.1.value", ("Hi",)),
        (
            [{"system": "Be brief", "tools": "[1]", "talk": [{"from": "Human", "value": "Hi"}]}],
            "talk",
            (chat(("system", "Be brief"), ("user", "Hi"), tools=[1]),),
        ),
        (
            [{"talk": [{"role": "assistant", "content": "So"}], "continue_final_message": True}],
            "talk",
            (chat(("assistant", "So"), continue_final_message=True),),
        ),
        ([{"id": 1, "row": {"ask": "a", "text": "b"}}], "row.ask", ("a",)),
        ([{"row.ask": "a"}], "row.ask", ("a",)),
        ([{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}], "input_ids", ((5, 6),)),
        ([{"x": {"ids": [0, 5], "attention_mask": [0, 1]}}], "x.ids", ((5,),)),
    ],
)
def test_a_named_field_gives_the_same_prompts_in_every_format(saved, rows, field, prompts, suffix):
    assert read_prompts(saved(rows, suffix), field) == prompts


def test_a_row_may_lack_a_part(saved):
    rows = [{"a": "1"}, {"a": "2", "b": None}, {"a": " ", "b": "3"}]
    assert read_prompts(saved(rows), "a,b") == ("1", "2", "3")


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".tsv"])
@pytest.mark.parametrize("field", [None, "questoin", "question,hint", "question.text"])
def test_a_refusal_lists_the_fields_and_names_the_flag(saved, field, suffix):
    with pytest.raises(UsageError, match=r"it has 'question', 'answer'.* --prompt-field"):
        read_prompts(saved(GSM8K, suffix), field)


@pytest.mark.parametrize(
    ("rows", "field", "said"),
    [
        ([{"a": "x"}, {"b": "y"}], "a", "line 2: there is no field 'a'; it has 'b'"),
        ([{"a": "", "b": None}], "a,b", "the prompt is empty"),
        ([{"a": "x", "b": [1]}], "a,b", "only texts can be joined"),
        ([{"a": "x", "A": "y"}], "a", "two fields are named 'a'"),
        ([{"a": 7}], "a", "'a' holds 7"),
        ([{"turns": ["x", "y"]}], "turns", r"turns\.0 is the first"),
        ([{"a": [{"from": "gpt", "value": "So"}]}], "a", "only answers"),
        ([{"a": "[{'from': 'human', 'value': 'Hi'"}], "a", "no whole JSON list"),
        (["plain"], "a", "has no fields, so remove --prompt-field"),
        (GSM8K, "question,", "names with commas between"),
        (GSM8K, ["question"], "names with commas between"),
    ],
)
def test_a_field_that_gives_no_prompt_is_refused(saved, rows, field, said):
    with pytest.raises(UsageError, match=said):
        read_prompts(saved(rows), field)


@pytest.mark.parametrize("prompts", [None, ["a"]])
def test_the_field_needs_a_file(prompts):
    with pytest.raises(UsageError, match="--prompt-field names a field of a prompt file"):
        make_case("any", "graph", prompts=prompts, prompt_field="question")


def test_the_rerun_command_reads_the_same_prompts(saved):
    case = make_case("any", "graph", prompts=saved(ALPACA), prompt_field="instruction,input")
    add_case_flags(parser := argparse.ArgumentParser())
    assert case_from(parser.parse_args(shlex.split(rerun_command(case))[2:])) == case


def test_the_field_reaches_no_golden_file_and_no_reproduction(saved):
    case = make_case("any", "graph", prompt_file=saved(GSM8K), prompt_field="question")
    assert inputs_of(case) == inputs_of(make_case("any", "graph", prompts=[row["question"] for row in GSM8K]))
    check = Check("any", "graph", "float32", Verdict.MISMATCH)
    assert "prompt_f" not in reproduction_source(case, Workload(()), check, [])


def test_a_configs_field_goes_with_its_file(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(GSM8K)
    owns = ["", 'prompt_field = "answer"', 'prompts = ["x", "y"]']
    cases = "".join(f'[[case]]\nname = "c{n}"\n{own}\n' for n, own in enumerate(owns))
    config, defaults = tmp_path / "graphparity.toml", '[defaults]\nmodel = "any"\nprompt_field = "question"\n'
    config.write_text(f'{defaults}prompt_file = "set.jsonl"\n{cases}')
    assert [entry.case.prompts[1] for entry in read_project().entries] == ["Why?", "So", "y"]
    config.write_text(defaults + cases)
    with pytest.raises(UsageError, match="line 3: --prompt-field names a field of a prompt file"):
        read_project()


def test_ids_with_a_prefix_take_the_mask_with_that_prefix(tmp_path):
    row = {"prompt_input_ids": [0, 5, 6], "prompt_attention_mask": [0, 1, 1], "attention_mask": [1] * 9}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert read_prompts(tmp_path / "rows.jsonl", "prompt_input_ids") == ((5, 6),)
