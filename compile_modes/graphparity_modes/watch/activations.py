"""Copies what passes through modules into fixed buffers, which compiled and captured steps can do too."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphparity.base.serving import Serving
from graphparity.base.workload import Workload
from graphparity.explain.departure import Observation, Point, Seen
from graphparity.runner import RunSpec
from graphparity.trace import Guide
from graphparity_modes.inprocess.executor import Executor, Layout, Wrap
from graphparity_modes.inprocess.paging import unscheduled
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.inprocess.step import prepare_step, step_inputs
from graphparity_modes.machine import private
from graphparity_modes.models.layers import decoder_layers, input_embeddings, unwrapped
from graphparity_modes.oracle.alterations import nudged
from graphparity_modes.quantization import find_scheme
from graphparity_modes.serve.server import most_tokens
from graphparity_modes.watch.boundary import MAIN, hook_input, hook_output, input_tensors, outputs_of

# Primes, so that a dimension of either size can only be the batch or the tokens.
_ROWS, _TOKENS = 5, 7


class Taps:
    """Watches each input and output that has one vector a token, or one for each token that gets logits."""

    def __init__(
        self,
        model: Any,
        modules: Mapping[str, Any],
        scored: int,
        tokens: int,
        device: torch.device,
        serving: Serving | None = None,
    ) -> None:
        """Size the buffers for steps of at most `tokens` tokens, of which at most `scored` get logits."""
        self.buffers: dict[Point, Tensor] = {}  # in the order in which the model fills them
        self.scored_only: set[Point] = set()  # these see only the tokens that get logits
        for point, shape in _survey(model, modules, device, serving):
            if shape[:2] == (_ROWS, _TOKENS) or shape[:1] == (_ROWS * _TOKENS,):
                size = (tokens, shape.numel() // (_ROWS * _TOKENS))
            elif shape[:2] == (_ROWS, 1) and len(shape) == 3:
                size = (scored, shape[2])
                self.scored_only.add(point)
            else:
                continue
            self.buffers[point] = buffer = torch.zeros(size, device=device)
            private.keep_address(buffer)
            _hook(modules[point.module], point, partial(_store, buffer))


def _store(buffer: Tensor, tensor: Tensor) -> None:
    vectors = tensor.reshape(-1, buffer.shape[1])
    buffer[: vectors.shape[0]].copy_(vectors)


def _survey(
    model: Any, modules: Mapping[str, Any], device: torch.device, serving: Serving | None
) -> list[tuple[Point, torch.Size]]:
    """The shape at each point that one eager step passes exactly once."""
    passed: list[tuple[Point, torch.Size]] = []

    def note(point: Point, tensor: Tensor) -> None:
        passed.append((point, tensor.shape))

    step, _ = prepare_step(model, [_TOKENS], device, serving)
    points = [point for name in modules for point in (Point(name, "input"), Point(name, "output"))]
    handles = [_hook(modules[point.module], point, partial(note, point)) for point in points]
    with torch.compiler.set_stance("force_eager"):
        step(*step_inputs([Feed([0] * _TOKENS, 0, 0)] * _ROWS, device), _TOKENS, False)
    for handle in handles:
        handle.remove()
    times = Counter(point for point, _ in passed)
    return [(point, shape) for point, shape in passed if times[point] == 1]


def _hook(module: torch.nn.Module, point: Point, see: Callable[[Tensor], None]) -> Any:
    def see_first(tensor: Tensor | None) -> None:
        if tensor is not None:
            see(tensor)

    if point.what == "input":
        return hook_input(module, lambda arguments: see_first(input_tensors(arguments).get(MAIN)))
    return hook_output(module, lambda output: see_first(next(iter(outputs_of(output).values()), None)))


class ObservingRunner(ModelRunner):
    """Records the activations of the layers and the modules around them, or of all inside one `layer`."""

    def __init__(self, layer: str | None, nudge: bool, spec: RunSpec) -> None:
        super().__init__(spec)
        self._layer, self._nudged = layer, nudge

    def run(self, workload: Workload, guide: Guide | None) -> Observation:
        self.prepare_model(workload)
        with self._nudge() if self._nudged else nullcontext():
            return self._observe(workload, guide)

    def _observe(self, workload: Workload, guide: Guide | None) -> Observation:
        layer, self._layers = self._layer, decoder_layers(unwrapped(self.model))
        modules = self._outline() if layer is None else dict(self._layers[layer].named_modules(prefix=layer))
        traits = self.spec.mode.traits
        rows = max([*traits.buckets, *(len(batch.rows) for batch in workload.batches)])
        decoded, batches = rows * (traits.draft_length + 1), workload.batches
        scored = max([decoded, *(batch.prefill_tokens for batch in batches if batch.scored)])
        tokens = max(decoded, *(batch.prefill_tokens for batch in batches))
        if traits.serving:  # a step that verifies beside a chunk has logits for all its tokens
            tokens = max(tokens, most_tokens(workload, traits.serving))
            scored = tokens if traits.draft_length else scored
        self._taps = Taps(self.model, modules, scored, tokens, self.device, unscheduled(traits.serving))
        self._cached_layers = [name for name in self._layers if layer in (None, name)]
        self._seen: dict[Point, dict[tuple[int, int], Tensor]] = defaultdict(dict)
        trace = super().run(workload, guide)
        points = {point: _gather(self._seen[point]) for point in self._order() if self._seen[point]}
        return Observation(**vars(trace), points=points, layers=tuple(self._layers))

    def make_executor(self, layout: Layout, decode_width: int, *wraps: Wrap) -> Executor:
        executor = super().make_executor(layout, decode_width, *wraps)
        executor.prefill = partial(self._watched, executor, executor.prefill, None)  # type: ignore[method-assign]
        executor.chunks = partial(self._watched, executor, executor.chunks, None)  # type: ignore[method-assign]
        executor.score = partial(self._watched, executor, executor.score, None)  # type: ignore[method-assign]
        executor.decode = partial(self._watched, executor, executor.decode, decode_width)  # type: ignore[method-assign]
        return executor

    def _nudge(self) -> AbstractContextManager[Any]:
        """Perturb the embeddings by their last bit, to measure each module's rounding noise."""
        if (name := self.spec.case.quantization) and find_scheme(name).dynamic:
            return nudged(self.model, seed=0)

        def nudge(module: Any, arguments: Any, embedded: Tensor) -> Tensor:
            directions = (torch.arange(embedded.shape[-1], device=embedded.device) % 2 * 2 - 1).to(embedded)
            return torch.nextafter(embedded, directions * torch.inf)

        hook: AbstractContextManager[Any] = input_embeddings(self.model).register_forward_hook(nudge)
        return hook

    def _outline(self) -> dict[str, Any]:
        """The layers, and each module that neither holds them nor lies inside another such module."""
        holders = {
            name.rsplit(".", depth)[0] for name in self._layers for depth in range(1, name.count(".") + 1)
        }
        named = unwrapped(self.model).named_modules()
        return {n: m for n, m in named if n and n not in holders and n.rpartition(".")[0] in {"", *holders}}

    def _order(self) -> list[Point]:
        """The observed points in execution order, with a layer's cache entries just before its output."""
        order = list(self._taps.buffers)
        for name in self._cached_layers:
            if (output := Point(name, "output")) in order:
                order.insert(order.index(output), Point(name, "KV-cache entry"))
        return order

    def _watched(
        self, executor: Executor, run: Callable[..., Any], width: int | None, feeds: Sequence[Feed]
    ) -> Any:
        output = run(feeds)
        self._requests = executor.requests
        width = width or max(len(feed.tokens) for feed in feeds)
        scored = width if output[0].ndim == 3 and output[0].shape[1] > 1 else 1  # logits: all, or the last
        for point, buffer in self._taps.buffers.items():
            each = scored if point in self._taps.scored_only else width
            vectors = buffer[: len(feeds) * each].to("cpu", copy=True).view(len(feeds), each, -1)
            for feed, row in zip(feeds, vectors, strict=True):
                self._keep(point, feed, row[-len(feed.tokens) :])
        self._read_cache(executor, feeds)
        return output

    def _read_cache(self, executor: Executor, feeds: Sequence[Feed]) -> None:
        """Record each row's whole KV history, since a later step may have damaged an old entry."""
        cache = executor.cache
        for name, keys, values in zip(self._layers, cache.keys, cache.values, strict=False):
            for feed in feeds if name in self._cached_layers and keys is not None else ():
                cells = cache.cells_of(feed.slot, range(feed.start + len(feed.tokens)))
                entries = torch.cat([keys[cells].flatten(1), values[cells].flatten(1)], dim=1)
                self._keep(Point(name, "KV-cache entry"), feed, entries.float().cpu())

    def _keep(self, point: Point, feed: Feed, vectors: Tensor) -> None:
        """Store vectors by position, ending at the feed's last token. They replace any earlier ones."""
        request, end = self._requests[feed.slot], feed.start + len(feed.tokens)
        self._seen[point].update(((request, end - len(vectors) + i), v) for i, v in enumerate(vectors))


def _gather(vectors: dict[tuple[int, int], Tensor]) -> Seen:
    return Seen(np.array(list(vectors), dtype=np.int64), torch.stack(list(vectors.values())).numpy())
