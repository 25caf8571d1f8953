"""What `explain` has learnt so far, and the short pytest file that fails as the check did."""

import os
import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphparity.base.files import read_text
from graphparity.base.schema import digest_of, fields_to_data, to_data
from graphparity.base.words import printable
from graphparity.base.workload import BATCH_SWITCHES, Batch, Request, Workload
from graphparity.case import Case, Role, options_of
from graphparity.engine import default_reference
from graphparity.errors import ParityError, UsageError
from graphparity.results.check import Check
from graphparity.results.result import RESULT_SCHEMA

_SEAL = "# Until this file is edited, `graphparity explain` may replace it: "
_TEST = "test_fast_path_agrees_with_its_reference"
_ALWAYS_WRITTEN = ("dtype", "device", "seed")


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
    slip: str = ""  # the change to the model that gives the candidate's numbers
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
        return {"schema": RESULT_SCHEMA, **fields_to_data(self)}


def reproduction_source(case: Case, workload: Workload, check: Check, summary: Sequence[str]) -> str:
    # The workload replaces the options that built it, and the rest decide nothing.
    left_out = {*options_of(Role.WORKLOAD), "model", "modes", "twin", "timeout"}
    written = {*case.given(), *_ALWAYS_WRITTEN} - left_out
    options = {name: value for name, value in to_data(case).items() if name in written}
    if case.reference.parts or default_reference(case.modes).parts:
        options["reference"] = str(case.reference)
    versions = ", ".join(f"{name} {value}" for name, value in check.provenance.items())
    source = "\n".join(
        [
            *(
                f"# {printable(line)}"
                for line in ("A mismatch that graphparity found.", *summary, f"Seen with {versions}")
            ),
            "from graphparity import check_workload",
            "",
            "BATCHES = [",
            *(line for batch in workload.batches for line in _batch_lines(batch)),
            "]",
            "",
            "",
            f"def {_TEST}():",
            "    check_workload(",
            f"        {case.model!r},",
            f"        {check.mode!r},",
            "        BATCHES,",
            *(f"        {name}={value!r}," for name, value in options.items()),
            "    ).assert_ok()",
            "",
        ]
    )
    return source + _seal(source)


def _seal(source: str) -> str:
    return f"{_SEAL}{digest_of(source)[:12]}\n"


def may_replace(path: Path) -> bool:
    """Whether the file is absent, empty, or a reproduction that no one has edited."""
    try:
        text = read_text(path) if os.path.isfile(path) else ""  # noqa: PTH113 - Path raises on a long name
    except UsageError:
        return False
    source = text.rpartition(_SEAL)[0]
    return not text or text == source + _seal(source)


def fails_when_run(path: str | Path) -> bool:
    try:
        runpy.run_path(str(path))[_TEST]()
    except ParityError as error:
        return bool(error.result.findings)
    return False


def _batch_lines(batch: Batch) -> list[str]:
    switches = "".join(f', "{name}": True' for name in BATCH_SWITCHES if getattr(batch, name))
    return [
        '    {"requests": [',
        *(f"        {_request(request)}," for request in batch.requests),
        f"    ]{switches}}},",
    ]


def _request(request: Request) -> str:
    return repr({name: value for name, value in to_data(request).items() if value})
