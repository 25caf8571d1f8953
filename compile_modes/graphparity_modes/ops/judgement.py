"""What a trial found, as the check that every report is drawn from."""

import functools
import platform
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from graphparity.base import __version__
from graphparity.base.judgement import Code, Judgement, doubting
from graphparity.mode import Mode
from graphparity.ops.api import OpCase
from graphparity.results.check import OpenCheck
from graphparity_modes.machine import private
from graphparity_modes.machine.precision import precision_now
from graphparity_modes.ops.arguments import dtype_name
from graphparity_modes.ops.trial import OpTrial
from graphparity_modes.triton_kernels.log import GPU_TARGET


def judge_trial(trial: OpTrial) -> OpenCheck:
    case, side, failure = trial.case, trial.candidate, trial.failure
    notes = [*(trial.baseline.notes if trial.baseline else []), *trial.notes, *side.launches.notes]
    notes += trial.site.log.notes
    if any(counts.get("graph_breaks") for counts in trial.site.log.counts.values()):
        notes.append("what stands at a graph break ran eagerly; fullgraph=True forbids that")
    if not side.guarded:
        notes.append("no guard memory was used, because the call resizes a tensor")
    tensors = list(trial.arguments.tensors().values())
    dtype = next((x.dtype for x in (*filter(torch.is_floating_point, tensors), *tensors)), None)
    said = Judgement(
        tuple(trial.findings),
        doubting(Code.NO_EVIDENCE, *trial.site.log.doubts),
        tuple(dict.fromkeys(notes)),
        tally=trial.tally,
        evidence={**_evidence(trial), **trial.site.log.counts, **trial.evidence},
        provenance=_provenance(trial),
    )
    check = replace(open_op_check(case), dtype=dtype_name(dtype) if dtype else "")
    return (check.not_run(failure) if failure else check) + said + trial.derived


def open_op_check(case: OpCase) -> OpenCheck:
    mode = str(case.candidate) if isinstance(case.candidate, Mode) else _name(case.candidate)
    return OpenCheck(case.options.name or _name(case.reference), mode, "")


def _name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    if operator := private.operator_of(function):
        return str(operator)
    return str(getattr(function, "__name__", type(function).__name__))


def _evidence(trial: OpTrial) -> dict[str, dict[str, Any]]:
    call = {
        "device": str(trial.device),
        "reference_device": str(trial.reference.main_device(trial.arguments)),
        "tolerance": str(trial.case.options.fixed or "measured"),
    }
    launches = trial.candidate.launches
    if not launches.kernels:
        return {"call": call}
    triton: dict[str, Any] = {
        "kernels": list(launches.kernels),
        "run_by": " and ".join(sorted(set(launches.kernels.values()))),
    }
    if launches.tried:
        triton["autotuning_configs"] = len(launches.tried)
    if launches.kernels.keys() == launches.compiled and not launches.compile_errors:
        triton["compiled_for"] = GPU_TARGET
    return {"call": call, "triton": triton}


def _provenance(trial: OpTrial) -> dict[str, Any]:
    return {
        "graphparity": __version__,
        "device": str(trial.device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **({"triton": import_module("triton").__version__} if trial.candidate.launches.kernels else {}),
        **({"precision": precision_now()} if trial.device.type != "cpu" else {}),
        "inputs": str(trial.arguments),
        "seed": trial.case.options.seed,
    }
