"""Proof that a patch took effect: the first steps of a few batches differ from the stock model's."""

import functools
import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from graphparity.base.dotted import is_installed
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.words import first_few, plural
from graphparity.base.workload import Batch, Request, Workload
from graphparity.flow.own_code import has_loaded_own_code
from graphparity.judges.casts import HALF_CASTS
from graphparity.mode import Mode, Part, Stage
from graphparity.stats.constants import FINEST_WARM_UP_BIT, WARM_UP_ROUNDINGS
from graphparity.workers.serve import heartbeat
from graphparity.workloads.shapes import WHOLE_BLOCKS, scores_in_step_parts
from graphparity_modes.inprocess.cache import EXACT_SPAN
from graphparity_modes.inprocess.executor import Layout, Spans
from graphparity_modes.inprocess.paging import make_cache, unscheduled
from graphparity_modes.inprocess.row import Feed
from graphparity_modes.inprocess.site import Site
from graphparity_modes.inprocess.step import forward_parameters, make_step, prepare_step, step_inputs
from graphparity_modes.machine import private
from graphparity_modes.machine.forks import in_fork, stop_openmp_threads
from graphparity_modes.machine.group import is_joined
from graphparity_modes.machine.memory import free_bytes
from graphparity_modes.triton_kernels.launches import intercept_launches
from graphparity_modes.triton_kernels.log import LaunchLog
from graphparity_modes.watch.fallbacks import Caught, Fallbacks
from graphparity_modes.watch.work import WHOLE_MODEL, Activity, Work

_WARM_UP_TOKENS = 6

_SHOWN_MODULES = 4


@dataclass(frozen=True)
class Sight:
    """What was seen of one step."""

    numbers: str  # a digest of its logits
    launches: int
    work: dict[str, Work]  # by module
    caught: tuple[Caught, ...]  # by the patch's own code


@dataclass(frozen=True)
class Steadiness:
    repeatable: bool
    settled: bool  # its very first step, which no check ever compares, was no different beyond rounding


@dataclass
class Differences:
    """How the patched model's steps differ from the stock model's."""

    kinds: dict[str, None] = field(default_factory=dict)  # an ordered set
    phases: dict[str, bool] = field(default_factory=dict)  # whether each showed a difference
    modules: dict[str, bool] = field(default_factory=dict)  # the same for each that runs other Python
    casts: dict[tuple[str, str], str] = field(default_factory=dict)  # new ones: by module and dtype, the line
    caught: list[tuple[Caught, ...]] = field(default_factory=list)  # by step
    launched: bool = False  # a Triton kernel, or a function of an extension that its code names

    @property
    def everywhere(self) -> bool:
        return bool(self.kinds) and all(self.phases.values()) and all(self.modules.values())

    def add(self, phase: str, before: Sight, after: Sight) -> None:
        # Work may vanish from other modules too, as when the stock run filled one of their caches.
        patched = {
            name: work.added_to(old) or work.took_from(old)
            for name, work in after.work.items()
            if (old := before.work.get(name)) and work.functions - old.functions
        }
        whole = after.work[WHOLE_MODEL].added_to(before.work[WHOLE_MODEL])
        kinds = {
            "computing ops": whole or any(patched.values()),
            "kernel launches": after.launches != before.launches,
        }
        self.kinds |= dict.fromkeys(kind for kind, differs in kinds.items() if differs)
        self.phases[phase] = self.phases.get(phase, False) or any(kinds.values())
        for name, work in after.work.items():
            for dtype in sorted(work.casts.keys() - before.work.get(name, Work()).casts.keys()):
                self.casts.setdefault((name, dtype), work.casts[dtype])
        for name in patched.keys() - {WHOLE_MODEL}:
            self.modules[name] = (
                self.modules.get(name, False)
                or patched[name]
                or after.work[name].launches != before.work[name].launches
            )


