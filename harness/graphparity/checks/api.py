"""`check` and `check_workload`: the flow, for Python callers."""

import dataclasses
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base import registry
from graphparity.base.schema import from_data
from graphparity.base.words import Progress, silent
from graphparity.base.workload import Workload
from graphparity.case import Case, LLMTestCase, Role
from graphparity.checks.cases import run_case
from graphparity.errors import UsageError
from graphparity.flow.baseline import exactly
from graphparity.mode import Mode
from graphparity.results.result import Result
from graphparity.workloads.prompts.file import read_prompts

Model = str | os.PathLike[str] | LLMTestCase


def check(
    model: Model,
    mode: str | Sequence[str] = registry.DEFAULT_MODE,
    *,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Check each mode against the reference. Never raises on a mismatch: look at `.ok`.

    `options` are the fields of `Case`, spelt like the command's flags: `reference`, `dtype`, `device`,
    `quantization`, `prompts` (a list, or a file's Path), `prompt_file`, `prompt_field`, `steps`,
    `batch_size`, `effort`, `seed`, `update_weights`, `sampling`, `adapter`, `adapters`, `images`, `atol`,
    `decode_atol`, `exact`, `top_k`, `strict_prefill`, `twin`, `modules`, `cache`, `fail_fast`,
    `trust_remote_code`, `timeout` and `env`. A wrong one raises UsageError.
    """
    return run_case(make_case(model, mode, **options), progress)


def check_workload(
    model: str, mode: str | Sequence[str], batches: Sequence[Mapping[str, Any]], **options: Any
) -> Result:
    """`check` on exact batches of token ids, written like a result's `workload.batches`. No twin runs."""
    case = replace(make_case(model, mode, **options), twin=False)
    workload = from_data(Workload, {"batches": batches}, "workload")
    if not workload.batches:
        raise UsageError("batches is empty, so nothing would be checked; give at least one")
    # The effort also decides whether a compiled step scores prompts.
    used = {"update_weights": workload.updates_weights, "effort": any(x.scored for x in workload.batches)}
    for name in sorted(name for name in case.given(Role.WORKLOAD) if not used.get(name)):
        fix = 'give the later batches "updated": True' if name == "update_weights" else "remove it"
        raise UsageError(f"the batches are the whole workload, so {name} would do nothing; {fix}")
    return run_case(case, plan=exactly(workload))


def make_case(model: Model, mode: str | Sequence[str | Mode], **options: Any) -> Case:
    if "modes" in options:
        raise UsageError("unknown option 'modes'; pass one spec or a list of them as `mode`")
    case = read_case(model, modes=[mode] if isinstance(mode, str) else mode, **options)
    if not case.modes:
        raise UsageError("no mode was named; `graphparity modes` lists them")
    return case


def read_case(model: Model, **options: Any) -> Case:
    """`Case.build`, with the prompts of a file or of an `LLMTestCase`."""
    options = {key: value for key, value in options.items() if value is not None}
    if "prompt_file" in options:
        if "prompts" in options or isinstance(model, LLMTestCase):
            raise UsageError("both prompts and prompt_file are given; keep one")
        if not isinstance(file := options.pop("prompt_file"), str | os.PathLike):
            raise UsageError(f"prompt_file must be a file's path, not {reprlib.repr(file)}")
        options["prompts"] = Path(file)
    if isinstance(model, LLMTestCase):
        options = dataclasses.asdict(model) | options
        model = options.pop("model")
    if isinstance(path := options.get("prompts"), os.PathLike):
        options["prompts"] = read_prompts(file := Path(path), field := options.pop("prompt_field", None))
        if file.is_file():  # the rerun command cannot read a pipe again
            options |= {"prompt_file": os.fspath(path), "prompt_field": field}
    return Case.build(model=model, **options)
