import json
import shlex

import pytest

from checking import PROMPTS, patch
from graphparity.cli.main import main
from graphparity.store.results import read_result

SMALL = ["-q", "--steps", "3", "--prompt-json", json.dumps(PROMPTS)]


def test_a_pass_exits_0_and_prints_its_evidence(capsys):
    assert main(["check", "--mode", "graph", *SMALL[1:]]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("PASS  tiny:llama  graph  float32")
    assert "evidence: graph: steps 6" in printed.out


def test_a_mismatch_exits_1_and_its_json_holds_the_whole_result(tmp_path, capsys):
    path = tmp_path / "new" / "result.json"
    assert main(["check", "--mode", patch("whole_class"), "--json", str(path), *SMALL]) == 1
    data = json.loads(path.read_text())
    (check,) = data["checks"]
    assert (data["schema"], data["verdict"], check["model"]) == (1, "mismatch", "tiny:llama")
    assert {"kind", "request", "step", "message"} <= check["findings"][0].keys()
    assert str(read_result(path)) == capsys.readouterr().out.rstrip("\n")

    assert main([*shlex.split(check["rerun"])[1:], "--json", str(path)]) == 1
    assert json.loads(path.read_text())["checks"][0]["workload_digest"] == check["workload_digest"]


def test_an_unverified_check_exits_3():
    assert main(["check", "--mode", patch("nothing"), *SMALL]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tiny:lama"], "did you mean 'llama'"),
        (["./no-such-folder"], "unknown model"),
        (["no_such_module:build"], "cannot import 'no_such_module'"),
        (["--mode", "grpah"], "did you mean 'graph'"),
        (["--mode", "graph(size=[1])"], "did you mean 'sizes'"),
        (["--mode", 'compile(backend="inductr")'], "did you mean 'inductor'"),
        (["--mode", 'compile(options={"no_such": 1})'], "torch.compile refuses"),
        (["--mode", patch("absent")], "has no 'absent'"),
        (["--mode", "eager"], "its own reference"),
        (["--dtype", "float8"], "unknown dtype"),
        (["--device", "abacus"], "unknown device"),
        (["--colour"], "unrecognized arguments"),
        (["--efort", "quick"], "did you mean --effort?); see `graphparity check --help`"),
        (["--mode", "patch(my_norm:install)"], 'like \'name("pkg:fn"'),
        (["--steps", "0"], "steps must be from 1"),
        (["--atol", "nan"], "finite"),
        (["--prompts", "no-such-file.txt"], "cannot read"),
        (["--prompt-json", '["a", ""]'], "prompt 2 is empty"),
        (["--prompt-json", json.dumps(["x" * 2049])], "too long for tiny:llama's context of 2048"),
        (["--prompt-json", "[[1, 999]]"], "token id 999"),
        (["--prompt-json", "null"], "write a JSON list"),
        (["--json", "out", "--html", "./out"], "named twice"),
        (["--json", "."], "it is a folder"),
    ],
)
def test_bad_input_exits_2_with_one_clear_line(arguments, message, capsys):
    assert main(["check", "-q", "--mode", "graph", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_modes_lists_each_mode_with_an_example(capsys):
    assert main(["modes"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("eager", "graph(sizes=[1,2,4,8])", 'patch("pkg:fn")'))


def test_doctor_says_what_runs_and_why_the_rest_does_not(capsys):
    assert main(["doctor"]) == 0
    assert "yes graph on cpu" in capsys.readouterr().out
    assert main(["doctor", "--device", "cuda:99"]) == 3
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "graph on" in line)
    assert line.startswith("NO") and "no cuda:99 device" in line
