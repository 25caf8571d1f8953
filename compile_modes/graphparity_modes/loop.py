"""Public: the base class of a loop of one's own."""

from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.loop import PlainLoop
from graphparity_modes.inprocess.row import Feed, Row

__all__ = ["Executor", "Feed", "Layout", "PlainLoop", "Row"]
