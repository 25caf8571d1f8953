"""The exceptions that end a check without a comparison, and helpers that word them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from graphparity.environment import redacted


class UsageError(ValueError):
    """The request is wrong. The message is one line: the cause, then the fix."""


class CouldNotRun(Exception):
    """A side crashed, hung or refused. The check is `unverified`."""

    def __init__(self, reason: str, output: str = "") -> None:
        super().__init__(reason, output)
        self.reason = reason
        self.output = output

    def __str__(self) -> str:
        return self.reason


class WrongReference(CouldNotRun):
    """The reference is further from the oracle than rounding explains, which is a bug too."""

    def __init__(self, reason: str, output: str = "", request: int = 0, step: int = 0) -> None:
        super().__init__(reason, output)
        self.request, self.step = request, step


class Unavailable(CouldNotRun):
    """This machine lacks a device, a package or a compiler."""


def unknown(what: str, given: object, known: Iterable[str]) -> UsageError:
    """An error for a name that is not among `known`, with the likeliest fix."""
    names = list(known)
    close = get_close_matches(str(given), names, n=1)
    if close:
        return UsageError(f"unknown {what} {given!r}; did you mean {close[0]!r}?")
    choices = f"choose from {', '.join(names)}" if names else "none is taken"
    return UsageError(f"unknown {what} {given!r}; {choices}")


def first_line(error: BaseException) -> str:
    """An exception's type and the first line of its text."""
    lines = redacted(str(error)).strip().splitlines()
    if len(lines) > 1 and lines[0].endswith(":"):
        lines[0] += f" {lines[1].strip()}"
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__


class ParityError(AssertionError):
    """Raised by `assert_ok` and the other asserting functions when the verdict is not `pass`."""

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result
