"""A short pytest file that fails as the check did."""

import json
import runpy
from collections.abc import Sequence
from pathlib import Path

from graphparity.base.case import Case
from graphparity.base.check import Check
from graphparity.base.engine import default_reference
from graphparity.base.result import ParityError
from graphparity.base.schema import to_data
from graphparity.base.text import printable
from graphparity.base.workload import BATCH_SWITCHES, Batch, Request, Workload

_TEST = "test_fast_path_agrees_with_its_reference"
# The workload replaces the options that built it, and the rest decide nothing.
_LEFT_OUT = (
    "model",
    "modes",
    "prompts",
    "prompt_file",
    "prompt_field",
    "golden_answers",
    "steps",
    "batch_size",
    "effort",
    "update_weights",
    "twin",
    "timeout",
)
_ALWAYS_WRITTEN = ("dtype", "device", "seed")


def reproduction_source(case: Case, workload: Workload, check: Check, summary: Sequence[str]) -> str:
    defaults, given = to_data(Case(case.model, case.modes, case.reference)), to_data(case)
    options = {
        k: v for k, v in given.items() if k not in _LEFT_OUT and (k in _ALWAYS_WRITTEN or v != defaults[k])
    }
    if case.reference.parts or default_reference(case.modes).parts:
        options["reference"] = str(case.reference)
    versions = ", ".join(f"{name} {value}" for name, value in check.provenance.items())
    return "\n".join(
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
    return json.dumps({name: value for name, value in to_data(request).items() if value})
