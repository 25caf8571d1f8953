import re
import shlex
from pathlib import Path

import pytest

from graphparity.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modes.md", "audit.md"])
def test_the_examples_run(name):
    page = ROOT / "docs" / name
    commands = re.findall(r"^\$ graphparity (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert commands
    assert [main(shlex.split(command)) for command in commands] == [0] * len(commands)
    for source in blocks(page, "python"):
        exec(source, {})
