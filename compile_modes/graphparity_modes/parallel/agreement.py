"""Proof that collectives made each step, and that every rank came to the same answer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from graphparity.trace import Step
from graphparity_modes import private
from graphparity_modes.parallel import group
from graphparity_modes.parts.tp import TensorParallel
from graphparity_modes.site import Site, TensorFunction


def counted(part: TensorParallel, step: TensorFunction, site: Site) -> TensorFunction:
    """Goes inside a capture, whose replays then carry its mark."""

    def run(*arguments: Any) -> Any:
        before = private.collectives_so_far()
        logits = step(*arguments)
        if made := private.collectives_so_far() - before:
            site.count(part, "collectives", made)
            site.mark(part)
        return logits

    return run


def agreed(part: TensorParallel, step: TensorFunction, site: Site) -> TensorFunction:
    """Where ranks differ, each speaks for its share of the vocabulary.

    So the wrong rank's numbers are compared whichever it is, and all ranks go on with the same tokens
    instead of waiting for each other in different collectives.
    """

    def run(*arguments: Any) -> Tensor:
        logits: Tensor = step(*arguments)
        everyone = [torch.empty_like(logits, memory_format=torch.contiguous_format) for _ in range(part.size)]
        dist.all_gather(everyone, logits.contiguous())
        bits = [each.view(torch.uint8) for each in everyone]  # so that a NaN equals itself
        dissenting = [rank for rank, theirs in enumerate(bits) if not torch.equal(theirs, bits[0])]
        if not dissenting:
            return logits
        site.count(part, "disagreements")
        site.doubt(f"the ranks disagree: rank {dissenting[0]} computed other logits than rank 0")
        return torch.cat([each.tensor_split(part.size, -1)[rank] for rank, each in enumerate(everyone)], -1)

    return run


def gather_doubts(requests: Sequence[Sequence[Step]], site: Site) -> None:
    """Only rank 0's trace is judged, so it must answer for the others."""
    paths = [step.path for steps in requests for step in steps]
    own = list(site.doubts)
    for rank, (their_paths, doubts) in enumerate(group.from_every_rank((paths, own))):
        for doubt in doubts:
            if doubt not in own:
                site.doubt(f"on rank {rank}, {doubt}")
        if their_paths != paths:
            site.doubt(f"rank {rank} did not run the same parts of the mode as rank 0")
