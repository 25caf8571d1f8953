"""The runner of every in-process mode: applies the mode's parts stage by stage, then runs the batches."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Self, cast

import torch

from graphparity import registry
from graphparity.mode import Stage
from graphparity.runner import RunSpec
from graphparity.trace import Guide, Step, Trace
from graphparity.workers.serve import progress
from graphparity.workloads.workload import Workload
from graphparity_modes.executor import Executor, Layout
from graphparity_modes.loop import PlainLoop, Row
from graphparity_modes.models.host import ModelHost
from graphparity_modes.models.load import is_factory
from graphparity_modes.parallel import group
from graphparity_modes.parallel.agreement import gather_doubts
from graphparity_modes.parallel.ranks import Mirrored, Ranks
from graphparity_modes.quantization import variants
from graphparity_modes.site import Site


class ModelRunner(ModelHost):
    def __init__(self, spec: RunSpec) -> None:
        size = spec.mode.processes
        # The other ranks join the group first, and then come through here too.
        self.ranks = Ranks(type(self), spec, size) if size > 1 and not group.is_joined() else None
        with self.ranks.together() if self.ranks else nullcontext():
            super().__init__(spec)
            self._apply_model_parts()

    def __enter__(self) -> Self:
        return cast(Self, Mirrored(self, self.ranks)) if self.ranks else self

    def __exit__(self, *exception: object) -> None:
        if self.ranks:
            self.ranks.stop()

    def _apply_model_parts(self) -> None:
        mode = self.spec.mode
        self.site = Site(self.device)
        self.site.may_fork = _runs_no_users_code(self.spec)
        self.site.sides = 1 + len(self.spec.case.modes)
        self.forced = False
        if self.quantized:
            self.site.all_counts["quantization"] = self.quantized
        if not mode.parts:  # even if a factory compiled its model
            torch.compiler.set_stance("force_eager")
        for part in (*mode.at(Stage.MODEL), *mode.at(Stage.LAUNCH)):  # a patch sees whole weights
            self.model = part.apply(self.model, self.site)

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        if self.spec.variant == variants.SPLIT:
            workload = variants.split_batches(workload)
        return self.trace([steps for batch in self.run_batches(workload, guide) for steps in batch])

    def run_batches(self, workload: Workload, guide: Guide | None) -> Iterator[list[list[Step]]]:
        loop = PlainLoop(guide, self.spec.case.top_k)
        # Noise is measured on the reference's own tokens, and only the plain loop can be fed them.
        for part in () if self.spec.variant else self.spec.mode.at(Stage.LOOP):
            loop = part.apply(loop, self.site)
        self.forced = guide is not None and loop.forces
        layout = Layout.of(workload, self.facts.context)
        loop.begin(self, layout)
        executor = self.make_executor(layout, loop.decode_width)
        for index, (numbers, batch) in enumerate(workload.numbered()):
            progress(f"batch {index + 1} of {len(workload.batches)}")
            if batch.reload_weights:
                _reload_weights(self.model)
            executor.span = layout.spans[index]
            rows = list(map(Row, numbers, batch.requests, layout.slots[index]))
            loop.run_batch(executor, rows)
            yield [row.steps for row in rows]
        loop.finish()

    def make_executor(self, layout: Layout, decode_width: int) -> Executor:
        return Executor(self.model, self.spec.mode, self.site, layout, decode_width)

    def trace(self, requests: Sequence[Sequence[Step]]) -> Trace:
        for look in self.site.last_looks:
            look(self.site)
        if group.is_joined():
            gather_doubts(requests, self.site)
        shown = {int(t) for steps in requests for step in steps for t in (step.token, *step.top_ids[:5])}
        return Trace.of(
            requests,
            forced=self.forced,
            counts=self.site.all_counts,
            doubts=tuple(self.site.doubts),
            texts={token: self.tokenizer.decode([token]) for token in shown},
        )


def _runs_no_users_code(spec: RunSpec) -> bool:
    own = all(part.name in registry.PARTS and part.stage > Stage.MODEL for part in spec.mode.parts)
    return own and not spec.case.trust_remote_code and not is_factory(spec.case.model)


def _reload_weights(model: Any) -> None:
    """As after a weight update or a wake-up, but with the same values, so that no right answer changes."""
    model.load_state_dict(model.state_dict(), strict=False)
