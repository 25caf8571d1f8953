"""The runner of every in-process mode: applies the mode's parts stage by stage, then runs the batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from graphparity.base.inputs import ADAPTERS, CONVERSATIONS, IMAGES
from graphparity.base.sampling import EXTRAS, SEED
from graphparity.base.workload import Workload
from graphparity.errors import CouldNotRun, Unavailable, first_line
from graphparity.mode import Stage
from graphparity.runner import RunSpec
from graphparity.trace import Experts, Guide, Routes, Step, Trace, emitted_in
from graphparity.workers.serve import progress
from graphparity_modes.inprocess.cache import is_recurrent
from graphparity_modes.inprocess.executor import Executor, Layout, Wrap
from graphparity_modes.inprocess.host import ModelHost, drops_soft_cap, needing_whole_model
from graphparity_modes.inprocess.loop import BatchByBatch, PlainLoop, Sampler
from graphparity_modes.inprocess.lora import AdapterBank
from graphparity_modes.inprocess.row import Row
from graphparity_modes.inprocess.site import Site
from graphparity_modes.models.layers import text_config
from graphparity_modes.models.placement import waiting_places

_FIX = "have the patch take them in a load_state_dict pre-hook, or drop --update-weights"


class ModelRunner(ModelHost):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self.site = Site(self.device, spec)
        if self.quantized:
            self.site.log.counts["quantization"] = self.quantized
        if not spec.mode.parts:  # even if a factory compiled its model
            torch.compiler.set_stance("force_eager")
        config = text_config(self.model)
        if drops_soft_cap(self.model):
            self.site.note(
                "the factory chose sdpa attention, which drops this model's soft cap on both sides"
            )
        if places := " and ".join(waiting_places(self.model)):
            self._refuse_or_note(places)
        abilities = {
            CONVERSATIONS: True,
            ADAPTERS: not (self.facts.own_cache or spec.mode.at(Stage.LAUNCH)),
            IMAGES: self.facts.image_forms,
            **dict.fromkeys(EXTRAS, True),
            SEED: not spec.mode.at(Stage.LOOP),
        }
        self.facts = replace(
            self.facts,
            scores_prompts=True,
            samples=True,
            recurrent=is_recurrent(config),
            abilities=tuple(name for name, has in abilities.items() if has),
        )
        self._stock = self.model
        self._weights: dict[bool, dict[str, Any]] = {}  # by `Batch.updated`

    def _refuse_or_note(self, places: str) -> None:
        if whole := needing_whole_model(self.spec.mode):
            raise Unavailable(
                f"the model does not fit {self.device}, and {whole.name} needs it there in this mode; "
                "add +tp(size=N) to a mode with no patch or quantization, or check mini:MODEL"
            )
        self.site.note(f"the model does not fit {self.device}, so some layers lay on {places}")

    def prepare_model(self, workload: Workload) -> None:
        """Apply the parts that change the model. They wait for the workload, on which a patch is proved."""
        self.site = replace(self.site, workload=workload)
        mode = self.spec.mode
        # Before any patch, which may change how a model is built.
        switches = (
            updated for updated, _ in groupby([False, *(batch.updated for batch in workload.batches)])
        )
        self._weights = {updated: self._fresh_weights(updated) for updated in sorted(set(list(switches)[1:]))}
        names = list(dict.fromkeys((*workload.adapters, *self.spec.case.adapter_names)))
        if names and ADAPTERS in self.facts.abilities:
            at_once = (len({r.inputs.adapter for r in batch.requests} - {None}) for batch in workload.batches)
            AdapterBank(self.model, names, max(at_once))
        watched = self.spec.role == "reference" and mode.at(Stage.MODEL)
        before = _stored_kinds(self.model) if watched else None
        for part in mode.at(Stage.MODEL):  # a patch sees whole weights
            self.model = part.apply(self.model, self.site)
        self.facts = replace(
            self.facts, changed_weights=bool(watched) and _stored_kinds(self.model) != before
        )
        for part in mode.at(Stage.LAUNCH):
            self.model = part.apply(self.model, self.site)

    def _fresh_weights(self, updated: bool) -> dict[str, Any]:
        model = self.load(updated)[0]
        for part in self.spec.mode.at(Stage.LAUNCH):
            model = part.apply(model, Site(self.device, self.spec))
        return {name: weight.cpu() for name, weight in model.state_dict().items()}

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        if self.site.workload is None:
            self.prepare_model(workload)
        loop = PlainLoop(guide, self.spec.case.top_k)
        for part in self.spec.mode.at(Stage.LOOP):
            loop = part.apply(loop, self.site)
        loop.sampler = Sampler(self.spec.case.seed)
        schedule = BatchByBatch(self.facts)
        for part in self.spec.mode.at(Stage.SCHEDULE):
            schedule = part.apply(schedule, self.site)
        layout = Layout.of(workload, self.facts.context)
        loop.begin(self, layout)
        layout = schedule.lay_out(layout, workload)
        executor = self.make_executor(layout, loop.decode_width)
        requests: list[list[Step]] = []
        routes: list[Experts | None] = []
        forced, until, updated = guide is not None and loop.forces, self.spec.until, False
        for index, (numbers, batch) in enumerate(workload.numbered(None if guide else emitted_in(requests))):
            if index and until and until(Trace.of(requests, forced=forced, **_so_far(routes, workload))):
                break
            progress(*workload.progress_at(index))
            if batch.updated != updated:
                load_in_place(self.model, self._stock, self._weights[updated := batch.updated])
                schedule.forget()
                executor.inputs.forget()
            if batch.reload_weights:
                reload_weights(self.model)
            executor.span = layout.spans[index]
            slots = dict(zip(batch.rows, layout.slots[index], strict=True))
            rows = list(map(Row, numbers, batch.requests, (slots[place] for place in batch.carriers)))
            executor.requests = {slot: numbers[place] for place, slot in slots.items()}
            schedule.run(executor, loop, batch, rows)
            requests += [row.steps for row in rows]
            routes += [executor.routes.of_slot(row.slot, len(row.tokens) - 1) for row in rows]
        else:
            loop.finish()
        executor.routes.end()  # or a patch's proof would take the copies for the patch's own work
        return replace(self.trace(requests, forced), **_so_far(routes, workload))

    def make_executor(self, layout: Layout, decode_width: int, *wraps: Wrap) -> Executor:
        return Executor(self.model, self.spec.mode, self.site, layout, decode_width, *wraps)

    def trace(self, requests: Sequence[Sequence[Step]], forced: bool) -> Trace:
        log = self.site.log
        log.close()
        return Trace.of(
            requests,
            forced=forced,
            counts=log.counts,
            doubts=tuple(log.doubts),
            notes=tuple(log.notes),
            texts=self.texts(requests),
        )


def _stored_kinds(model: Any) -> set[tuple[type, torch.dtype]]:
    """A quantizer adds to these. A patch that only fuses or moves weights does not."""
    return {(type(each), each.dtype) for each in model.state_dict().values() if getattr(each, "ndim", 0) > 1}


def _so_far(routes: Sequence[Experts | None], workload: Workload) -> dict[str, Any]:
    """The fields of a trace that depend on how many requests have run."""
    read = [experts for experts in routes if experts is not None]
    return {
        "routes": Routes.of(read) if len(read) == len(routes) else None,
        "stopped_early": len(routes) < len(workload.requests),
    }


def reload_weights(model: Any) -> None:
    """The same weights again, so no right answer changes."""
    model.load_state_dict(model.state_dict(), strict=False)


def load_in_place(model: Any, stock: Any, weights: Mapping[str, Any]) -> None:
    """Load weights by their stock names, into the stock model if a patch has only wrapped that."""
    target = stock if any(module is stock for module in model.modules()) else model
    try:
        strays = target.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        reason = first_line(RuntimeError(str(error).partition("\n")[2].strip() or error))
        raise CouldNotRun(f"the updated weights do not load ({reason}); {_FIX}") from None
    if strays:
        raise CouldNotRun(f"the model has no place for the updated {strays[0]}; {_FIX}")
