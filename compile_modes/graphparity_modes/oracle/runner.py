"""The oracle: the same weights at higher precision, each request in one pass, with no cache or padding."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from graphparity.base.runner import Facts, RunSpec
from graphparity.base.trace import Guide, Ints, Path, Step, Trace
from graphparity.base.workload import Batch, Workload
from graphparity.rule.noise import gap
from graphparity.rule.tolerance import PRECISIONS
from graphparity.workers.serve import heartbeat, progress
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.readout import read_steps, sample
from graphparity_modes.inprocess.step import forward_parameters
from graphparity_modes.oracle.routing import NearTies
from graphparity_modes.oracle.widen import widen

_POSITIONS_AT_ONCE = 32
_TOKENS_AT_ONCE = 128


class OracleRunner(ModelHost):
    exact = True

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        torch.compiler.set_stance("force_eager")
        self._dtype = torch.float64 if spec.case.dtype == "float32" else torch.float32
        if self._dtype is torch.float64 and self.device.type not in ("cpu", "cuda"):
            self.device = torch.device("cpu")  # few other devices have float64
            self.model.to(self.device)
        self._accepted = forward_parameters(self.model)
        widen(self.model, self._dtype, self.device)

    @cached_property
    def _takes_positions(self) -> bool:
        """Whether `logits_to_keep` takes a tensor of positions. Custom code may want a count or ignore it."""
        tokens = torch.arange(3, device=self.device)
        try:
            logits = self.model(input_ids=tokens[None], use_cache=False, logits_to_keep=tokens[:2]).logits
        except (TypeError, ValueError, RuntimeError, IndexError):
            return False
        return bool(logits.shape[1] == 2)

    def describe(self) -> Facts:
        dtype = str(self._dtype).removeprefix("torch.")
        return replace(self.facts, provenance={**super().describe().provenance, "dtype": dtype})

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        assert guide is not None, "the oracle only ever scores another side's tokens"
        requests: dict[int, list[Step]] = {}
        for numbers, batch in workload.numbered():
            progress(f"request {numbers.start + 1} of {len(workload.requests)}")
            run = self._scored_batch if batch.scored else self._batch
            requests.update(run(numbers, batch, guide))
        return Trace.of([requests[number] for number in sorted(requests)], forced=True)

    def _batch(self, numbers: range, batch: Batch, guide: Guide) -> Iterator[tuple[int, list[Step]]]:
        """Short requests of one length share a pass: each alone would cost a read of all the weights."""
        alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        prompts = {number: request.prompt for number, request in zip(numbers, batch.requests, strict=True)}
        for number, prompt in prompts.items():
            alike[len(prompt), guide.length(number)].append(number)
        for (length, steps), group in alike.items():
            size = max(1, min(_POSITIONS_AT_ONCE // steps, _TOKENS_AT_ONCE // (length + steps)))
            for together in (group[first : first + size] for first in range(0, len(group), size)):
                tokens = [[*prompts[number], *guide.tokens_of(number)[:-1]] for number in together]
                rows = [guide.row(number, step) for number in together for step in range(steps)]
                scored = self._score(torch.tensor(tokens, device=self.device), guide.probes[rows])
                yield from (
                    (number, scored[i * steps : (i + 1) * steps]) for i, number in enumerate(together)
                )

    def _scored_batch(self, numbers: range, batch: Batch, guide: Guide) -> Iterator[tuple[int, list[Step]]]:
        for place, request in batch.rows.items():
            positions = {
                number: len(each.prompt) - 1
                for number, each, carrier in zip(numbers, batch.requests, batch.carriers, strict=True)
                if carrier == place
            }
            probes = np.zeros((len(request.prompt), guide.probes.shape[1]), dtype=np.int64)
            probes[list(positions.values())] = guide.probes[[guide.row(number, 0) for number in positions]]
            scored = self._score(torch.tensor([request.prompt], device=self.device), probes)
            yield from ((number, [scored[position]]) for number, position in positions.items())

    def _score(self, tokens: Tensor, probes: Ints) -> list[Step]:
        """Score each row's last positions, and measure how far near-tied experts could move each."""
        routing = NearTies(PRECISIONS[self.spec.case.dtype].near_tie)
        steps = self._pass(tokens, probes, routing)
        straight, jumps = np.array([step.probe_logprobs for step in steps]), np.zeros(len(steps))
        for flipped in routing.alternatives():
            other = np.array([step.probe_logprobs for step in self._pass(tokens, probes, flipped)])
            jumps = np.maximum(jumps, np.abs(gap(other, straight)).max(axis=1))
        return [replace(step, jump=float(jump)) for step, jump in zip(steps, jumps, strict=True)]

    def _pass(self, tokens: Tensor, probes: Ints, routing: NearTies) -> list[Step]:
        heartbeat()
        steps: list[Step] = []
        for piece in self._logits(tokens, len(probes) // len(tokens), routing):
            for logits in piece.flatten(0, 1).split(_POSITIONS_AT_ONCE):
                own = probes[len(steps) : len(steps) + len(logits)]
                steps += read_steps(logits, sample(logits), self.spec.case.top_k, own, Path())
        return steps

    def _logits(self, tokens: Tensor, count: int, routing: NearTies) -> Iterator[Tensor]:
        """Yield the last `count` positions' logits in pieces: all at once, they could outweigh the model."""
        if "logits_to_keep" not in self._accepted:
            with routing:
                logits = self.model(input_ids=tokens, use_cache=False).logits
            yield logits[:, -count:]
            return
        wanted = torch.arange(tokens.shape[1] - count, tokens.shape[1], device=self.device)
        in_pieces = count > _POSITIONS_AT_ONCE and self._takes_positions
        with _decoder_run_once(self.model):
            for piece in wanted.split(_POSITIONS_AT_ONCE) if in_pieces else [count]:
                with routing:
                    logits = self.model(input_ids=tokens, use_cache=False, logits_to_keep=piece).logits
                yield logits[:, -count:]


@contextmanager
def _decoder_run_once(model: Any) -> Iterator[None]:
    """Cache the decoder's output, so later calls with the same tokens run only the head and any capping."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    forward = decoder.forward
    outputs: list[Any] = []
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    has_head = head is None or any(module is head for module in decoder.modules())

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    with nullcontext() if has_head else mock.patch.object(decoder, "forward", remembered):
        yield