class StepWatcher:
    """Shows the model each step as the mode will, so that a wrapper chooses as it will in compared steps."""

    def __init__(self, site: Site, workload: Workload, context: int, fallbacks: Fallbacks) -> None:
        self._site, self._workload, self.fallbacks = site, workload, fallbacks
        self._mode = site.spec.mode if site.spec else Mode()
        self._traced, self._serving = bool(self._mode.at(Stage.STEP)), self._mode.traits.serving
        # Prompts that are scored outside the compiler say nothing of what runs inside it.
        self._scores_count = not self._traced or bool(site.spec and scores_in_step_parts(site.spec.case))
        spans = Layout.of(workload, context).spans
        self._spans = Spans(self._mode, max(spans))
        self._span_of = dict(zip(workload.batches, spans, strict=True))

    @property
    def sample(self) -> list[Batch]:
        """The smallest batch, and those for which a kernel is likeliest to have another path."""
        batches = sorted(
            (batch for batch in self._workload.batches if not batch.scored),
            key=lambda batch: batch.prefill_tokens,
        )
        usual = [batch for batch in batches if batch.width > 1]
        chosen = [
            *usual[:1],
            *batches[:1],
            *[batch for batch in usual if len({len(r.prompt) for r in batch.requests}) > 1][:1],
            *sorted(batches, key=lambda batch: len(batch.requests))[-1:],
            *[batch for batch in batches if batch.width % WHOLE_BLOCKS == 0][:1],
            *[batch for batch in self._workload.batches if batch.scored and self._scores_count][:1],
            *sorted(batches, key=lambda batch: batch.width)[-1:],
        ]
        return list(dict.fromkeys(chosen))

    def warm_up(self, model: Any) -> Steadiness:
        """Run one short request a few times, which also gets lazy imports and caches out of the way."""
        prompt = self._workload.requests[0].prompt[:_WARM_UP_TOKENS]
        batch = Batch((Request(prompt, min(2, self._workload.requests[0].steps)),))

        cache = make_cache(model, [len(prompt) + 1], self._site.device, unscheduled(self._serving))
        step = make_step(model, cache, forward_parameters(model))

        def run() -> Tensor:
            feeds = (step_inputs(feeds, self._site.device) for feeds in _feeds(batch).values())
            return torch.cat([step(*inputs, EXACT_SPAN, False) for inputs in feeds]).nan_to_num()

        # This run allocates the cache, and is the one in which a wrapper looks for its kernel.
        with torch.compiler.set_stance("force_eager"), self.fallbacks.watching():
            first = run()
        second, last = run(), run()
        dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        rounding = (
            WARM_UP_ROUNDINGS * max(torch.finfo(dtype).eps, FINEST_WARM_UP_BIT) * last.amax(-1).abs().max()
        )
        return Steadiness(torch.equal(second, last), bool((first - last).abs().max() <= rounding))

    def watch(self, model: Any, batch: Batch) -> dict[str, Sight]:
        """What the batch's prefill does, and its first decode step."""
        return dict(self._watch(model, batch))

    def _watch(self, model: Any, batch: Batch) -> Iterator[tuple[str, Sight]]:
        device, span = self._site.device, self._span_of[batch]
        capacities = [len(request.prompt) + 1 for request in batch.rows.values()]
        step, cache = prepare_step(model, capacities, device, unscheduled(self._serving))
        for phase, feeds in (
            _served(batch, self._serving.budget) if self._serving else _feeds(batch)
        ).items():
            heartbeat()
            shown = self._spans.decode(span, len(feeds)) if phase == "decode" else self._spans.prefill(span)
            width = self._mode.traits.draft_length + 1 if phase == "decode" else 0
            inputs, launches = step_inputs(feeds, device, width), LaunchLog()
            activity = Activity(model, launches)
            with (
                private.claiming_to_compile() if self._traced else nullcontext(),
                intercept_launches(launches),
                activity.watching(),
                self.fallbacks.watching(names=True) as caught,
            ):
                logits = step(*inputs, shown, batch.scored or width > 1)
            work = activity.by_module([logits, *cache.tensors])
            yield phase, Sight(_digest(logits), launches.finished, work, tuple(caught))


@contextmanager
def leaving_no_cache(model: Any) -> Iterator[None]:
    """Undo what probes keep on the stock modules. A rotary table built now would hide a patch of its code."""
    tables = [table for module in model.modules() for table in (vars(module), private.buffers_of(module))]
    kept = list(map(dict, tables))
    yield
    for table, content in zip(tables, kept, strict=True):
        table.clear()
        table.update(content)


def _feeds(batch: Batch) -> dict[str, Sequence[Feed]]:
    """The batch's first two steps. Any token does for the second, so each prompt's last is fed again."""
    rows = list(enumerate(batch.rows.values()))
    steps = {
        "prefill": [Feed(request.prompt, 0, slot) for slot, request in rows],
        "decode": [Feed(r.prompt[-1:], len(r.prompt), slot) for slot, r in rows if r.steps > 1],
    }
    return {phase: feeds for phase, feeds in steps.items() if feeds}


def _served(batch: Batch, budget: int) -> dict[str, Sequence[Feed]]:
    """Likewise within a scheduler's budget, with a second chunk of each prompt that is cut."""
    requests = list(batch.rows.values())[:budget]
    size = budget // len(requests)
    cut = Batch(tuple(replace(request, prompt=request.prompt[:size]) for request in requests))
    later = [
        Feed(r.prompt[size : 2 * size], size, slot) for slot, r in enumerate(requests) if r.prompt[size:]
    ]
    return _feeds(cut) | ({"a second chunk": later} if later else {})


def _digest(logits: Tensor) -> str:
    return hashlib.sha256(logits.cpu().double().nan_to_num().contiguous().numpy().data).hexdigest()


def _can_fork(site: Site, model: Any) -> bool:
    """A driver, a process group or a thread of the user's would not survive. A patch may copy each weight."""
    is_plain = sys.platform == "linux" and site.device.type == "cpu" and not is_joined()
    fits = 2 * sum(weight.nbytes for weight in model.parameters()) < (free_bytes(site.device) or 0)
    return is_plain and fits and not has_loaded_own_code() and stop_openmp_threads()


