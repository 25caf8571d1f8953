"""Calls a port's factory, and gives what it returns the runner of that shape."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from graphparity.base.dotted import resolve
from graphparity.base.registry import MINI_PREFIX
from graphparity.base.workload import Batch, Request, Workload
from graphparity.engine import engine_of
from graphparity.errors import UsageError
from graphparity.mode import Stage
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Guide, Path, Step, Trace
from graphparity.workers.serve import heartbeat, progress
from graphparity_modes.inprocess.host import context_of
from graphparity_modes.inprocess.readout import read_steps, sample
from graphparity_modes.inprocess.runner import ModelRunner
from graphparity_modes.machine import private
from graphparity_modes.models.decoder import is_decoder, require_decoder
from graphparity_modes.models.layers import text_config
from graphparity_modes.models.load import is_seeded, load_outline
from graphparity_modes.port.logits import as_logits
from graphparity_modes.port.part import Port
from graphparity_modes.port.scheduling import Scheduling
from graphparity_modes.watch.fallbacks import own_files
from graphparity_modes.watch.lines import LineCounter, note_unreached

_for_life = ExitStack()
_ROWS_AT_ONCE = 32


def port_of(spec: RunSpec) -> Port:
    port = engine_of(spec.mode)
    assert isinstance(port, Port)
    return port


def make_port(spec: RunSpec) -> Any:
    case = spec.case
    _for_life.enter_context(private.uncached_compilers())
    torch.set_grad_enabled(False)
    progress(f"loading {case.model} in {case.dtype}")
    try:
        return resolve(port_of(spec).factory)(case.model, case.dtype, case.device)
    except (OSError, ValueError) as error:
        if not is_seeded(case.model) or case.model not in str(error):
            raise
        raise UsageError(
            f"the port cannot load {case.model}, which has no files; save it with "
            f"`graphparity mini {case.model.removeprefix(MINI_PREFIX)} -o model`, and check ./model"
        ) from None


def open_port(spec: RunSpec) -> "DecoderRunner | _Outside":
    made, factory = make_port(spec), port_of(spec).factory
    is_engine = all(callable(getattr(made, name, None)) for name in ("add", "step"))
    if port_of(spec).traits.serving and not is_engine:
        raise UsageError(
            f"block and budget describe an engine with add and step, and {factory} gave none; leave them out"
        )
    if isinstance(made, nn.Module) and is_decoder(made):
        require_decoder(factory, made)
        return DecoderRunner(spec, made)
    if len(spec.mode.parts) > 1:
        raise UsageError(
            f"{spec.mode.parts[0].name} needs a decoder, and {factory} returned none; check the port alone"
        )
    if is_engine:
        return EngineRunner(spec, made)
    if not callable(made):
        raise UsageError(
            f"{factory} returned a {type(made).__name__}; return a function from token ids to logits, "
            "a decoder with allocate and forward, or an engine with add and step"
        )
    return FunctionRunner(spec, made)


class DecoderRunner(ModelRunner):
    def __init__(self, spec: RunSpec, decoder: nn.Module) -> None:
        self._decoder = decoder.eval().requires_grad_(False)
        super().__init__(spec)
        self.site.mark_always(port := port_of(spec))
        self.facts = replace(self.facts, engine=port.name)
        if not (spec.mode.at(Stage.STEP) or spec.mode.at(Stage.MODEL)):
            note_unreached(self.site, port.factory)

    def load(self, updated: bool = False) -> tuple[Any, Any, dict[str, Any]]:
        return self._decoder, load_outline(self.spec.case)[1], {}


class _Outside(AbstractContextManager["_Outside"]):
    """A port that runs by its own means. MODEL gives it only a tokenizer and its sizes."""

    def __init__(self, spec: RunSpec, made: Any) -> None:
        self._spec, self._made, self._port = spec, made, port_of(spec)
        model, self._tokenizer = load_outline(spec.case)
        provenance = {"dtype": self._port.precision or spec.case.dtype, "device": spec.case.device}
        self._facts = Facts(
            text_config(model).vocab_size, context_of(model), provenance=provenance, engine=self._port.name
        )

    def __exit__(self, *exception: object) -> None:
        getattr(self._made, "close", lambda: None)()

    def describe(self) -> Facts:
        return self._facts

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return [list(self._tokenizer.encode(prompt)) for prompt in prompts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self._tokenizer.decode(list(tokens)) for tokens in sequences]

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        requests: list[list[Step]] = []
        lines = LineCounter(own_files(self._port.factory))
        for index, (numbers, batch) in enumerate(workload.numbered()):
            progress(*workload.progress_at(index))
            with nullcontext() if private.graphs_compiled() else lines.counting():
                requests += self._run_batch(numbers, batch, guide)
        tokens = sorted(
            {step.token for steps in requests for step in steps if 0 <= step.token < self._facts.vocabulary}
        )
        texts = dict(zip(tokens, self.decode([[token] for token in tokens]), strict=True))
        return Trace.of(
            requests,
            forced=guide is not None and self._forces,
            texts=texts,
            notes=tuple(f"{self._port.factory} has {gap}" for gap in lines.gaps),
        )

    @property
    def _forces(self) -> bool:
        return True

    def _run_batch(self, numbers: range, batch: Batch, guide: Guide | None) -> list[list[Step]]:
        raise NotImplementedError


class FunctionRunner(_Outside):
    """One call scores a whole request, since its tokens are known beforehand."""

    def describe(self) -> Facts:
        return replace(self._facts, largest_batch=1, scores_prompts=True)

    def _run_batch(self, numbers: range, batch: Batch, guide: Guide | None) -> list[list[Step]]:
        if guide is None:
            return [self._decode_freely(request) for request in batch.requests]
        answers: dict[int, list[Step]] = {}
        for place, request in batch.rows.items():
            logits = self._logits([*request.prompt, *guide.tokens_of(numbers[place])[:-1]])
            for at in (at for at, carrier in enumerate(batch.carriers) if carrier == place):
                first, number = len(batch.requests[at].prompt) - 1, numbers[at]
                rows = [guide.row(number, step) for step in range(guide.length(number))]
                answers[at] = self._steps(logits[first : first + len(rows)], guide.probes[rows])
        return [answers[at] for at in range(len(numbers))]

    def _decode_freely(self, request: Request) -> list[Step]:
        steps: list[Step] = []
        while not (written := [step.token for step in steps]) or not request.ends_with(written):
            steps += self._steps(self._logits([*request.prompt, *written])[-1:], None)
        return steps

    def _steps(self, logits: Tensor, probes: Any) -> list[Step]:
        path, steps = Path(ran=(str(self._port),), rows=1), []
        for first in range(0, len(logits), _ROWS_AT_ONCE):
            own = slice(first, first + _ROWS_AT_ONCE)
            asked = None if probes is None else probes[own]
            steps += read_steps(logits[own], sample(logits[own]), self._spec.case.top_k, asked, path)
        return steps

    def _logits(self, tokens: list[int]) -> Tensor:
        heartbeat()
        answer = self._made(tokens)
        return as_logits(
            answer[0] if isinstance(answer, tuple) else answer, len(tokens), self._facts.vocabulary
        )


class EngineRunner(_Outside):
    def __init__(self, spec: RunSpec, made: Any) -> None:
        super().__init__(spec, made)
        self._scheduling = Scheduling(made, str(self._port), self._facts.vocabulary, spec.case.top_k)

    def describe(self) -> Facts:
        return replace(self._facts, forms_batches=True)

    @property
    def _forces(self) -> bool:
        return hasattr(self._made, "feed")

    def _run_batch(self, numbers: range, batch: Batch, guide: Guide | None) -> list[list[Step]]:
        return self._scheduling.run(numbers, batch, guide)
