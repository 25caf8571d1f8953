"""Proof that torch.compile did not fall back to eager in silence, and that its CUDA graphs are replayed.

A CUDA graph's first call of a shape only warms up, and the second records. Either gives a right answer
whatever a replay would do, and so does a graph that Inductor skips, for some reasons without a word.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from graphparity.errors import Unavailable
from graphparity_modes.compile.settings import CompileSettings
from graphparity_modes.inprocess.site import Site
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import has_compiler_graphs
from graphparity_modes.machine.storage import call_opaque, elements_of, is_strided, tensors_in

_for_good = ExitStack()

_MODES_WITH_GRAPHS = ("reduce-overhead", "max-autotune")
_OPTIONS_THAT_LEAVE_SHAPES_OUT = ("triton.cudagraph_capture_sizes", "triton.cudagraph_skip_dynamic_graphs")
_CALLS_BEFORE_A_REPLAY = 2

SKIPPED = (
    "torch.compile was asked for CUDA graphs and skipped them; TORCH_LOGS=cudagraphs,perf_hints says why"
)


def doubting_suppressed_errors(site: Site) -> AbstractContextManager[None]:
    def gave_up(message: str) -> None:
        frame = message.removeprefix("WON'T CONVERT ").split()[0]
        site.doubt(f"Dynamo suppressed an error in {frame}(), which fell back to eager")

    return private.on_suppressed_error(gave_up)


def doubt_recompile_limit(site: Site) -> None:
    if private.hit_recompile_limit():
        site.doubt("Dynamo hit its recompile limit and fell back to eager; raise recompile_limit")


def doubt_switches(site: Site) -> None:
    for switch in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(switch) == "1":
            site.doubt(f"{switch}=1 turns torch.compile off; unset it")


@contextmanager
def watching_own_compiles(site: Site) -> Iterator[None]:
    """Detect fallbacks in a user's own torch.compile calls. They compile lazily, so detection stays on."""
    compile_function = torch.compile

    def watched(*args: Any, **kwargs: Any) -> Any:
        doubt_switches(site)
        return compile_function(*args, **kwargs)

    private.raise_recompile_limit()
    _for_good.enter_context(doubting_suppressed_errors(site))
    site.log.closers.append(partial(doubt_recompile_limit, site))
    with mock.patch.object(torch, "compile", watched):
        yield


def makes_cuda_graphs(part: CompileSettings, device: str) -> bool:
    return has_compiler_graphs(torch.device(device)) and asks_for_cuda_graphs(part)


def asks_for_cuda_graphs(part: CompileSettings) -> bool:
    if part.backend == "inductor":
        return private.inductor_makes_cuda_graphs(part.mode, part.options)
    by_option = bool(part.options.get("triton.cudagraphs"))
    return part.backend == "cudagraphs" or part.mode in _MODES_WITH_GRAPHS or by_option


def refuse_nesting(part: CompileSettings) -> None:
    raise Unavailable(
        f"{part} makes its own CUDA graphs, which no other graph can hold; "
        'check it without graph, or use mode="max-autotune-no-cudagraphs" or no mode'
    )


class NoReplays:
    """Evidence for a compile with no CUDA graphs: any step that compiled code produced counts."""

    def __init__(self, part: CompileSettings, site: Site) -> None:
        self._part, self._site = part, site

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def run_graph(self, graph: Callable[..., Any], arguments: Sequence[Any], reads_weights: bool) -> Any:
        return call_opaque(graph, *arguments)

    def mark(self) -> None:
        self._site.mark(self._part)


class ReplayCounter(NoReplays):
    def __init__(self, part: CompileSettings, site: Site) -> None:
        super().__init__(part, site)
        self._counts = dict.fromkeys(("replayed", "recorded", "warmed_up", "skipped"), 0)
        site.counts(part)["cuda_graphs"] = self._counts
        site.log.closers.append(self._doubt_no_replay)
        self._met: set[Hashable] = set()
        self._shapes: list[Hashable] = []  # of each compiled graph in the running call
        self._events: Counter[str] = Counter()
        self._latest = ""  # which of the counts the last call went to

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            refuse_nesting(self._part)
        if not self._site.weights and not self._met:  # an op is called too seldom to reach a replay
            for _ in range(_CALLS_BEFORE_A_REPLAY):
                with _other_values(tensors_in((args, kwargs))):
                    self._counted(function, args, kwargs)
        output = self._counted(function, args, kwargs)
        # The next replay overwrites a step's logits. An op's outputs stay, since their aliasing is compared.
        return output.clone() if self._site.weights and isinstance(output, torch.Tensor) else output

    def run_graph(self, graph: Callable[..., Any], arguments: Sequence[Any], reads_weights: bool) -> Any:
        self._shapes.append((id(graph), *(size for size in arguments if isinstance(size, int))))
        before = self._events["replay"]
        with self._counting("replay"), self._counting("capture_end"):
            output = graph(*arguments)
        if self._events["replay"] > before + 1:
            self._site.note(
                "Inductor cut a graph into several CUDA graphs; the ops between them were not replayed"
            )
        self._events["left out"] += reads_weights and self._events["replay"] == before
        return output

    def mark(self) -> None:
        if self._latest == "replayed":
            self._site.mark(self._part)
        else:
            self._site.excuse(self._part)

    def _counted(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._shapes, self._events = [], Counter()
        output = function(*args, **kwargs)
        if self._events["replay"] and not self._events["left out"]:
            self._latest = "recorded" if self._events["capture_end"] else "replayed"
        else:
            self._latest = "skipped" if tuple(self._shapes) in self._met else "warmed_up"
        self._met.add(tuple(self._shapes))
        self._counts[self._latest] += 1
        if self._latest == "skipped" and not any(map(self._part.options.get, _OPTIONS_THAT_LEAVE_SHAPES_OUT)):
            self._site.doubt(SKIPPED)
        return output

    def _counting(self, method: str) -> AbstractContextManager[Any]:
        original = getattr(torch.cuda.CUDAGraph, method)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._events[method] += 1
            return original(*args, **kwargs)

        return mock.patch.object(torch.cuda.CUDAGraph, method, counted)

    def _doubt_no_replay(self) -> None:
        if not self._counts["replayed"] and SKIPPED not in self._site.log.doubts:
            self._site.doubt(
                "no CUDA graph was replayed: that takes a third call of one shape, so use more steps"
            )


def replays_for(part: CompileSettings, site: Site) -> NoReplays:
    if not asks_for_cuda_graphs(part):
        return NoReplays(part, site)
    if has_compiler_graphs(site.device):
        return ReplayCounter(part, site)
    site.counts(part)["cuda_graphs"] = f"not checked (there are none on {site.device.type})"
    return NoReplays(part, site)


@contextmanager
def _other_values(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Scale float tensors for a while, so that work a capture misses cannot leave the right answer."""
    dtypes = {tensor.untyped_storage(): tensor.dtype for tensor in tensors if is_strided(tensor)}
    saved = {storage: storage.clone() for storage in dtypes}
    for storage, dtype in dtypes.items():
        if dtype.is_floating_point and dtype.itemsize > 1:
            elements_of(storage, dtype).mul_(0.75)
    try:
        yield
    finally:
        for storage, content in saved.items():
            storage.copy_(content)