class StockSteps:
    """What the stock model does on a sample of the workload, for the patched one to be compared with."""

    def __init__(
        self, part: Part, target: str, site: Site, probe: StepWatcher, model: Any, repeatable: bool
    ) -> None:
        self._part, self._target, self._site, self._probe = part, target, site, probe
        self._repeatable = repeatable
        # The first batch is usually proof enough, and the widest costs many times as much. The patch may
        # change any class, so the others can wait only in a fork.
        watch, can_wait = functools.partial(probe.watch, model), _can_fork(site, model)
        later = in_fork(watch) if can_wait else watch
        seen = {batch: watch(batch) for batch in probe.sample[: 1 if can_wait else None]}
        self._stock = functools.cache(lambda batch: seen.get(batch) or later(batch))
        probe.fallbacks.missing.clear()  # those are a factory's, or an earlier patch's
        self._stock_kernels = set(probe.fallbacks.kernels)

    def require_difference(self, model: Any) -> None:
        found = self._compare(model)
        self.report(", ".join(found.kinds) or "nothing")
        if not found.kinds:
            self._site.doubt(
                f"{self._part} changed nothing: steps have the same computing ops, kernel launches and "
                'numbers as before, as when a kernel falls back; name the kernel with proof="pkg:kernel", '
                "or add waive_evidence=True"
            )
            return
        for phase in (phase for phase, differs in found.phases.items() if not differs):
            self._site.note(f"{self._target} showed no difference in {phase}")
        self._name_idle(found)
        if sign := self._fallback(found):
            self._site.doubt(
                f"{self._part} may have fallen back, since {sign}; mend that, or name the kernel that must "
                'run with proof="pkg:kernel"'
            )
        elif caught := next(chain.from_iterable(found.caught), None):
            self._site.note(f"in some steps, {self._target} caught {caught}")

    def name_casts(self, model: Any) -> None:
        self._compare(model)

    def _fallback(self, found: Differences) -> str | None:
        # A library tries many optional packages as it loads, so there a kernel that ran is enough.
        missing = [x for x in self._probe.fallbacks.missing if not (found.launched and is_installed(x.file))]
        if missing or (all(found.caught) and not found.launched):
            return f"its code caught {(missing or found.caught[0])[0]}"
        if self._named_kernels and not found.launched:
            names = first_few(sorted(self._named_kernels), _SHOWN_MODULES)
            return f"its code names {names}, and launched no kernel"
        return None

    @property
    def _named_kernels(self) -> set[str]:
        return self._probe.fallbacks.kernels - self._stock_kernels

    def name_idle_modules(self, model: Any) -> None:
        """Beside a named kernel. If no module differs, that kernel has the stock ops, and none stands out."""
        if any((found := self._compare(model)).modules.values()):
            self._name_idle(found)

    def report(self, change: str) -> None:
        self._site.counts(self._part).setdefault("changed", []).append(f"{change} ({self._target})")

    def _compare(self, model: Any) -> Differences:
        found = Differences()
        for batch in self._probe.sample:
            if not found.everywhere or self._fallback(found):
                self._compare_batch(model, batch, found)
        self._name_cast(found)
        return found

    def _compare_batch(self, model: Any, batch: Batch, found: Differences) -> None:
        again = functools.cache(lambda: self._probe.watch(model, batch))
        for phase, after in self._probe.watch(model, batch).items():
            before = self._stock(batch)[phase]
            found.add(phase, before, after)
            differ = self._repeatable and after.numbers != before.numbers
            # As the only proof they must repeat: on large inputs, some kernels add in any order.
            if differ and (found.phases[phase] or again()[phase].numbers == after.numbers):
                found.kinds["numbers"], found.phases[phase] = None, True
            found.caught.append(tuple(each for each in after.caught if each not in before.caught))
            called = (name for work in after.work.values() for name in work.functions)
            found.launched |= after.launches > before.launches or not self._named_kernels.isdisjoint(called)

    def _name_cast(self, found: Differences) -> None:
        if found.casts and self._site.spec and self._site.spec.case.dtype == FULL_PRECISION:
            ((module, dtype), line), *others = found.casts.items()
            more = f", and in {plural(len(others), 'more place')}" * bool(others)
            self._site.counts(self._part).setdefault(HALF_CASTS, {}).update(sorted(found.casts, reverse=True))
            where = f"to {dtype} in {module or 'the model'} ({line}){more}"
            self._site.note(f"it casts to half precision where the stock model does not: {where}")

    def _name_idle(self, found: Differences) -> None:
        if not (idle := sorted(name for name, differs in found.modules.items() if not differs)):
            return
        self._site.counts(self._part).setdefault("unchanged_modules", []).extend(idle)
        self._site.note(
            f"of the {plural(len(found.modules), 'module')} that {self._target} patched, these ran the "
            f"same ops as the stock model, as a fallback would too: {first_few(idle, _SHOWN_MODULES)}"
        )
