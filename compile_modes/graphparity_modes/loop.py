"""Public: the base class of a loop of one's own."""

from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.loop import PlainLoop, Row
from graphparity_modes.inprocess.step import Feed

__all__ = ["Executor", "Feed", "Layout", "PlainLoop", "Row"]
