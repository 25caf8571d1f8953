"""Finds this machine's accelerator, without importing torch here."""

from collections.abc import Callable
from dataclasses import replace

from graphparity.base import registry
from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity.workers.worker import worker_for

_accelerator: Callable[[bool], str | None] = registry.ACCELERATOR


def spare_accelerator(case: Case) -> str | None:
    """A worker for the CPU is kept from every device, so it can say only which kind torch was built for."""
    try:
        with worker_for(case, "the search for an accelerator") as worker:
            if not (kind := worker.call(_accelerator, False)):
                return None
        with worker_for(replace(case, device=kind), "the search for an accelerator") as worker:
            return worker.call(_accelerator, True)
    except CouldNotRun:
        return None
