import json
import subprocess
import sys
from pathlib import Path

import pytest

from graphparity.checks.api import make_case
from graphparity.cli.main import main
from graphparity.hunt.cells import Cell, Chooser
from graphparity.mode import parse_mode

HUNT = ["hunt", "tiny:mamba,layers=1", "--mode", "generate", "-q", "--minutes", "0.001"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_real_bug_is_found_and_reported_and_a_second_hunt_goes_on_from_there(capsys):
    assert main([*HUNT, "--json", "hunt.json", "--html", "hunt.html"]) == 1
    first = json.loads(Path("hunt.json").read_text())
    (found,) = [each for each in first["findings"] if each["cause"]["trigger"] == "a second turn"]
    script = Path("hunt", found["name"], "reproduce.py")
    assert "graphparity" not in script.read_text() and found["name"] in Path("hunt.html").read_text()
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 7
    assert "transformers 5." in script.with_name("report.md").read_text()

    Path("known.txt").write_text("".join(f"{each['name'].upper()}  filed\n" for each in first["findings"]))
    capsys.readouterr()
    assert main([*HUNT[:-1], "1e-9", "--known", "known.txt", "--json", "hunt.json"]) == 0
    assert json.loads(Path("hunt.json").read_text())["cells"] == first["cells"]
    assert "FOUND" not in capsys.readouterr().out
    assert main([*HUNT, "--seed", "5"]) == 2
    assert "give another --out" in capsys.readouterr().err


def test_a_hunt_that_compared_nothing_does_not_pass(capsys):
    assert (
        main(["hunt", "tiny:llama", "--mode", "graph", "--device", "cuda:99", "-q", "--minutes", "0.001"])
        == 3
    )


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("serve: block=4", "not hunted"),
        ("stepz=3", "did you mean 'steps'"),
        ("generate: nothing=1", "nothing"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_runs(setting, said, capsys):
    assert main([*HUNT, "--setting", setting]) == 2
    assert said in capsys.readouterr().err and not Path("hunt").exists()


def test_every_pair_of_settings_is_tried_once_and_the_defaults_come_first():
    mode = parse_mode("graph")
    chooser, tried = Chooser(make_case("tiny:llama", [mode]), ["tiny:llama"], [mode], ["top_k=5"]), []
    while cell := chooser.next_cell("tiny:llama"):
        chooser.saw(cell, compared=True)
        tried.append(cell)
    assert tried[0] == Cell("tiny:llama", "graph") and len(set(tried)) == len(tried)
    assert Cell("tiny:llama", "graph", ("graph: sizes=[3]", "top_k=5")) in tried
