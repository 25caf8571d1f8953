"""torch.compile around a tensor function, with proof for each call that compiled code did the work."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from graphparity.base.dotted import resolve_function
from graphparity.errors import Unavailable, UsageError, first_line, unknown
from graphparity.stats.constants import MIN_COMPILED_SHARE
from graphparity.workers.serve import progress
from graphparity.workloads.shapes import compiles_lightly
from graphparity_modes.compile.ahead import CompileAhead, WarmUp, has_spare_core
from graphparity_modes.compile.evidence import (
    SKIPPED,
    doubt_recompile_limit,
    doubt_switches,
    doubting_suppressed_errors,
    replays_for,
)
from graphparity_modes.compile.settings import CompileSettings
from graphparity_modes.inprocess.site import Site, TensorFunction
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import has_compiler_graphs
from graphparity_modes.machine.group import is_joined
from graphparity_modes.machine.memory import without_collection


def find_backend(part: CompileSettings, device: str) -> Callable[..., Any]:
    backend: Any = part.backend
    if ":" in backend:
        # torch.compile hands mode and options on to a back end, as keywords.
        keywords = [name for name in ("mode", "options") if getattr(part, name) not in (None, {}, "default")]
        backend = resolve_function(backend, "graph_module", "inputs", keywords=keywords)
    elif backend not in private.backend_names():
        raise unknown("compile back end", backend, private.backend_names())
    try:
        configured = private.configured_backend(backend, part.mode, part.options, part.dynamic)
    except RuntimeError as error:
        reason = str(error).partition(", known options")[0].partition("\n")[0]
        raise UsageError(f"torch.compile refuses {part}: {reason}") from None
    if backend == "cudagraphs" and not has_compiler_graphs(torch.device(device)):
        raise Unavailable(f"the cudagraphs back end does nothing on {device}; use a CUDA device, or graph")
    if backend == "inductor" and device == "cpu" and not private.cpp_compiler_works():
        raise Unavailable("Inductor needs a C++ compiler and found none; install g++, or point CXX at one")
    return configured


class CompiledFunction:
    def __init__(self, part: CompileSettings, function: TensorFunction, site: Site) -> None:
        self._part, self._site, self._function = part, site, function
        self._shapes = Shapes(part, site)
        self._backend = find_backend(part, site.device.type)
        if in_parallel := part.backend == "inductor" and has_spare_core(site):
            self._backend = CompileAhead(self._backend, site)
        # Options may choose another C++ compiler, and they hold only inside the back end.
        self._warm_up = WarmUp(in_parallel and not part.options)
        self._weights = {id(weight) for weight in site.weights}
        self._graph_calls = 0
        self._weights_read: set[int] = set()
        self._breaks_before = private.graph_breaks()
        site.counts(part).update(backend=part.backend, graphs=0, graph_breaks=0)
        self._replays = replays_for(part, site)
        # A model has a worker to itself. An op is checked in its caller's process, which must not change.
        self._owns_process = bool(site.weights)
        if self._owns_process:
            private.raise_recompile_limit()
        self._compiled = torch.compile(
            function, backend=self._compile_graph, dynamic=part.dynamic, fullgraph=part.fullgraph
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._shapes.is_left_eager(args):
            self._site.excuse(self._part)
            return self._function(*args, **kwargs)
        self._graph_calls, self._weights_read = 0, set()
        # Tracing makes millions of objects that live on, and collecting them frees nothing.
        with (
            without_collection(),
            self._warm_up.around_call(),
            self._shapes.hinting(args, self._site.counts(self._part)["graphs"]),
            doubting_suppressed_errors(self._site),
        ):
            output = self._replays.call(self._compiled, args, kwargs)
        self._account()
        return output

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        counts = self._site.counts(self._part)
        progress("compiling graph", str(counts["graphs"] + 1))
        # With Inductor's freezing on, weights are attributes of the graph and not its inputs.
        held = {id(weight) for weight in graph.parameters()}
        self._warm_up.before_inductor()
        try:
            with self._same_on_every_rank():
                compiled = self._backend(graph, inputs)
        except Exception as error:
            if not private.is_dynamo_signal(error):
                self._site.doubt(f"the back end failed, so a graph fell back to eager: {first_line(error)}")
            raise
        counts["graphs"] += 1
        if cached := private.graphs_from_cache():
            counts["cached_graphs"] = cached
        if self._owns_process:
            gc.freeze()

        def run_graph(*arguments: Any) -> Any:
            self._graph_calls += 1
            read = self._weights.intersection([*held, *map(id, arguments)])
            self._weights_read |= read
            return self._replays.run_graph(compiled, arguments, bool(read))

        return run_graph

    def _same_on_every_rank(self) -> AbstractContextManager[Any]:
        """Ranks that time their kernels may choose different ones. Autotuning that was asked for stays."""
        tunes = "autotune" in f"{self._part.mode} {list(self._part.options)}"
        if tunes or not is_joined() or self._site.device.type == "cpu":
            return nullcontext()
        return private.inductor_settings(None, {"deterministic": True})

    def _account(self) -> None:
        site, counts = self._site, self._site.counts(self._part)
        counts["graph_breaks"] = private.graph_breaks() - self._breaks_before
        share = len(self._weights_read) / len(self._weights) if self._weights else 1.0
        doubt_recompile_limit(site)
        if private.skipped_cuda_graphs() and has_compiler_graphs(site.device):
            site.doubt(SKIPPED)
        if not self._graph_calls:
            doubt_switches(site)
            return
        if share < 1:
            counts["weights_in_graphs"] = min(round(share, 2), counts.get("weights_in_graphs", 1.0))
        if share >= MIN_COMPILED_SHARE:
            self._replays.mark()
        else:
            site.doubt(
                f"compiled graphs read only {share:.0%} of the weights; the rest of the model ran eagerly"
            )


class Shapes:
    """For a model's step. Its first graphs stay static, as a user's own would be."""

    def __init__(self, part: CompileSettings, site: Site) -> None:
        automatic = part.dynamic is None
        self._spans_vary = automatic and bool(site.tensors and site.tensors.spans_vary)
        self._light = automatic and bool(site.spec and site.spec.twin and compiles_lightly(site.spec.case))
        self._has_had_rows = False
        if self._light:
            site.note("as a twin it compiles only steps of several rows (--effort thorough compiles all)")

    def is_left_eager(self, arguments: tuple[Any, ...]) -> bool:
        """A batch of one row needs graphs of its own. A twin leaves those to the check that it repeats."""
        return self._light and len(arguments[0]) == 1

    def hinting(self, arguments: tuple[Any, ...], graphs: int) -> AbstractContextManager[Any]:
        self._has_had_rows |= self._spans_vary and len(arguments[0]) > 1
        names = ("tokens", "positions", "slots", "span") if self._light else ("span",)
        if not (self._light or (self._has_had_rows and graphs)):
            return nullcontext()
        config: Any = torch.compiler.config
        sources = ",".join([*filter(None, [config.dynamic_sources]), *(f"L['{name}']" for name in names)])
        hint: AbstractContextManager[Any] = config.patch(dynamic_sources=sources)
        return hint
