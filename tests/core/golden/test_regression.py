"""What a regression says, in each report and under `explain`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from adopted_project import GOLDEN, case, configure, patch

CAUSE = 'likely cause: since the file was written: transformers was "1.0", and is'


@pytest.fixture(autouse=True)
def written_long_ago(blessed):
    data = json.loads(blessed)
    data["provenance"]["transformers"] = "1.0"
    GOLDEN.write_text(json.dumps(data))


def test_the_likely_cause_comes_first_in_every_report(graphparity):
    Path("upgraded").touch()
    alone = graphparity("golden", "check").out
    assert (alone.splitlines()[1].strip().startswith(CAUSE), alone.count(CAUSE)) == (True, 1)
    out = graphparity("gate", "--junit=r.xml", "--markdown=r.md", "--html=r.html").out.splitlines()
    firsts = [out[number + 1] for number, line in enumerate(out) if line.startswith("REGRESSED")]
    for failure in ElementTree.parse("r.xml").iter("failure"):
        firsts += [failure.text, failure.get("message").removeprefix("regressed:")]
    markdown = Path("r.md").read_text().replace("\\", "")
    firsts += [row.split("|")[6] for row in markdown.splitlines() if row.startswith("| regressed")]
    firsts += markdown.split("```text\n")[1:]
    data = Path("r.html").read_text().partition('application/json">')[2].partition("</script>")[0]
    firsts += [line for check in json.loads(data)["checks"] for line in check["cause"]]
    assert [first.strip().startswith(CAUSE) for first in firsts] == [True] * 12


def test_an_unchanged_provenance_points_elsewhere(graphparity, blessed):
    GOLDEN.write_bytes(blessed)
    configure(case(modes=[patch("skewed")]))
    assert graphparity("golden", "check").out.splitlines()[1].startswith("  likely cause: your code")


def test_explain_says_that_it_cannot_when_the_reference_has_moved_too(graphparity):
    Path("upgraded").touch()
    configure(case(modes=[patch("skewed")]))
    assert graphparity("golden", "check", "--json", "r.json").code == 1
    for flags in ([], ["--check", 1], ["--check", 2]):
        ran = graphparity("explain", "r.json", *flags)
        assert (ran.code, ran.out, ran.err.count("\n")) == (3, "", 1)
        assert "cannot explain this regression: today's reference differs from the golden file" in ran.err
        assert CAUSE in ran.err


def test_explain_places_a_mode_s_regression_while_the_reference_still_matches(graphparity):
    configure(case(modes=[patch("skewed")]))
    assert graphparity("golden", "check", "--json", "r.json").code == 1
    ran = graphparity("explain", "r.json", "-q", "--json", "explained.json")
    assert (ran.code, json.loads(Path("explained.json").read_text())["module"]) == (0, "lm_head")
    assert "today's reference, which still matched the golden file" in ran.out
