"""The plain loop and schedule: one prefill for a batch, then one token a row until every row has ended."""

from collections.abc import Sequence
from dataclasses import replace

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

    def steer(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """Each row's logits after its own bias and penalties."""
        logits = logits.to("cpu", torch.float32, copy=True)
        for own, row in zip(logits, rows, strict=True):
            if (sampling := row.request.sampling) and sampling.steers:
                own[:] = torch.from_numpy(sampling.steered(own.numpy(), row.request.prompt, row.generated))
        return logits

    def probabilities(self, logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
        """From [N, vocabulary], with each row's own temperature and cuts."""
        probabilities, settings = torch.empty(logits.shape), [each.cut for each in settings]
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

    def draw(self, probabilities: Tensor, rows: Sequence[Row] = ()) -> list[int]:
        """The probabilities need not sum to one. A seeded row has noise of its own."""
        noise = self.noise(probabilities.shape).clone()
        for own, row in zip(noise, rows, strict=False):
            if row.request.sampling and (seed := row.request.sampling.seed) is not None:
                own[:] = self.seeded_noise(seed, len(row.generated), own.shape, rows)
        return (probabilities / noise).argmax(-1).tolist()

    def seeded_noise(self, seed: int, step: int, shape: torch.Size, batch: Sequence[Row]) -> Tensor:
        """It must not depend on the `batch`."""
        return torch.empty(shape).exponential_(
            generator=torch.Generator().manual_seed(hash((seed, step)) % 2**32)
        )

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
        logits, path = executor.prefill([Feed(row.tokens[row.kept :], row.kept, row.slot) for row in rows])
        self.admit(executor, rows)
        self.emit(rows, logits, self.choose(rows, logits), path)
        for row in (row for row in rows if row.kept):
            row.steps[0] = replace(row.steps[0], path=replace(row.steps[0].path, hit=row.kept))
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
        """Each row's next token. The rows of a workload all have settings, or none has."""
        if not (settings := [row.request.sampling for row in rows if row.request.sampling]):
            return readout.sample(logits)
        return self.sampler.draw(self.sampler.probabilities(self.sampler.steer(logits, rows), settings), rows)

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
        self._left: dict[int, Row] = {}  # by slot: the request whose cache it holds

    def lay_out(self, layout: Layout, workload: Workload) -> Layout:
        """The layout, with the cache that this schedule needs."""
        return layout

    def forget(self) -> None:
        """A hook that is called when the weights have changed."""
        self._left.clear()

    def run(self, executor: Executor, loop: PlainLoop, batch: Batch, rows: Sequence[Row]) -> None:
        carriers = [rows[place] for place in batch.rows]
        for row in carriers:
            executor.inputs.seat(row.request, row.slot, {each.inputs.adapter for each in batch.requests})
            # A recurrent layer would take padding for tokens, and a user's decoder need not take chunks.
            if (before := self._left.get(row.slot)) and not (self.facts.recurrent or self.facts.own_cache):
                row.kept = before.leaves_for(row.request)
            self._left[row.slot] = row
        for together in [carriers] if self.facts.ragged else _by_length(carriers):
            if batch.scored:
                slots = {row.slot for row in together}
                loop.score_batch(executor, together, [row for row in rows if row.slot in slots])
            else:
                loop.run_batch(executor, together)


def _by_length(rows: Sequence[Row]) -> list[list[Row]]:
    lengths = dict.fromkeys(len(row.request.prompt) for row in rows)
    return [[row for row in rows if len(row.request.prompt) == length] for length in lengths]
