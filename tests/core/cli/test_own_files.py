"""A command destroys nothing of the user's, and leaves nothing stale that could pass."""

import json
from pathlib import Path

import pytest

from adopted_project import case, command, configure, patch
from graphparity.base.files import write_text

MODEL, SHORT = "tiny:llama,layers=1", ("--prompt-json", '["The sea"]', "--steps", "3")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    return command(capsys)


@pytest.mark.parametrize(
    "words",
    [
        ("record", MODEL, "--prompts", "p.json", "-o", "p.json"),
        ("gate", "--json", "p.json"),
        ("gate", "--markdown", "graphparity.toml"),
        ("golden", "check", "--json", "golden/small.json"),
        ("check", "model", "--json", "model/config.json"),
    ],
)
def test_an_output_that_is_an_input_is_refused(run, words):
    configure(case(prompts=None, prompt_file="p.json"))
    for name in ("p.json", "golden/small.json", "model/config.json"):
        write_text(name, '["The sea"]')
    before = Path(words[-1]).read_bytes()
    ran = run(*words)
    assert (ran.code, Path(words[-1]).read_bytes()) == (2, before) and "would be overwritten" in ran.err


def test_a_rewritten_file_stays_private(tmp_path):
    (file := tmp_path / "result.json").touch(0o600)
    write_text(file, "prompts")
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_trace_that_record_failed_to_replace_is_whole_and_cannot_pass(run):
    assert run("record", MODEL, *SHORT, "-o", "eager.json").code == 0
    guided = ("record", MODEL, "--guide", "eager.json", "-o", "fast.json", "--mode")
    assert (run(*guided, patch("harmless")).code, run("compare", "eager.json", "fast.json").code) == (0, 0)
    before = json.loads(Path("fast.json").read_text())["requests"]
    assert run(*guided, 'patch("user_code:segfault")').code == 3
    ran = run("compare", "eager.json", "fast.json")
    assert ran.code == 3 and "has not finished" in ran.out
    assert json.loads(Path("fast.json").read_text())["requests"] == before


def test_a_guide_brings_the_seed_of_its_updated_weights_and_compare_names_the_missing_twin(run):
    half = (MODEL, "--dtype", "bfloat16")
    assert run("record", *half, *SHORT, "--update-weights", "--seed", "7", "-o", "a.json").code == 0
    guided = ("record", *half, "--mode", patch("harmless"), "--guide", "a.json", "-o", "b.json")
    assert "it is 7, so remove --seed" in run(*guided, "--seed", "8").err
    assert run(*guided).code == 0
    ran = run("compare", "a.json", "b.json")
    assert ran.code == 0 and "small faults in logic, which need the float32 twin" in ran.out


def test_explain_replaces_only_a_reproduction_that_no_one_has_edited(run):
    assert run("check", MODEL, "--mode", patch("skewed"), *SHORT, "--json", "r.json").code == 1
    hurried, file = ("explain", "r.json", "--budget", "0.001"), Path("test_r_reproduction.py")
    assert "less may be enough" in run(*hurried).out
    run(*hurried)
    assert list(Path().glob("test_*")) == [file]
    file.write_text(edited := file.read_text().replace("BATCHES = [", "BATCHES = [  # mine"))
    assert "test_r_reproduction_2.py" in run(*hurried).out
    assert (run(*hurried, "--reproduction", file).code, file.read_text()) == (2, edited)
