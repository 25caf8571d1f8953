"""Drives transformers' batching manager. It gives one log-probability a token, so a hook reads the logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from graphparity.base.judgement import Finding
from graphparity.base.serving import CHUNKED_PREFILL, PREFIX_CACHE, Event
from graphparity.base.workload import Workload
from graphparity.completions import bare_step
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Guide, Trace
from graphparity.workers.serve import heartbeat, progress
from graphparity_modes.engines.generate.part import sampling_config
from graphparity_modes.engines.generate_batch.part import GenerateBatch
from graphparity_modes.engines.passes import follow_pass
from graphparity_modes.inprocess import readout
from graphparity_modes.inprocess.cache import is_recurrent, layer_kinds
from graphparity_modes.inprocess.host import ModelHost
from graphparity_modes.inprocess.loop import PlainLoop
from graphparity_modes.inprocess.row import Row
from graphparity_modes.models.layers import require_transformers
from graphparity_modes.serve.narrator import Narrator
from graphparity_modes.serve.scheduler import Seat

_NO_END_TOKEN = -1
_FEATURES = {CHUNKED_PREFILL: Event.LATER_CHUNK, PREFIX_CACHE: Event.HIT}


class GenerateBatchRunner(ModelHost):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        require_transformers(self.model, "generate_batch")
        (part,) = spec.mode.parts
        assert isinstance(part, GenerateBatch)
        if is_recurrent(self.model.config):
            raise Unavailable("generate_batch keeps no recurrent state; check this model with serve")
        self._part, self._passes = part, 0
        self._narrator = Narrator(part.page_size, self.facts.windows, decode_width=1)
        self._seats: dict[str, Seat] = {}  # of the running batch, by the id that transformers knows
        self._coming: list[Seat] = []

    def describe(self) -> Facts:
        provenance = {self._part.name: f"(transformers {transformers.__version__})"}
        facts = super().describe()
        return replace(facts, provenance=facts.provenance | provenance, reloads_weights=False, samples=True)

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        self._loop, findings = PlainLoop(guide, self.spec.case.top_k), []
        rows = [Row(number, request, slot=0) for number, request in enumerate(workload.requests)]
        # Short of room it evicts every cached block, so by default the whole workload fits.
        needs = (self._part.serving.blocks_for(request.positions + 1) for request in workload.requests)
        room = sum(needs) * len(set(layer_kinds(self.model.config))) * 2
        settings = dict.fromkeys(request.sampling for request in workload.requests)
        for sampling in settings:  # a manager has one way to sample
            options = sampling_config(sampling) if sampling else {"do_sample": False}
            manager = self.model.continuous_batching_context_manager(
                generation_config=transformers.GenerationConfig(**options, eos_token_id=_NO_END_TOKEN),
                continuous_batching_config=self._part.config(room),
                timeout=5,
            )
            with manager as self._manager, self.model.register_forward_hook(self._after_pass):
                for index, (numbers, _) in enumerate(workload.numbered()):
                    progress(*workload.progress_at(index))
                    findings += self._serve(
                        [rows[n] for n in numbers if rows[n].request.sampling == sampling]
                    )
        seen = {event for row in rows for step in row.steps for event in step.path.events}
        features = {name: event in seen for name, event in _FEATURES.items()}
        return Trace.of(
            requests := [row.steps for row in rows],
            forced=guide is not None,
            tokens_only=any(settings),
            features={"continuous batching": self._passes > 0, **features},
            counts={self._part.name: {"passes": self._passes}},
            findings=tuple(findings),
            texts=self.texts(requests),
        )

    def _serve(self, rows: Sequence[Row]) -> list[Finding]:
        """Run a batch to its end. A failure is only logged there, so each answer is looked at."""
        self._coming, self._seats, self._began = sorted(map(Seat, rows), key=_arrival), {}, self._passes
        self._require_running()
        with self._manager.pause():  # or the thread would batch them as they happen to come
            self._admit()
        findings = []
        for _ in rows:
            while not (answer := self._manager.get_result(timeout=1)):
                self._require_running()
            if answer.error:
                raise CouldNotRun(f"generate_batch failed a request: {answer.error}")
            row = self._seats[answer.request_id].row
            if row.request.sampling:  # it drew them after our hook had run
                pairs = zip(answer.generated_tokens, row.steps, strict=False)
                row.steps = [bare_step(token, step.path) for token, step in pairs]
            elif list(answer.generated_tokens) != row.generated:
                told = f"its answer is {answer.generated_tokens}, though its logits chose {row.generated}"
                findings.append(Finding("emitted-token", told, row.number, place=f"request {row.number}"))
        return findings

    def _require_running(self) -> None:
        if not self._manager.is_running():
            raise CouldNotRun(f"generate_batch stopped: {self._manager.background_thread_status.fatal_error}")

    def _admit(self) -> None:
        running = any(not seat.row.ended for seat in self._seats.values())
        due = self._passes - self._began if running or not self._coming else _arrival(self._coming[0])
        while self._coming and _arrival(self._coming[0]) <= due:
            seat = self._coming.pop(0)
            seat.events += [Event.LATE_ARRIVAL] * running
            self._seats[name := f"request {seat.row.number}"], request = seat, seat.row.request
            ends = list(request.stop_ids) or _NO_END_TOKEN
            self._manager.add_request(list(request.prompt), name, request.steps, eos_token_id=ends)

    def _after_pass(self, module: Any, inputs: Any, output: Any) -> None:
        """Record each request's logits, and replace them with ones that choose the token to be fed."""
        heartbeat()
        scheduled = self._manager.batch_processor.inputs_and_outputs.requests_in_batch
        spans = {
            self._seats[each.state.request_id]: range(
                each.state.position_offset - each.query_length, each.state.position_offset
            )
            for each in scheduled
        }
        paths = follow_pass(self._narrator, spans, self._passes)
        for (seat, path), logits in zip(paths.items(), output.logits[0], strict=False):
            own = logits[None]
            self._loop.emit([seat.row], own, readout.sample(own), replace(path, ran=(str(self._part),)))
            if not seat.row.request.sampling:
                own.fill_(torch.finfo(own.dtype).min)[0, seat.row.generated[-1]] = 0
        self._passes += 1
        self._admit()


def _arrival(seat: Seat) -> int:
    return seat.row.request.arrives
