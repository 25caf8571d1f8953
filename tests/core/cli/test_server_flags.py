import shlex

import pytest

from graphparity import compare_logprobs
from graphparity.cli import checks
from graphparity.cli.main import main
from graphparity.errors import UsageError
from graphparity.results.result import Result
from graphparity_modes.compat import in_process_options


@pytest.mark.parametrize(
    ("flags", "modes"),
    [
        ("--tensor-parallel-size 2", ["tp(size=2)+compile"]),
        ("--enforce_eager --tensor_parallel-size=2", ["tp(size=2)"]),
        ("-tp 1", ["compile"]),
        ("-tp 2 --mode graph --mode eager", ["tp(size=2)+graph", "tp(size=2)"]),
        (
            "--enforce-eager --speculative_model [ngram] "
            "--num-speculative_tokens 4 --ngram_prompt-lookup-max 2",
            ["ngram(k=4, lookup=2)"],
        ),
        (
            "--enforce-eager -tp 2 --speculative-model my_org/my_draft --num-speculative-tokens 5 "
            "--speculative_draft_tensor_parallel_size 1",
            ['tp(size=2)+draft(model="my_org/my_draft", k=5, tp=1)'],
        ),
        ("""--speculative-config '{"method": "ngram"}'""", ["compile+ngram(k=5, lookup=3)"]),
    ],
)
def test_a_servers_flags_choose_the_mode(flags, modes, monkeypatch):
    cases = []
    monkeypatch.setattr(checks, "run_case", lambda case, progress, announce: cases.append(case) or Result(()))
    main(["check", *shlex.split(flags)])
    assert list(map(str, cases[0].modes)) == modes and not cases[0].reference.parts


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--enforce-eager", "no fast path was chosen"),
        ("--enforce-eager --mode compile", "turns off compile"),
        ("--enforce-eager --mode generate", "cannot reach generate"),
        ("--num-speculative-tokens 3", "need --speculative-model"),
        ("--speculative-model tiny:llama --ngram-prompt-lookup-max 3", "means nothing to draft"),
        ("--speculative-model tiny:llama --speculative-draft-tensor-parallel-size 2", "cannot use 2 ranks"),
        ("--speculative-config 5", "write a JSON object"),
        ("--speculative-config {} --speculative-model [ngram]", "keep one kind"),
        ("--tensor-parallel-size 0", "1 or more"),
        ("--tensor-parallel-size 2 --mode tp", "cannot be combined"),
    ],
)
def test_flags_that_make_no_sense_together_get_one_line(flags, words, capsys):
    assert main(["check", *shlex.split(flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("ngram", "must be a dict"),
        ({}, 'needs a draft "model"'),
        ({"method": "eagle", "model": "x"}, "only a serving engine"),
        ({"method": "ngram", "prompt_lookup": 3}, "did you mean 'prompt_lookup_m"),
        ({"method": "ngram", "num_speculative_tokens": "3"}, "num_speculative_tokens must be a whole number"),
    ],
)
def test_a_wrong_speculative_config_is_never_ignored(config, words):
    with pytest.raises(UsageError, match=words):
        in_process_options({"model": "tiny:llama", "speculative_config": config})


def test_compare_logprobs_runs_ranks_and_a_draft():
    kwargs = {
        "model": "tiny:llama",
        "enforce_eager": True,
        "tensor_parallel_size": 2,
        "speculative_config": {"model": "tiny:llama,layers=2", "num_speculative_tokens": 3},
    }
    (found,) = compare_logprobs(kwargs, [f"prompt {letter}" for letter in "abcdefgh"]).checks
    assert found.evidence["tp"]["collectives"] and found.evidence["draft"]["accepted"]


def test_record_adds_them_to_the_side_that_it_runs(tmp_path, capsys):
    words = ["record", "tiny:llama,layers=1", "-q", '--prompt-json=["a"]', "--steps=1", "--no-noise"]
    assert main([*words, "--enforce-eager", "-tp", "2", "-o", str(tmp_path / "trace")]) == 0
    assert "tp(size=2), 1 step" in capsys.readouterr().out
