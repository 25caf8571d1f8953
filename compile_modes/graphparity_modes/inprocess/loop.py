"""The plain loop: one prefill for a batch, then one token a row until every row has ended."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphparity.base.trace import Guide, Path
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.row import Feed, Row
from graphparity_modes.inprocess.sampler import Sampler


class PlainLoop:
    forces = True
    decode_width = 1

    def __init__(self, guide: Guide | None, top_k: int) -> None:
        self.guide, self.top_k = guide, top_k
        self.sampler = Sampler(seed=0)

    def begin(self, host: ModelHost, layout: Layout) -> None:
        """A hook that is called before the first batch."""

    def finish(self) -> None:
        """A hook that is called after the last batch."""

    def admit(self, executor: Executor, rows: Sequence[Row]) -> None:
        """A hook that is called once these rows' tokens are in the cache, before each gets its next."""

    def run_batch(self, executor: Executor, rows: Sequence[Row]) -> None:
        logits, path = executor.prefill([Feed(row.request.prompt, 0, row.slot) for row in rows])
        self.admit(executor, rows)
        self.emit(rows, logits, self.choose(rows, logits), path)
        while running := [row for row in rows if not row.ended]:
            self.decode(executor, running)

    def score_batch(self, executor: Executor, prompts: Sequence[Row], positions: Sequence[Row]) -> None:
        """Prefill the prompts, and read each position from the one whose slot it shares."""
        logits, path = executor.score([Feed(row.request.prompt, 0, row.slot) for row in prompts])
        by_slot = {
            row.slot: own[-len(row.request.prompt) :] for row, own in zip(prompts, logits, strict=True)
        }
        wanted = torch.stack([by_slot[row.slot][len(row.request.prompt) - 1] for row in positions])
        self.emit(positions, wanted, readout.sample(wanted), path)

    def decode(self, executor: Executor, rows: Sequence[Row]) -> None:
        logits, path = executor.decode([row.feed() for row in rows])
        self.emit(rows, logits[:, 0], self.choose(rows, logits[:, 0]), path)

    def choose(self, rows: Sequence[Row], logits: Tensor) -> list[int]:
        """Each row's next token. The rows of a workload are all greedy or all sampled."""
        if not (settings := [row.request.sampling for row in rows if row.request.sampling]):
            return readout.sample(logits)
        return self.sampler.draw(self.sampler.probabilities(logits, settings))

    def emit(self, rows: Sequence[Row], logits: Tensor, tokens: Sequence[int], path: Path) -> None:
        """Record one step for each row, and give the row its next token."""
        guide = self.guide
        guided = [guide.row(row.number, len(row.steps)) for row in rows] if guide else []
        steps = readout.read_steps(logits, tokens, self.top_k, guide.probes[guided] if guide else None, path)
        following = guide.tokens[guided].tolist() if guide and self.forces else tokens
        for row, step, token in zip(rows, steps, following, strict=True):
            row.steps.append(step)
            row.generated.append(token)
