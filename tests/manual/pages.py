"""The manual's pages, as fenced blocks and inline code, and the words that the source knows."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str

    @property
    def file_name(self):
        """A block whose first line is a comment such as `# my_scorers.py` is that file."""
        named = re.match(r"# ([\w/-]+\.(?:py|toml))\n", self.text)
        return named and named[1]


def blocks(page):
    fences = (token for token in _tokens(page) if token.type == "fence")
    return [Block(token.map[0] + 1, token.info.strip(), token.content) for token in fences]


def spans(page):
    inline = (child for token in _tokens(page) for child in token.children or ())
    return [child.content for child in inline if child.type == "code_inline"]


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@cache
def text_under(*folders):
    return "\n".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))


@cache
def source_words():
    text = text_under("harness", "compile_modes", "examples", "benchmarks")
    return {*re.findall(r"\w+", text), *re.findall(r"[\w-]+", text)}
