"""Records and replays a model's golden file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from graphparity.base import __version__, registry
from graphparity.base.judgement import Finding
from graphparity.base.schema import digest_of, to_data
from graphparity.base.words import Progress, plural
from graphparity.base.workload import Workload
from graphparity.case import DEFAULTS, Case, Role, options_of
from graphparity.checks.greedy import run_check
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.flow.baseline import LiveBaseline, StoredBaseline, aimed_at, exactly
from graphparity.flow.memo import Memo, model_stamps, reference_key
from graphparity.flow.preflight import require_runnable
from graphparity.flow.side import Plan
from graphparity.golden.changes import changed_numbers, changed_provenance, changed_tokenizer, differences
from graphparity.golden.target import GoldenTarget, Stale
from graphparity.mode import Mode, Traits
from graphparity.results.check import OpenCheck, open_check
from graphparity.runner import Facts
from graphparity.stats.noise import fixed_tolerance
from graphparity.store.baseline import Recording, read_golden, stored_fields, write_trace
from graphparity.store.fields import Weights
from graphparity.trace import Guide
from graphparity.workers.worker import worker_for
from graphparity.workloads.build import Encode
from graphparity.workloads.shapes import aim

# Rounding here stays under a quarter of the smallest measured limit, which is 2 ** -22.
_DECIMALS, _FINEST_ROUNDED_ATOL = 7, 1e-5

_digest_weights: Callable[[Case], Weights | None] = registry.WEIGHTS_DIGEST


@dataclass(frozen=True)
class ModelTarget(GoldenTarget[Recording]):
    case: Case  # its modes shape the workload
    modes: tuple[Mode, ...]  # those that are compared with the file

    def read(self) -> Recording:
        return read_golden(self.path)

    def write(self, golden: Recording) -> None:
        fixed = fixed_tolerance(self.case)
        is_fine = fixed and min(fixed.atol, fixed.decode_atol) < _FINEST_ROUNDED_ATOL
        write_trace(self.path, golden, None if is_fine else _DECIMALS)

    def record(self, same_inputs: Recording | None, progress: Progress) -> Recording | OpenCheck:
        case = self.case
        # One file serves every mode, so its workload aims at the edges of them all.
        traits = Traits.merged([aim(mode.traits) for mode in case.modes])
        baseline = LiveBaseline(
            case, exactly(same_inputs.workload) if same_inputs else aimed_at(case, traits), progress
        )
        try:
            require_runnable(case, case.reference)
            recording = Recording.of(
                baseline.reference,
                baseline.tolerance,
                seed=case.seed,
                model=case.model,
                mode=str(case.reference),
            )
            weights = weights_of(case, progress)
        except CouldNotRun as failure:
            return self.blank().not_run(failure)
        provenance = {"graphparity": __version__, **recording.provenance}
        return replace(
            recording,
            name=self.name,
            dtype=baseline.reference.dtype_under(case),
            case=inputs_of(case),
            weights=weights,
            provenance=provenance,
        )

    def replay(self, golden: Recording, progress: Progress, memo: Memo) -> Iterator[OpenCheck]:
        today = inputs_of(self.case)
        stored = {name: to_data(DEFAULTS.get(name)) for name in today} | golden.case
        if stale := [f"the case changed: {change}" for change in differences(stored, today)]:
            raise Stale(*stale)
        key = [reference_key(self.case), model_stamps(self.case.model), digest_of(stored_fields(golden))]
        reference, stale = memo.once(key, partial(self._replay_reference, golden, progress))
        if stale:
            raise Stale(*stale)
        yield reference
        yield from (self._replay(golden, mode, progress) for mode in self.modes)

    def changes(self, old: Recording | None, new: Recording, drift: Sequence[Finding]) -> list[str]:
        if old:
            return changed_numbers(old, new) + changed_provenance(old.provenance, new.provenance)
        return [f"{plural(len(new.trace.tokens), 'step')} of {plural(len(new.workload.requests), 'request')}"]

    def blank(self) -> OpenCheck:
        return open_check(self.case, self.case.reference)

    def _replay_reference(self, golden: Recording, progress: Progress) -> tuple[OpenCheck, list[str]]:
        """Replay the reference, and list changes to its tokenizer and weights, which it must first fetch."""
        try:
            check, stale = self._replay(golden, self.case.reference, progress), []
        except Stale as error:
            check, stale = self.blank(), list(error.args)
        closed, was = check.close(), golden.weights
        try:
            now = None if closed.unavailable else weights_of(golden.vintage.applied(self.case), progress)
        except CouldNotRun as failure:
            return self.blank().not_run(failure) if closed.ok else check, stale
        if was and now and not was.same_as(now):  # with a digest unknown, the numbers decide
            stale.append(f"the weights changed: their digest was {was.digest}, and is {now.digest}")
        return check, stale

    def _replay(self, golden: Recording, mode: Mode, progress: Progress) -> OpenCheck:
        def with_same_tokenizer(plan: Plan) -> Plan:
            def checked(facts: Facts, encode: Encode) -> tuple[Workload, Guide | None]:
                if change := changed_tokenizer(golden, self.case, facts, encode):
                    raise Stale(change)
                return plan(facts, encode)

            return checked if mode == self.case.reference else plan

        try:
            require_runnable(self.case, mode)
        except Unavailable as lack:
            return open_check(self.case, mode).not_run(lack)
        case = golden.vintage.applied(self.case)
        baseline = StoredBaseline(golden.side("the golden file"), golden.measured, case)
        return run_check(case, mode, baseline, progress, amend=with_same_tokenizer)


def inputs_of(case: Case) -> dict[str, Any]:
    """What decides the stored numbers. The modes, the device and the environment are what is being tested."""
    kind = "exact" if case.exact else "fixed" if fixed_tolerance(case) else "measured"
    return {name: to_data(getattr(case, name)) for name in options_of(Role.STORED)} | {"tolerance": kind}


def weights_of(case: Case, progress: Progress) -> Weights | None:
    """The weights' digest, or None if they are not on this machine. Call it once the reference has run."""
    with worker_for(case, "the weights' digest", progress) as worker:
        return worker.call(_digest_weights, case)
