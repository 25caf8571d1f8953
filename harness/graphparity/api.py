"""`check`: the flow, for Python callers."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphparity import registry
from graphparity.case import Case, LLMTestCase
from graphparity.errors import UsageError
from graphparity.flow import run_case
from graphparity.result import Result
from graphparity.workers.worker import Progress, silent
from graphparity.workloads.prompt_file import read_prompts


def check(
    model: str | os.PathLike[str] | LLMTestCase,
    mode: str | Sequence[str] = registry.DEFAULT_MODE,
    *,
    progress: Progress = silent,
    **options: Any,
) -> Result:
    """Check each mode against the reference. Never raises on a mismatch: look at `.ok`.

    `options` are the fields of `Case`, spelt like the command's flags: `reference`, `dtype`, `device`,
    `quantization`, `prompts` (a list, or a file's Path), `steps`, `batch_size`, `effort`, `seed`, `atol`,
    `decode_atol`, `top_k`, `strict_prefill`, `twin`, `trust_remote_code`, `timeout` and `env`.
    A wrong one raises UsageError.
    """
    return run_case(make_case(model, mode, **options), progress)


def make_case(model: str | os.PathLike[str] | LLMTestCase, mode: str | Sequence[str], **options: Any) -> Case:
    if isinstance(model, LLMTestCase):
        given = {key: value for key, value in options.items() if value is not None}
        options = dataclasses.asdict(model) | given
        model = options.pop("model")
    if isinstance(path := options.get("prompts"), os.PathLike):
        options["prompts"] = read_prompts(file := Path(path))
        if file.is_file():  # the rerun command cannot read a pipe again
            options["prompt_file"] = os.fspath(path)
    if "modes" in options:
        raise UsageError("unknown option 'modes'; pass one spec or a list of them as `mode`")
    return Case.build(model=model, modes=[mode] if isinstance(mode, str) else mode, **options)
