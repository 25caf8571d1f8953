"""Wording that any message may need."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

OUTPUT_LINES, _ERROR_LINES = 14, 4
_COMPILER_ERROR = re.compile(r"[\w)]: (fatal )?error\b|undefined reference")


def telling_lines(lines: Sequence[str]) -> list[str]:
    """The end of a process's output, after a compiler's first errors, which its warnings would push out."""
    errors = list(dict.fromkeys(filter(_COMPILER_ERROR.search, lines[:-OUTPUT_LINES])))[:_ERROR_LINES]
    return [*errors, *lines[len(errors) - OUTPUT_LINES :]]


def printable(text: str) -> str:
    """Escape control characters, so that prompts, tokens and logs cannot steer the terminal."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def shown_ratio(ratio: float) -> float:
    """An error over its limit to three digits, never rounded from failing to passing."""
    rounded = float(f"{ratio:.3g}")
    return 1.01 if rounded == 1 < ratio else rounded


def first_few(items: Sequence[object], shown: int, separator: str = ", ") -> str:
    more = f"{separator.removesuffix(', ') or ' '}and {len(items) - shown} more" if len(items) > shown else ""
    return separator.join(map(str, items[:shown])) + more


@dataclass(frozen=True)
class News:
    """A line of progress. A display reads its fields, and never its words."""

    activity: str
    count: str = ""  # how far that has come, such as "3 of 9"
    share: float | None = None  # the same as a number
    side: str = ""
    done: bool = False

    def within(self, outer: str) -> "News":
        return replace(self, side=f"{outer}: {self.side}" if self.side else outer)

    @property
    def doing(self) -> str:
        return f"{self.activity} {self.count}".rstrip()

    def __str__(self) -> str:
        return f"{self.side}: {self.doing}" if self.side else self.doing


Progress = Callable[[News], None]


def silent(news: News) -> None:
    """The Progress that shows nothing."""


def within(outer: str, progress: Progress) -> Progress:
    return lambda news: progress(news.within(outer))
