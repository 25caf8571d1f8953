"""Records and replays a model's golden file, and describes what has changed since it was written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphparity.base.case import FULL_PRECISION, Case
from graphparity.base.check import Check, Finding
from graphparity.base.errors import CouldNotRun, Unavailable
from graphparity.base.mode import Mode, canonical
from graphparity.base.part import Traits
from graphparity.base.rule_number import RULE, under_rule
from graphparity.base.runner import Facts
from graphparity.base.schema import to_data
from graphparity.base.text import plural
from graphparity.base.trace import Guide
from graphparity.base.workload import Workload
from graphparity.flow.baseline import LiveBaseline, aimed_at, exactly
from graphparity.flow.judge import blank_check
from graphparity.flow.memo import Memo, reference_key
from graphparity.flow.preflight import preflight
from graphparity.flow.run import run_check
from graphparity.flow.side import Plan
from graphparity.golden.changes import changed_provenance, differences
from graphparity.golden.file import read_golden, write_golden
from graphparity.golden.record import Golden, Weights, as_baseline, by_request, golden_of, inputs_of, weigh
from graphparity.golden.target import Stale, Target
from graphparity.golden.tokenizer import changed_tokenizer
from graphparity.rule.noise import gap
from graphparity.workers.worker import Progress
from graphparity.workloads.build import Encode
from graphparity.workloads.shapes import aim


@dataclass(frozen=True)
class ModelTarget(Target[Golden]):
    case: Case  # its modes shape the workload
    modes: tuple[Mode, ...]  # those that are compared with the file
    upgrade_flag: str = "--upgrade"

    def read(self) -> Golden:
        return read_golden(self.path)

    def write(self, golden: Golden) -> None:
        write_golden(self.path, golden)

    def record(self, same_inputs: Golden | None, progress: Progress) -> Golden | Check:
        case = self.case
        # One file serves every mode, so its workload aims at the edges of them all.
        traits = Traits.merged([aim(mode.traits) for mode in case.modes])
        baseline = LiveBaseline(
            case, exactly(same_inputs.workload) if same_inputs else aimed_at(case, traits), progress
        )
        try:
            preflight(case, case.reference)
            return golden_of(self.name, case, baseline.reference, baseline.tolerance, weigh(case, progress))
        except CouldNotRun as failure:
            return self.blank().not_run(failure)

    def replay(self, golden: Golden, progress: Progress, memo: Memo) -> Iterator[Check]:
        if stale := changed_inputs(golden, self.case):
            raise Stale(*stale)
        key = [reference_key(self.case), to_data(golden)]
        reference, stale = memo.once(key, partial(self._replay_reference, golden, progress))
        if stale:
            raise Stale(*stale)
        yield reference
        yield from (self._replay(golden, mode, progress) for mode in self.modes)

    def changes(self, old: Golden | None, new: Golden, drift: Sequence[Finding]) -> list[str]:
        if old:
            return changed_numbers(old, new) + changed_provenance(old.provenance, new.provenance)
        return [f"{plural(len(new.steps), 'step')} of {plural(len(new.workload.requests), 'request')}"]

    def blank(self) -> Check:
        return blank_check(self.case, self.case.reference)

    def is_outdated(self, golden: Golden) -> bool:
        return golden.rule < RULE

    def upgrade_advice(self, golden: Golden) -> list[str]:
        coarse = golden.noise is not None and golden.noise.precision != FULL_PRECISION
        if not (self.is_outdated(golden) and (coarse or any(step.jump for step in golden.steps))):
            return []
        fix = f"add {self.upgrade_flag} to `{self.update_command}`"
        return [f"it keeps an earlier release's rule; to sharpen it, {fix}"]

    def _replay_reference(self, golden: Golden, progress: Progress) -> tuple[Check, list[str]]:
        """Replay the reference, and list changes to its tokenizer and weights, which it must first fetch."""
        try:
            check, stale = self._replay(golden, self.case.reference, progress), []
        except Stale as error:
            check, stale = self.blank(), list(error.args)
        try:
            weights = None if check.unavailable else weigh(under_rule(self.case, golden.rule), progress)
            return check, stale + changed_weights(golden, weights)
        except CouldNotRun as failure:
            return self.blank().not_run(failure) if check.ok else check, stale

    def _replay(self, golden: Golden, mode: Mode, progress: Progress) -> Check:
        try:
            preflight(self.case, mode)
        except Unavailable as lack:
            return blank_check(self.case, mode).not_run(lack)
        amend = partial(self._with_same_tokenizer, golden) if mode == self.case.reference else None
        case = under_rule(self.case, golden.rule)
        return run_check(case, mode, as_baseline(golden, case), progress, amend=amend)

    def _with_same_tokenizer(self, golden: Golden, plan: Plan) -> Plan:
        def checked(facts: Facts, encode: Encode) -> tuple[Workload, Guide | None]:
            if change := changed_tokenizer(golden, self.case, facts, encode):
                raise Stale(change)
            return plan(facts, encode)

        return checked


def changed_inputs(golden: Golden, case: Case) -> list[str]:
    today = inputs_of(case)
    stored = dict.fromkeys(today) | golden.case
    if canonical(str(stored["reference"])) == today["reference"]:
        stored["reference"] = today["reference"]
    return [f"the case changed: {change}" for change in differences(stored, today)]


def changed_weights(golden: Golden, today: Weights | None) -> list[str]:
    """How the weights differ from the file's. Empty if a digest is unknown: the numbers then decide."""
    if golden.weights is None or today is None or golden.weights.same_as(today):
        return []
    return [f"the weights changed: their digest was {golden.weights.digest}, and is {today.digest}"]


def changed_numbers(old: Golden, new: Golden) -> list[str]:
    if old.workload != new.workload:
        return [f"the workload changed: it had {len(old.steps)} steps, and has {len(new.steps)}"]
    diverged, moves = 0, []
    for number, (before, after) in enumerate(zip(by_request(old), by_request(new), strict=True)):
        for step, (was, now) in enumerate(zip(before, after, strict=False)):
            known = dict(zip(was.probes, was.values, strict=True))
            pairs = [(known[id_], x) for id_, x in zip(now.probes, now.values, strict=True) if id_ in known]
            pairs += [(was.logprob, now.logprob)] * (was.token == now.token)
            if pairs:
                moves.append((float(np.abs(gap(*np.array(pairs).T)).max()), number, step))
            if was.token != now.token:  # later steps have another context
                diverged += 1
                break
    lines = [f"{diverged} of {len(old.workload.requests)} requests now choose other tokens"]
    if moves:
        size, number, step = max(moves)
        lines.append(f"log-probabilities moved by up to {size:.3g} (request {number}, step {step})")
    if old.noise and new.noise:
        was_noise, noise = (golden.levels["spread"].rms for golden in (old.noise, new.noise))
        lines.append(f"the noise was {was_noise:.2g}, and is {noise:.2g}")
    return lines
