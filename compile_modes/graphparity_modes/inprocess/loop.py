"""The plain loop and schedule: one prefill for a batch, then one token a row until every row has ended."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphparity.base.sampling import Sampling
from graphparity.base.workload import Batch, Workload
from graphparity.runner import Facts
from graphparity.trace import Guide, Path
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.executor import Executor, Layout
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.row import Feed, Row

_USUAL_NUCLEUS = 2048  # sorting a whole vocabulary takes as long as a small model's step


class Sampler:
    def __init__(self, seed: int) -> None:
        """It has its own generator, on the host, so that all ranks draw alike."""
        self.generator = torch.Generator().manual_seed(seed)

    def probabilities(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """From [N, vocabulary], with each row's own settings."""
        probabilities = torch.empty(logits.shape)
        for sampling in dict.fromkeys(settings):
            rows = [row for row, each in enumerate(settings) if each == sampling]
            tempered = (logits[rows].float().cpu() / sampling.temperature).softmax(-1)
            kept = tempered * (tempered >= self.least_kept(tempered, sampling))
            probabilities[rows] = kept / kept.sum(-1, keepdim=True)
        return probabilities

    def least_kept(self, probabilities: Tensor, sampling: Sampling) -> Tensor:
        """The smallest probability [N, 1] that top-k, then top-p, then min-p leave."""
        least, size = probabilities.amax(-1, keepdim=True) * sampling.min_p, probabilities.shape[1]
        if not sampling.top_k and sampling.top_p == 1:
            return least
        best = probabilities.topk(min(sampling.top_k or _USUAL_NUCLEUS, size)).values
        if sampling.top_p == 1:
            return least.maximum(best[:, -1:])
        wanted = sampling.top_p * (best if sampling.top_k else probabilities).double().sum(-1, keepdim=True)
        if not sampling.top_k and (best.sum(-1, keepdim=True) < wanted + 1e-3).any():
            best = probabilities.sort(descending=True).values
        last = (best.double().cumsum(-1) < wanted).sum(-1, keepdim=True)
        return least.maximum(best.gather(1, last.clamp(max=best.shape[1] - 1)))

    def noise(self, shape: torch.Size) -> Tensor:
        return torch.empty(shape).uniform_(2**-30, 1, generator=self.generator).log_().neg_()

    def draw(self, probabilities: Tensor) -> list[int]:
        """The rows need not sum to one."""
        return (probabilities / self.noise(probabilities.shape)).argmax(-1).tolist()

    def chance(self) -> float:
        return float(torch.rand((), dtype=torch.float64, generator=self.generator))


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


class BatchByBatch:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    def lay_out(self, layout: Layout, workload: Workload) -> Layout:
        """The layout, with the cache that this schedule needs."""
        return layout

    def forget(self) -> None:
        """A hook that is called when the weights have changed."""

    def run(self, executor: Executor, loop: PlainLoop, batch: Batch, rows: Sequence[Row]) -> None:
        carriers = [rows[place] for place in batch.rows]
        for together in [carriers] if self.facts.ragged else _by_length(carriers):
            if batch.scored:
                slots = {row.slot for row in together}
                loop.score_batch(executor, together, [row for row in rows if row.slot in slots])
            else:
                loop.run_batch(executor, together)


def _by_length(rows: Sequence[Row]) -> list[list[Row]]:
    lengths = dict.fromkeys(len(row.request.prompt) for row in rows)
    return [[row for row in rows if len(row.request.prompt) == length] for length in lengths]
