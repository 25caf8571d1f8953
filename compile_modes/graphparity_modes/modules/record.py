"""Records what each of the candidate's modules is given, and what it returns."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from graphparity.base.part import Stage
from graphparity.base.runner import RunSpec
from graphparity.base.workload import Workload
from graphparity.workers.serve import progress
from graphparity.workloads.sample import Call, Sample
from graphparity_modes.machine import private
from graphparity_modes.modules.boundary import Arguments, Key, Tokens, after, before, inputs_of, outputs_of
from graphparity_modes.modules.host import LOGITS, ModuleHost
from graphparity_modes.modules.spool import Kept, Spool

K = TypeVar("K")

_UNCOMPILED = "the modules were judged with the patch's own torch.compile turned off"


@dataclass(frozen=True)
class Crossing:
    """One call of one module."""

    inputs: dict[Key, Kept] = field(default_factory=dict)
    outputs: dict[int, Kept] = field(default_factory=dict)


@dataclass(frozen=True)
class Recording:
    file: Path
    masked: bool
    crossings: dict[Call, dict[str, Crossing]]  # of the modules that a call passes exactly once


def record_modules(
    spec: RunSpec, workload: Workload, sample: Sample, folder: Path
) -> tuple[Recording, tuple[str, ...]]:
    traced, file = bool(spec.mode.at(Stage.STEP)), folder / "modules"
    with mock.patch.object(torch, "compile", wraps=torch.compile) as compiler:
        host = ModuleHost(spec, workload, masked=traced)
    recorder, crossings = _Recorder(host.modules(), Spool(file)), {}
    for number, calls in enumerate(sample, start=1):
        progress(f"batch {number} of {len(sample)}")
        run = host.logits(calls)
        for call in calls:
            recorder.begin(call)
            # A patch may choose its kernel by whether it is being compiled.
            with private.claiming_to_compile() if traced else nullcontext():
                crossings[call] = recorder.end(next(run))
    return Recording(file, traced, crossings), (_UNCOMPILED,) * compiler.called


class _Recorder:
    def __init__(self, modules: dict[str, Any], spool: Spool) -> None:
        self._spool = spool
        for name, module in modules.items():
            before(module, partial(self._enter, name))
            after(module, partial(self._leave, name))

    def begin(self, call: Call) -> None:
        self._tokens = Tokens(call)
        self._seen: dict[str, list[Crossing]] = defaultdict(list)

    def end(self, logits: Tensor) -> dict[str, Crossing]:
        once = {name: each[0] for name, each in self._seen.items() if len(each) == 1 and each[0].outputs}
        return once | {LOGITS: Crossing(outputs=self._keep({0: logits}))}

    def _enter(self, name: str, arguments: Arguments) -> None:
        self._seen[name].append(Crossing(self._keep(inputs_of(arguments))))

    def _leave(self, name: str, output: Any) -> None:
        self._seen[name][-1].outputs.update(self._keep(outputs_of(output)))

    def _keep(self, tensors: dict[K, Tensor]) -> dict[K, Kept]:
        read = {key: self._tokens.read(tensor) for key, tensor in tensors.items()}
        return {key: self._spool.put(vectors) for key, vectors in read.items() if vectors is not None}
