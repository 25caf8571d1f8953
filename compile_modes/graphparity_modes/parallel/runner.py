"""The in-process runner on every rank, with proof that collectives ran and that the ranks agreed."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor

from graphparity.mode import Part, Stage
from graphparity.runner import RunSpec
from graphparity.trace import Step, Trace
from graphparity_modes.inprocess.executor import Executor, Layout, Wrap
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.inprocess.site import Site, TensorFunction
from graphparity_modes.machine import group, private
from graphparity_modes.parallel.ranks import Mirrored, Ranks


class RankedRunner(ModelRunner):
    def __init__(self, spec: RunSpec) -> None:
        spec = replace(spec, until=None)  # a rank that stopped alone would leave the others waiting
        # The other ranks join the group first, and then come through here too.
        self.ranks = None if group.is_joined() else Ranks(type(self), spec, spec.mode.processes)
        with self.ranks.together() if self.ranks else nullcontext():
            super().__init__(spec)

    def __enter__(self) -> Self:
        return cast(Self, Mirrored(self, self.ranks)) if self.ranks else self

    def __exit__(self, *exception: object) -> None:
        if self.ranks:
            self.ranks.stop()

    def make_executor(self, layout: Layout, decode_width: int, *wraps: Wrap) -> Executor:
        (part,) = self.spec.mode.at(Stage.LAUNCH)
        return super().make_executor(
            layout, decode_width, partial(counted, part, self.site), partial(agreed, part, self.site)
        )

    def trace(self, requests: Sequence[Sequence[Step]], forced: bool) -> Trace:
        self.site.log.closers.append(partial(gather_doubts, requests, self.site))
        return super().trace(requests, forced)


def counted(part: Part, site: Site, step: TensorFunction) -> TensorFunction:
    """Wrap the step to count collectives. It goes inside a capture, so that replays carry its mark."""

    def run(*arguments: Any) -> Any:
        before = private.collectives_so_far()
        logits = step(*arguments)
        if before is None:  # each rank holds a share of the weights, so right logits are the proof
            site.counts(part)["collectives"] = "not counted by this back end"
            site.mark(part)
        elif made := (private.collectives_so_far() or 0) - before:
            site.count(part, "collectives", made)
            site.mark(part)
        return logits

    return run


def agreed(part: Part, site: Site, step: TensorFunction) -> TensorFunction:
    """Wrap the step to compare all ranks' logits. If they differ, take a vocabulary slice from each.

    So the wrong rank's numbers are compared whichever it is, and all ranks go on with the same tokens
    instead of waiting for each other in different collectives.
    """

    def run(*arguments: Any) -> Tensor:
        logits: Tensor = step(*arguments)
        everyone = [
            torch.empty_like(logits, memory_format=torch.contiguous_format) for _ in range(part.processes)
        ]
        dist.all_gather(everyone, logits.contiguous())
        bits = [each.view(torch.uint8) for each in everyone]  # so that a NaN equals itself
        dissenting = [rank for rank, theirs in enumerate(bits) if not torch.equal(theirs, bits[0])]
        if not dissenting:
            return logits
        site.count(part, "disagreements")
        site.doubt(f"the ranks disagree: rank {dissenting[0]} computed other logits than rank 0")
        return torch.cat(
            [each.tensor_split(part.processes, -1)[rank] for rank, each in enumerate(everyone)], -1
        )

    return run


def gather_doubts(requests: Sequence[Sequence[Step]], site: Site) -> None:
    """Collect the other ranks' doubts and paths on rank 0, since only its trace is judged."""
    paths = [step.path for steps in requests for step in steps]
    own = list(site.log.doubts)
    for rank, (their_paths, doubts) in enumerate(group.from_every_rank((paths, own))):
        for doubt in doubts:
            if doubt not in own:
                site.doubt(f"on rank {rank}, {doubt}")
        if their_paths != paths:
            site.doubt(f"rank {rank} did not run the same parts of the mode as rank 0")
