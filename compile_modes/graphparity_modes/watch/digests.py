"""Runs a side eagerly, and keeps a digest of what each op gives each token of one request."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphparity.base.workload import Workload
from graphparity.judges.first_op import Digests, Op, OpTrace
from graphparity.runner import RunSpec
from graphparity.trace import Guide
from graphparity.workloads.sample import ModelCall, Piece
from graphparity_modes.inprocess.executor import Executor, Layout, Wrap
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.machine.storage import is_strided, tensors_in
from graphparity_modes.models.layers import unwrapped
from graphparity_modes.watch.boundary import Tokens, hook_input, hook_output

# These only move values, and how many of them run depends on the mask and the strides.
_MOVES = (
    "reshape",
    "contiguous",
    "clone",
    "cat",
    "stack",
    "index",
    "__getitem__",
    "repeat",
    "flatten",
    "pad",
)
_ALLOCATIONS = ("empty", "zeros", "ones", "full", "new_")


class OpWatchingRunner(ModelRunner):
    def __init__(self, tokens: tuple[int, ...], prompt_length: int, spec: RunSpec) -> None:
        """The watched request has a prompt of `prompt_length` of these tokens, and is fed the rest."""
        super().__init__(spec)
        self._tokens, self._prompt_length = tokens, prompt_length

    def run(self, workload: Workload, guide: Guide | None) -> OpTrace:
        self._watched = {
            number
            for number, request in enumerate(workload.requests)
            if request.prompt == self._tokens[: max(self._prompt_length, len(request.prompt))]
        }
        self._ops: dict[Op, dict[int, Digests]] = {}
        return OpTrace(**vars(super().run(workload, guide)), ops=self._ops)

    def make_executor(self, layout: Layout, decode_width: int, *wraps: Wrap) -> Executor:
        executor = super().make_executor(layout, decode_width, *wraps)
        for phase in ("prefill", "chunks", "score", "decode"):
            setattr(executor, phase, partial(self._watch, executor, getattr(executor, phase)))
        return executor

    def _watch(self, executor: Executor, run: Callable[..., Any], feeds: Sequence[Feed]) -> Any:
        pieces = tuple(Piece(executor.requests[f.slot], f.slot, f.start, tuple(f.tokens)) for f in feeds)
        if self._watched.isdisjoint(piece.request for piece in pieces):
            return run(feeds)
        watch = _OpDigests(Tokens(ModelCall(0, 0, pieces)), self._watched, self._ops)
        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for name, module in unwrapped(self.model).named_modules():
                hooks.callback(hook_input(module, partial(watch.enter, name)).remove)
                hooks.callback(hook_output(module, watch.leave).remove)
            with watch:
                return run(feeds)


class _OpDigests(TorchFunctionMode):
    def __init__(self, tokens: Tokens, requests: set[int], ops: dict[Op, dict[int, Digests]]) -> None:
        super().__init__()
        self._tokens, self._requests, self._ops = tokens, requests, ops
        self._modules: list[str] = []
        self._seen: Counter[tuple[str, str]] = Counter()
        self._reading = False

    def enter(self, name: str, arguments: Any) -> None:
        self._modules.append(name)

    def leave(self, output: Any) -> None:
        self._keep("", [], output)
        self._modules.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = func(*args, **(kwargs or {})), getattr(func, "__name__", str(func))
        if self._modules and not self._reading and not name.startswith((*_MOVES, *_ALLOCATIONS)):
            inputs = tensors_in((args, kwargs))
            if not (isinstance(output, Tensor) and any(_shares_memory(output, each) for each in inputs)):
                self._keep(name, inputs, output)
        return output

    def _keep(self, name: str, inputs: Sequence[Tensor], output: Any) -> None:
        self._reading = True
        self._seen[self._modules[-1], name] += 1
        op = Op(self._modules[-1], name, self._seen[self._modules[-1], name])
        for result in tensors_in(output)[:1]:
            # An input of another size than the result's may be cached keys, or a mask.
            given = [self._digests(each) for each in inputs if each.shape[:-1] == result.shape[:-1]][:1]
            for position, (width, digest) in self._digests(result).items():
                fed = tuple(each[position][1] for each in given if position in each)
                self._ops.setdefault(op, {})[position] = Digests(width, fed, digest)
        self._reading = False

    def _digests(self, tensor: Tensor) -> dict[int, tuple[int, int]]:
        """By position: how many values the watched request's token has, and their checksum."""
        readable = tensor.is_floating_point() and is_strided(tensor) and type(tensor) is Tensor
        if not readable or (vectors := self._tokens.read(tensor.contiguous())) is None:
            return {}
        values = (vectors.cpu().double() + 0.0).numpy()  # the sum makes minus zero a zero
        return {
            position: (len(own), zlib.crc32(own.tobytes()))
            for (request, position), own in zip(self._tokens.places(len(values)), values, strict=True)
            if request in self._requests
        }


def _shares_memory(output: Tensor, given: Tensor) -> bool:
    plain = all(is_strided(each) and type(each) in (Tensor, torch.nn.Parameter) for each in (output, given))
    return plain and output.untyped_storage().data_ptr() == given.untyped_storage().data_ptr()
