"""One artifact for each shape: exported, saved, loaded back, and only then run.

An artifact holds the weights. What the function writes to, such as a cache, goes in as an argument, so that
all artifacts share it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graphparity.base.files import scratch_folder
from graphparity.mode import Part
from graphparity.workers.serve import progress
from graphparity_modes.inprocess.site import Site, StepTensors, TensorFunction
from graphparity_modes.machine import private
from graphparity_modes.machine.storage import call_opaque


class _Template:
    """A pytree with its tensors taken out. A tensor that appears twice is still one tensor."""

    def __init__(self, value: Any) -> None:
        leaves, self._structure = private.flatten(value)
        order = [id(tensor) for tensor in _distinct_tensors(value)]
        self._leaves = [(order.index(id(x)), None) if isinstance(x, Tensor) else (None, x) for x in leaves]

    def fill(self, tensors: Any) -> Any:
        return private.unflatten(
            [x if at is None else tensors[at] for at, x in self._leaves], self._structure
        )

    def __repr__(self) -> str:
        return repr((self._structure, self._leaves))


class _Flat(nn.Module):
    """The function as torch.export takes it: a module from tensors to tensors."""

    def __init__(self, function: TensorFunction, held: StepTensors, inputs: _Template) -> None:
        super().__init__()
        self.weights = held.module
        outputs: list[_Template] = []  # in a closure, since export undoes what tracing does to a module

        def run(state: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
            args, kwargs = inputs.fill(tensors)
            with held.using(state):
                output = function(*args, **kwargs)
            outputs.append(_Template(output))
            return _distinct_tensors(output)

        self.run = run
        self.outputs: Callable[[], _Template] = lambda: outputs[-1]

    def forward(self, state: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        return self.run(state, tensors)


class ExportedFunction:
    def __init__(self, part: Part, aot: bool, function: TensorFunction, site: Site) -> None:
        self._part, self._function, self._site = part, function, site
        self._aot = aot
        self._held = site.tensors or StepTensors(function if isinstance(function, nn.Module) else None)
        self._artifacts: dict[str, tuple[Callable[..., Any], _Template]] = {}
        # The model's own copy will do, unless an update changes it: an artifact would not follow that.
        shares = site.workload and not site.workload.updates_weights
        own = self._held.module.named_parameters("weights") if shares and self._held.module else ()
        self._loaded_weights: dict[str, Tensor] = dict(own)
        site.counts(part).update(runtime="AOTInductor" if aot else "ExportedProgram", artifacts=0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, tensors = _Template((args, kwargs)), _distinct_tensors((args, kwargs))
        key = repr((inputs, [(x.shape, x.stride(), x.dtype, x.device) for x in tensors]))
        if key not in self._artifacts:
            self._artifacts[key] = self._export(inputs, tensors)
        artifact, outputs = self._artifacts[key]
        results = call_opaque(artifact, self._held.state, tensors)
        self._site.mark(self._part)
        return outputs.fill(results)

    def _export(self, inputs: _Template, tensors: list[Tensor]) -> tuple[Callable[..., Any], _Template]:
        progress("exporting shape", str(len(self._artifacts) + 1))
        flat = _Flat(self._function, self._held, inputs)
        program = torch.export.export(flat, (self._held.state, tensors), strict=False)
        with scratch_folder() as folder:
            path = Path(folder, "step.pt2")
            self.save(program, path)
            self._site.count(self._part, "bytes_saved", path.stat().st_size)
            artifact = self.load(path)
        self._site.count(self._part, "artifacts")
        return artifact, flat.outputs()

    def save(self, program: torch.export.ExportedProgram, path: Path) -> None:
        if self._aot:
            progress("compiling shape", str(len(self._artifacts) + 1))
            private.save_aot_package(program, str(path))
        else:
            torch.export.save(program, path)

    def load(self, path: Path) -> Callable[..., Any]:
        if self._aot:
            return private.load_aot_package(str(path))
        module = torch.export.load(path).module()
        # Each artifact brings the weights again. Those that came back the same need only one copy.
        for name, weight in module.named_parameters():
            first = self._loaded_weights.setdefault(name, weight)
            if type(weight) is type(first) is nn.Parameter and torch.equal(first, weight):
                weight.data = first.data
        return module


def _distinct_tensors(value: Any) -> list[Tensor]:
    return list({id(x): x for x in private.flatten(value)[0] if isinstance(x, Tensor)}.values())
