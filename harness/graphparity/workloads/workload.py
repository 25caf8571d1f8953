"""Public: the requests that an engine's runner is given."""

from graphparity.base.workload import Batch, Request, Workload

__all__ = ["Batch", "Request", "Workload"]
