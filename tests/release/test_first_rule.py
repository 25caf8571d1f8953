"""Release e2926fc wrote `experts/` for a factory whose router bias it rounded. Those files keep that cast."""

import json
import shutil
from pathlib import Path

import pytest

from adopted_project import command

RELEASED = Path(__file__).with_name("experts")
GOLDEN = Path("golden/experts.json")


@pytest.fixture
def graphparity(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "project"))
    return command(capsys)


def is_untouched():
    return GOLDEN.read_bytes() == (RELEASED / GOLDEN).read_bytes()


def test_a_released_golden_matches_under_its_old_cast_and_a_plain_update_leaves_it(graphparity):
    ran = graphparity("golden", "check")
    assert ran.code == 0, ran.out
    assert "to sharpen it, add --upgrade to `graphparity golden update experts`" in ran.out
    assert graphparity("golden", "update").out.startswith("UNCHANGED") and is_untouched()


def test_an_upgrade_writes_the_new_rule_and_cast_once_and_says_so(graphparity):
    ran = graphparity("golden", "update", "--upgrade")
    assert ran.code == 0 and "it matched under an earlier release's rule, and is upgraded" in ran.out
    old, new = (json.loads(path.read_text()) for path in (RELEASED / GOLDEN, GOLDEN))
    assert new["rule"] == 2
    assert new["requests"][0]["steps"][0]["logprob"] < old["steps"][0]["logprob"] - 0.3
    assert graphparity("golden", "update", "--upgrade").out.startswith("UNCHANGED")


def test_an_upgrade_says_when_the_file_had_regressed(graphparity):
    Path("regressed").touch()
    assert "it did not match under an earlier" in graphparity("golden", "update", "--upgrade").out


def test_an_upgrade_is_refused_if_a_mode_fails_under_the_new_rule(graphparity):
    config = Path("graphparity.toml")
    mode = "'patch(\"routed_model:wrong_under_the_new_cast\")'"
    config.write_text(config.read_text().replace('"graph(sizes=[1])"', mode))
    ran = graphparity("golden", "update", "--upgrade")
    assert (ran.code, ran.out.split()[0]) == (1, "REFUSED") and is_untouched()


def test_a_released_trace_guides_under_its_old_cast(graphparity):
    side = ["routed_model:model", "--dtype", "bfloat16", "--top-k", "5", "--mode", "graph(sizes=[1])"]
    assert graphparity("record", *side, "--guide", "reference.json", "-o", "today.json").code == 0
    assert json.loads(Path("today.json").read_text())["rule"] == 1
    assert graphparity("compare", "reference.json", "today.json").code == 0


@pytest.mark.parametrize(
    ("rule", "problem"), [(2, "do not fit its checksum"), (3, "rule 3, newer than 2"), (0, "no rule 0")]
)
def test_a_rule_cannot_be_edited_in_and_an_unknown_one_is_refused(graphparity, rule, problem):
    for path in (GOLDEN, Path("reference.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"rule": rule}))
    for ran in (graphparity("golden", "check"), graphparity("compare", "reference.json", "other.json")):
        assert ran.code == 2 and problem in ran.out + ran.err
