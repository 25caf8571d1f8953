"""What `explain` has learnt. Each stage adds to it, so it can be shown at any moment."""

from dataclasses import dataclass
from typing import Any

from graphparity.base.check import Check
from graphparity.base.result import SCHEMA
from graphparity.base.schema import fields_to_data
from graphparity.base.workload import Workload


@dataclass(frozen=True)
class Departure:
    """How far the candidate stands from the reference at one place in the model, as a share of its size."""

    name: str
    error: float
    noise: float
    limit: float


@dataclass
class Explanation:
    check: Check  # the one to explain
    runs: int = 0
    failures: int = 0
    flaky: bool = False
    workload: Workload | None = None  # the smallest known to fail
    shrunk: Check | None = None  # its failure
    trigger: str = ""
    needed: str = ""  # the parts of the mode that the fault needs
    ingredients: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()  # of an engine: the fewest that were seen to fail
    module: str | None = None
    place: str = ""
    layers: tuple[Departure, ...] = ()
    reproduction: str | None = None
    confirmed: bool = False  # the reproduction was run, and failed
    stopped: str = ""  # why it is incomplete

    def to_data(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **fields_to_data(self)}
