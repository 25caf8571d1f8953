"""One graph for each batch-size bucket: static buffers, padding, replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from graphparity.mode import Part
from graphparity.workers.serve import progress
from graphparity_modes.graph.recorders import recorder_for
from graphparity_modes.inprocess.site import Marks, Site, TensorFunction


@dataclass(frozen=True)
class Captured:
    inputs: tuple[Any, ...]  # the static buffers, among the arguments that are frozen
    padding: tuple[Any, ...]
    output: torch.Tensor
    replay: Callable[[], None]
    marks: Marks  # the parts that are inside the recording


class BucketedGraphs:
    """Wraps a function whose tensor arguments and output all have the batch as their first dimension."""

    def __init__(self, part: Part, function: TensorFunction, site: Site) -> None:
        self._part, self._function, self._site = part, function, site
        self._buckets = part.traits.buckets
        self._recorder = recorder_for(site.device)
        self._counts = site.counts(part)
        self._counts.update(recorder=self._recorder.name, captures=0)
        self._counts.update(
            replays=dict.fromkeys(map(str, self._buckets), 0), padded=0, eager_above_largest=0
        )
        assert site.tensors, "only a model's step has a batch to pad"
        # Largest first, so that the others reuse its memory.
        self._graphs = {
            size: self._capture(size, site.tensors.padding_row) for size in reversed(self._buckets)
        }

    def __call__(self, *arguments: Any) -> Any:
        rows = len(arguments[0])
        bucket = next((size for size in self._buckets if size >= rows), None)
        if bucket is None:
            self._counts["eager_above_largest"] += 1
            self._site.excuse(self._part)
            return self._function(*arguments)
        graph = self._graphs[bucket]
        self.fill(graph, arguments, rows)
        graph.replay()
        self._counts["replays"][str(bucket)] += 1
        self._counts["padded"] += rows < bucket
        self._site.log.marks.ran |= graph.marks.ran
        self._site.log.marks.excused |= graph.marks.excused
        self._site.log.marks.padded_to = bucket
        self._site.mark(self._part)
        return self.read(graph, rows)

    def fill(self, graph: Captured, arguments: tuple[Any, ...], rows: int) -> None:
        for buffer, value, padding in zip(graph.inputs, arguments, graph.padding, strict=True):
            if isinstance(buffer, torch.Tensor):
                buffer[:rows] = value
                buffer[rows:] = padding

    def read(self, graph: Captured, rows: int) -> torch.Tensor:
        return graph.output[:rows].clone()  # the next replay overwrites it

    def _capture(self, bucket: int, padding: tuple[Any, ...]) -> Captured:
        progress("capturing a batch of", str(bucket))
        # Copies, since a compiler would make another graph for a view.
        inputs = tuple(torch.cat([x] * bucket) if isinstance(x, torch.Tensor) else x for x in padding)
        with self._site.step():
            self._recorder.warm_up(lambda: self._function(*inputs))
        with self._site.step() as marks:
            output, replay = self._recorder.capture(lambda: self._function(*inputs))
        self._counts["captures"] += 1
        return Captured(inputs, padding, output, replay, marks)
