"""Public: the errors that a check raises, and that a part or a runner may raise."""

from graphparity.base.errors import CouldNotRun, Unavailable, UsageError, first_line, unknown
from graphparity.base.result import ParityError

__all__ = ["CouldNotRun", "ParityError", "Unavailable", "UsageError", "first_line", "unknown"]
