"""Scores a workload the plainest way: each request in one pass, with no cache and no mask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from threading import get_ident
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from graphparity.base.inputs import Inputs
from graphparity.base.workload import Workload
from graphparity.stats.limit import gap
from graphparity.trace import Guide, Path, Routes, Step, Trace
from graphparity.workers.serve import heartbeat, progress_through
from graphparity_modes.inprocess.host import first_position
from graphparity_modes.inprocess.readout import read_steps, sample
from graphparity_modes.inprocess.step import forward_parameters
from graphparity_modes.models.adapters import applied, read_adapter
from graphparity_modes.models.decoder import call_decoder
from graphparity_modes.models.experts import choosers
from graphparity_modes.models.images import image_arguments
from graphparity_modes.models.layers import output_head, own_decoder
from graphparity_modes.oracle.routing import Following, NearTies, Routing
from graphparity_modes.oracle.turns import in_turns

_POSITIONS_AT_ONCE = 32
_TOKENS_AT_ONCE = 256
_MOST_PADDING = 0.25  # as a share of the longest sequence in a pass

Read = Callable[[Tensor, list[int]], list[Step]]  # from logits [N, vocabulary] and their rows in the guide


def probing(guide: Guide, top_k: int) -> Read:
    return lambda logits, rows: read_steps(logits, sample(logits), top_k, guide.probes[rows], Path())


@dataclass(frozen=True)
class _Sequence:
    """All that one row of a batch was fed, and the steps that are read from it."""

    numbers: list[int]  # its own request, and then any other positions of a scored prompt
    tokens: list[int]
    steps: list[tuple[int, int]]  # each one's position, and its row in the guide
    inputs: Inputs


class Passes:
    def __init__(
        self, model: Any, device: torch.device, workload: Workload, guide: Guide, read: Read
    ) -> None:
        self._model, self._device, self._guide, self._read = model, device, guide, read
        self._accepted, self._blocks = forward_parameters(model), choosers(model)
        self._takes_positions = "logits_to_keep" in self._accepted and _takes_positions(model, device)
        self._decoded: dict[int, Any] = {}  # by thread: the decoder's output for its pass
        self._offset = first_position(model)
        self._adapters = {name: read_adapter(name, model) for name in workload.adapters}
        sequences, self._own = list(_sequences(workload, guide)), own_decoder(model)
        self._passes = _grouped(sequences) if self._own is None else [[each] for each in sequences]

    def run(self, doing: str, near_tie: float | None = None) -> Trace:
        """Score every step, on the guide's routes. With `near_tie`, measure how far such ties move each."""
        steps: dict[int, Step] = {}
        if routes := self._guide.routes:
            shape = (*routes.experts.shape[:2], 2)
            routes = replace(routes, lead=np.zeros(shape), scale=np.zeros(shape))

        def score(index: int, sequences: list[_Sequence]) -> None:
            progress_through(f"{doing}pass", index, len(self._passes))
            ties = NearTies(near_tie) if near_tie else None
            found = self._follow(sequences, routes) if routes else self._steps(sequences, ties)
            if ties:
                others = [self._steps(sequences, ties)] if routes else []
                others += [self._steps(sequences, flipped) for flipped in ties.alternatives()]
                found = {row: _with_jump(step, [run[row] for run in others]) for row, step in found.items()}
            steps.update(found)

        with _decoder_run_once(self._model, self._decoded) if self._takes_positions else nullcontext():
            in_turns(self._model, [partial(score, *each) for each in enumerate(self._passes)])
        requests = [[steps[row] for row in range(*ends)] for ends in pairwise(self._guide.offsets.tolist())]
        return Trace.of(requests, forced=True, routes=routes)

    def _follow(self, sequences: list[_Sequence], routes: Routes) -> dict[int, Step]:
        """Score the steps on these routes, and fill in each choice's lead and scale."""
        assert routes.lead is not None and routes.scale is not None
        padded = np.arange(len(sequences[0].tokens))
        experts = [routes.of_request(each.numbers[0]).take(padded, 0, mode="clip") for each in sequences]
        following = Following(self._blocks, torch.tensor(np.concatenate(experts), device=self._device).long())
        with following.watching():
            steps = self._steps(sequences, following)
        for column, seen in ((routes.lead, following.lead), (routes.scale, following.scale)):
            for sequence, own in zip(sequences, seen.cpu().split(len(padded)), strict=True):
                for span in map(routes.span, sequence.numbers):
                    column[span] = own[: span.stop - span.start].numpy()
        return steps

    def _steps(self, sequences: list[_Sequence], routing: Routing | None) -> dict[int, Step]:
        """The steps by their rows in the guide."""
        heartbeat()
        width = len(sequences[0].tokens)
        padded = [each.tokens + each.tokens[-1:] * (width - len(each.tokens)) for each in sequences]
        wanted = [(at, *step) for at, sequence in enumerate(sequences) for step in sequence.steps]
        positions, steps = sorted({position for _, position, _ in wanted}), dict[int, Step]()
        tokens = torch.tensor(padded, device=self._device)
        for piece, logits in self._logits(tokens, positions, routing, sequences[0].inputs):
            inside = [(at, piece.index(position), row) for at, position, row in wanted if position in piece]
            for first in range(0, len(inside), _POSITIONS_AT_ONCE):
                ats, columns, rows = map(list, zip(*inside[first : first + _POSITIONS_AT_ONCE], strict=True))
                steps.update(zip(rows, self._read(logits[ats, columns], rows), strict=True))
        return steps

    def _logits(
        self, tokens: Tensor, positions: list[int], routing: Routing | None, inputs: Inputs
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Yield positions and their logits in pieces: all at once, they could outweigh the model."""

        def run(keep: Tensor | int) -> Tensor:
            options = {"logits_to_keep": keep} if "logits_to_keep" in self._accepted else {}
            if self._offset:  # or else it would skip each token that has the id of padding
                options["position_ids"] = self._offset + torch.arange(tokens.shape[1]).to(tokens)[None]
            options |= image_arguments(self._model, inputs.images, tokens)
            with routing or nullcontext(), applied(self._adapters.get(inputs.adapter or "", {}), self._model):
                if self._own is not None:
                    return _in_fresh_cache(self._model, self._own, tokens)
                logits: Tensor = self._model(input_ids=tokens, use_cache=False, **options).logits
            return logits

        if not self._takes_positions:
            last = range(positions[0], tokens.shape[1])
            yield last, run(len(last))[:, -len(last) :]
            return
        size = max(1, _POSITIONS_AT_ONCE // len(tokens))
        for piece in (positions[first : first + size] for first in range(0, len(positions), size)):
            yield piece, run(torch.tensor(piece, device=self._device))
        self._decoded.pop(get_ident(), None)


def _in_fresh_cache(model: Any, decoder: Any, tokens: Tensor) -> Tensor:
    decoder.allocate(1, tokens.shape[1])
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    return call_decoder(model, decoder.vocabulary, tokens, positions, tokens.new_zeros(1))


def _with_jump(step: Step, others: Sequence[Step]) -> Step:
    values = np.array([each.probe_logprobs for each in (step, *others)])
    return replace(step, jump=float(np.abs(gap(values, values[:1])).max()))


def _takes_positions(model: Any, device: torch.device) -> bool:
    """Whether `logits_to_keep` takes a tensor of positions. Custom code may want a count or ignore it."""
    tokens = torch.arange(3, device=device)
    try:
        logits = model(input_ids=tokens[None], use_cache=False, logits_to_keep=tokens[:2]).logits
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return bool(logits.shape[1] == 2)


def count_passes(workload: Workload) -> tuple[int, int]:
    """How many passes one run of the oracle makes, and over how many tokens."""
    offsets = np.cumsum([0, *(request.steps for request in workload.requests)])
    tokens = np.zeros(offsets[-1], np.int64)
    passes = _grouped(list(_sequences(workload, Guide(offsets, tokens, tokens[:, None]))))
    return len(passes), sum(len(each) * len(each[0].tokens) for each in passes)


def _sequences(workload: Workload, guide: Guide) -> Iterator[_Sequence]:
    for numbers, batch in workload.numbered():
        for place, request in batch.rows.items():
            others = (at for at, carrier in enumerate(batch.carriers) if carrier == place != at)
            own = [numbers[at] for at in (place, *others)]
            steps = [
                (len(workload.requests[number].prompt) - 1 + step, guide.row(number, step))
                for number in own
                for step in range(guide.length(number))
            ]
            yield _Sequence(own, [*request.prompt, *guide.tokens_of(own[0])[:-1]], steps, request.inputs)


def _grouped(sequences: list[_Sequence]) -> list[list[_Sequence]]:
    """Short sequences of like length share a pass: each alone would cost a read of all the weights.

    They are padded at their ends, where a causal model never looks.
    """
    passes: list[list[_Sequence]] = []
    for sequence in sorted(sequences, key=lambda each: (str(each.inputs.key), -len(each.tokens))):
        width = len(passes[-1][0].tokens) if passes else _TOKENS_AT_ONCE
        fits = passes and width * (len(passes[-1]) + 1) <= _TOKENS_AT_ONCE
        is_alike = passes and passes[-1][0].inputs.key == sequence.inputs.key and not sequence.inputs.images
        if fits and is_alike and len(sequence.tokens) >= (1 - _MOST_PADDING) * width:
            passes[-1].append(sequence)
        else:
            passes.append([sequence])
    return passes


@contextmanager
def _decoder_run_once(model: Any, outputs: dict[int, Any]) -> Iterator[None]:
    """Cache the decoder's output, so later calls with the same tokens run only the head and any capping."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    forward = decoder.forward
    head = output_head(model)
    has_head = head is None or any(module is head for module in decoder.modules())

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if get_ident() not in outputs:
            outputs[get_ident()] = forward(*args, **kwargs)
        return outputs[get_ident()]

    with nullcontext() if has_head else mock.patch.object(decoder, "forward", remembered):
        yield
