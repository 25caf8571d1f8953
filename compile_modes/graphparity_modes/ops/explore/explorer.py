"""Tries derived inputs on a candidate that is right on the user's, and confirms and shrinks what it finds."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from textwrap import shorten
from typing import Any

import numpy as np

from graphparity.base.judgement import Code, Finding, Judgement, doubting
from graphparity.base.words import first_few
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.ops.compare import VALUE_KINDS, Truth, compare_outcomes
from graphparity.ops.outcome import Mask, Outcome
from graphparity.stats import constants
from graphparity.workers.serve import heartbeat
from graphparity_modes.machine import private
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.explore import cells, shapes
from graphparity_modes.ops.explore.given import Derived, Given, can_be_derived_from
from graphparity_modes.ops.explore.reading import LineCounter, TooCostly, Uses
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.side import OpCall, OpSide, seeded
from graphparity_modes.ops.ties import OtherOrder
from graphparity_modes.ops.trial import OpTrial, qualified
from graphparity_modes.triton_kernels.launches import intercept_launches
from graphparity_modes.triton_kernels.log import LaunchLog

# Sharing memory depends on sizes even in torch, and an rms has no place that could show again.
_NOT_BLAMED = ("aliasing", "precision", "exception")
_REFUSED, _COSTLY, _AGREED = "refused_by_the_candidate", "too_costly", "agreed"
_MOST_LINES_SHOWN, _MOST_SHRINKS = 6, 8


@dataclass(frozen=True, eq=False)
class _Pair:
    """Both sides' calls on one derived input, and what differs before the oracle is asked."""

    reference: OpCall
    candidate: OpCall
    findings: tuple[Finding, ...]


def explore(trial: OpTrial) -> tuple[Judgement, Arguments | None]:
    """What derived inputs show, and the one that failed."""
    assert trial.baseline is not None
    if not trial.case.options.explore:
        return _unseen("any other input (explore=True)"), None
    if trial.case.options.random or trial.baseline.run.drew_random:
        return _unseen("any other input, since the op draws random numbers"), None
    if not can_be_derived_from(trial.arguments):
        return _unseen("any other input, since only dense tensors are varied"), None
    return _Explorer(trial, trial.baseline).run()


class _Explorer:
    def __init__(self, trial: OpTrial, baseline: OpBaseline) -> None:
        self._trial, self._baseline, self._seed = trial, baseline, trial.case.options.seed
        self._candidate = replace(trial.candidate, launches=LaunchLog())
        self._is_compiled = bool(trial.mode or private.graphs_compiled())
        self._lines, self._reference_lines = LineCounter(), LineCounter()
        self._outcomes: Counter[str] = Counter()
        self._unseen: list[str] = []
        self._elements = self._added_lines = 0
        self._varied: set[int] = set()
        self._too_large: set[tuple[int, int]] = set()
        with self._reference_lines.counting():
            uses, self._ignored = self._uses(baseline.side, trial.arguments)
        if not self._is_compiled:
            with self._lines.counting():
                unused = self._uses(self._candidate, trial.arguments)[1]
            # A plan that was made from some lengths beforehand would not follow them.
            if len(unused) < len(trial.arguments.tensors()):
                self._ignored += [x for x in unused if not trial.arguments.tensors()[x].is_floating_point()]
        self._given = Given(
            trial.arguments,
            uses,
            self._accepts,
            trial.kept_by_user(),
            self._seed,
            list(self._lines.constants),
            baseline.side.main_device(trial.arguments).type == "cpu",
        )
        own_lines = max(self._lines.count, self._reference_lines.count)
        self._own_lines = self._lines.count
        self._lines_per_unit: dict[int, float] = {}  # what one more of each size costs
        self._most_lines = max(constants.DERIVED_GROWTH * own_lines, constants.DERIVED_LINES)
        self._own_elements = max(uses.largest, sum(x.numel() for x in self._given.tensors.values()))
        self._most_elements = max(2 * self._own_elements, constants.DERIVED_ELEMENTS)

    def run(self) -> tuple[Judgement, Arguments | None]:
        if self._trial.has_unsorted and (findings := self._in_another_order()):
            return Judgement(qualified(findings, "with topk(sorted=False) in another order")), None
        for derived in self._derived():
            if self._outcomes.total() >= constants.DERIVED_INPUTS:
                break
            if findings := self._confirmed(derived):
                derived, findings = self._shrunk(derived, findings)
                notes = (
                    f"the derived input: {shorten(str(derived.arguments), 400)}",
                    "if the op need not take such an input, say so with valid=",
                )
                found = qualified(findings, f"on your input with {derived.words}")
                return Judgement(found, notes=notes), derived.arguments
        return self._passed(), None

    def _passed(self) -> Judgement:
        if lines := self._lines.unreached():
            self._unseen.append(f"code that never ran, from {first_few(lines, _MOST_LINES_SHOWN)}")
        if not (self._ignored or self._is_compiled) and (kept := self._given.sizes - self._varied - {0, 1}):
            self._unseen.append(f"other sizes in place of {', '.join(map(str, sorted(kept)))}")
        if costly := min(
            ((size, new) for size, new in self._too_large if size in self._varied), default=None
        ):
            self._unseen.append(f"a size of {costly[1]} in place of {costly[0]}, which would cost too much")
        if "gradients" in self._trial.evidence:
            self._unseen.append("gradients on any other input")
        evidence = {"derived_inputs": dict(self._outcomes)} if self._outcomes else {}
        return _unseen(*self._unseen, "other dtypes and plain arguments") + Judgement(evidence=evidence)

    def _derived(self) -> Iterator[Derived]:
        """Each means in turn, so that the count cuts none off."""
        given = self._given
        means: list[Iterable[Derived]] = [cells.junk(given, self._baseline, self._is_right)]
        if self._ignored:  # it may hold the same facts as another argument, and would not follow that
            self._unseen.append(
                f"other rows, integers and sizes, since one side never reads {self._ignored[0]}"
            )
        else:
            means += [shapes.reordered(given), cells.integer_edges(given)]
            if self._is_compiled:
                self._unseen.append("other sizes, which would each be compiled anew")
            else:
                means += [shapes.other_company(given), self._sized()]
        return (derived for turn in zip_longest(*means) for derived in turn if derived)

    def _sized(self) -> Iterator[Derived]:
        pairs = shapes.edge_sizes(self._given)
        for size, new in pairs[: 2 * constants.DERIVED_INPUTS]:
            if self._is_affordable(size, new):
                yield shapes.resized(self._given, size, new)
            else:
                self._too_large.add((size, new))

    def _is_affordable(self, size: int, new: int) -> bool:
        """A large size is approached in steps, since the reference may need its square."""
        elements = shapes.elements_at(self._given, size, new)
        lines = self._lines_per_unit.get(size, 0) * (new - size)
        if new <= size:
            return True
        if self._elements + elements > self._most_elements + self._own_elements * constants.DERIVED_INPUTS:
            return False
        if elements > self._most_elements or self._added_lines + lines > self._most_lines:
            return False
        reached, largest = size, max(1, self._given.uses.largest)
        while reached * 4 < new:
            reached, before = reached * 4, largest
            try:
                with self._reference_lines.counting(self._most_lines):
                    arguments = shapes.selected(self._given, size, [n % size for n in range(reached)])
                    largest = max(1, self._uses(self._baseline.side, arguments)[0].largest)
            except TooCostly:
                return False
            if largest * min(4, new / reached) ** (np.log2(largest / before) / 2) > self._most_elements:
                return False
        self._elements += elements
        return True

    def _uses(self, side: OpSide, arguments: Arguments) -> tuple[Uses, list[str]]:
        """What one call does, and the tensors that it never looks into."""
        placed, uses = side.place(arguments, Arena(FIRST, guarded=False)), Uses()
        with (
            seeded(side.main_device(arguments), self._seed),
            intercept_launches(LaunchLog()),
            suppress(Exception),
            uses,
        ):
            side.call(placed)
        tensors = placed.tensors().items()
        return uses, [name for name, x in tensors if x.numel() and x.untyped_storage() not in uses.storages]

    def _is_valid(self, arguments: Arguments) -> bool:
        try:
            return not self._trial.case.valid or bool(arguments.copy().call(self._trial.case.valid))
        except Exception as error:
            raise UsageError(
                f"valid raised {first_line(error)}; it must take the op's arguments, and return True or False"
            ) from None

    def _accepts(self, arguments: Arguments) -> bool:
        return self._expected(Derived("", arguments)) is not None

    def _is_right(self, arguments: Arguments) -> bool:
        return not self._confirmed(Derived("", arguments), counts=False)

    def _expected(self, derived: Derived) -> OpCall | None:
        """The reference's call, if the input is within the op's contract as far as the reference shows."""
        try:
            with self._reference_lines.counting(self._most_lines):
                call = self._baseline.side.run(derived.arguments, FIRST, self._seed)
        except (CouldNotRun, TooCostly):
            return None
        is_refused = call.outcome.error or call.faults or call.drew_random
        return None if is_refused or not _is_like(call.outcome, self._baseline.run.outcome, derived) else call

    def _pair(self, derived: Derived) -> _Pair | str | None:
        heartbeat()
        if not self._is_valid(derived.arguments) or (expected := self._expected(derived)) is None:
            return None
        try:
            if self._is_compiled:
                actual = self._candidate.run(derived.arguments, FIRST, self._seed)
            else:
                with self._lines.counting(self._most_lines):
                    actual = self._candidate.run(derived.arguments, FIRST, self._seed)
        except TooCostly:
            return _COSTLY
        except CouldNotRun:
            return _REFUSED
        if actual.outcome.error and not actual.faults:
            return _REFUSED
        lent = {name: np.array(True) for name in self._baseline.side.lent}
        rough = replace(self._baseline.expectation, outcome=expected.outcome, truth=Truth, undefined=lent)
        return _Pair(
            expected, actual, _blamed((*actual.faults, *compare_outcomes(rough, actual.outcome).findings))
        )

    def _confirmed(self, derived: Derived, counts: bool = True) -> tuple[Finding, ...]:
        before, pair = self._lines.count, self._pair(derived)
        if derived.resized and pair is not None:
            self._learn_cost(*derived.resized, self._lines.count - before)
        if derived.resized and isinstance(pair, _Pair):
            self._varied.add(derived.resized[0])
        if pair is not None and counts:
            self._outcomes[pair if isinstance(pair, str) else _AGREED] += 1
        if not isinstance(pair, _Pair) or all(self._is_usual(each, pair) for each in pair.findings):
            return ()
        if not self._shows_again(derived, pair):
            return ()
        if pair.candidate.faults:
            return pair.candidate.faults if self._compiles(derived) else ()
        if isinstance(baseline := self._baseline.with_values(derived.arguments), str):
            return ()
        rough = compare_outcomes(replace(baseline.expectation, truth=Truth), pair.candidate.outcome)
        findings = tuple(each for each in rough.findings if each.kind == "non-finite")  # it needs no oracle
        if not findings or baseline.run.watch.choices:
            try:
                findings = _blamed(baseline.compare(pair.candidate.outcome, pair.candidate).findings)
            except CouldNotRun:
                return ()
        return findings if findings and self._compiles(derived) else ()

    def _is_usual(self, finding: Finding, pair: _Pair) -> bool:
        """Whether a large result is about as far off as on the user's input, which spares the oracle."""
        name = finding.tensor or ""
        if (
            finding.error is None
            or np.prod(pair.reference.outcome.values[name].shape) < constants.LARGE_RESULT
        ):
            return False
        own = _relative_gap(self._baseline.run.outcome, self._trial.outcome, name)
        return (
            _relative_gap(pair.reference.outcome, pair.candidate.outcome, name) <= constants.USUAL_GAP * own
        )

    def _learn_cost(self, size: int, new: int, lines: int) -> None:
        """The least that one more costs: the added lines may be those of a whole tile that was just begun."""
        if new > size:
            self._added_lines += max(0, lines - self._own_lines)
            tile = max((each for each in self._given.constants if size <= each < new), default=0)
            self._lines_per_unit[size] = (lines - self._own_lines) / (new - size + tile)

    def _compiles(self, derived: Derived) -> bool:
        """The interpreter takes some sizes that a GPU's compiler refuses, and a refusal is no fault."""
        if not (derived.resized and self._candidate.launches.count and self._trial.case.options.gpu_compile):
            return True
        side = replace(self._candidate, launches=LaunchLog(gpu_compile=True))
        side.run(derived.arguments, FIRST, self._seed)
        return not side.launches.compile_errors

    def _shows_again(self, derived: Derived, pair: _Pair) -> bool:
        """A fault hits the same cells with other data. Rounding across a jump or a limit hits others."""
        if not all(finding.index is not None and finding.kind in VALUE_KINDS for finding in pair.findings):
            return True
        wrong = _gross(pair, pair.findings)
        for turn in range(constants.CONFIRMATIONS):
            shaken = shapes.shaken(self._given, derived.arguments, self._seed + 1 + turn)
            if isinstance(again := self._pair(replace(derived, arguments=shaken)), _Pair):
                now = _gross(again, pair.findings)
                wrong = {name: mask & now[name] for name, mask in wrong.items() if name in now}
                if not again.findings or not any(mask.any() for mask in wrong.values()):
                    return False
        return True

    def _shrunk(self, derived: Derived, findings: tuple[Finding, ...]) -> tuple[Derived, tuple[Finding, ...]]:
        """Halve each other size while the fault stays."""
        given, kept = replace(self._given, arguments=derived.arguments), (derived.resized or ())[1:]
        words, tries = derived.words, 0
        for size in [] if self._ignored or self._is_compiled else sorted(given.sizes - {*kept}, reverse=True):
            while size > 1 and tries < _MOST_SHRINKS and size // 2 not in given.sizes - {1}:
                tries += 1
                if not shapes.can_resize(given, size, size // 2):
                    break
                if not (
                    found := self._confirmed(smaller := shapes.resized(given, size, size // 2), counts=False)
                ):
                    break
                given, findings, size = replace(given, arguments=smaller.arguments), found, size // 2
                words = f"{derived.words}, and shrunk"
        return Derived(words, given.arguments), findings

    def _in_another_order(self) -> tuple[Finding, ...]:
        """Each side's unsorted top-k gives another order, as torch may on any other device."""
        arguments, options = self._trial.arguments, self._trial.case.options
        with suppress(CouldNotRun):
            call = replace(self._candidate, ties=OtherOrder).run(arguments, FIRST, self._seed)
            if self._baseline.compare(call.outcome, call).findings:
                other = OpBaseline(replace(self._baseline.side, ties=OtherOrder), arguments, options)
                return other.compare(call.outcome, call).findings
        return ()


def _is_like(derived: Outcome, own: Outcome, how: Derived) -> bool:
    """Whether the reference's results keep their form, and are as finite as on the user's input."""
    for name, value in own.values.items():
        if value.is_input or value.data is None:
            continue
        if (
            (other := derived.values.get(name)) is None
            or other.data is None
            or other.data.ndim != value.data.ndim
        ):
            return False
        if how.resized and how.resized[1] == 1 and how.resized[0] in other.shape:  # it was broadcast
            return False
        tests: tuple[Callable[[Any], Any], ...] = (np.isnan, np.isinf) if value.format else ()
        if any(test(other.data).any() and not test(value.data).any() for test in tests):
            return False
    return True


def _relative_gap(expected: Outcome, actual: Outcome, name: str) -> float:
    ours, theirs = expected.values[name].data, actual.values[name].data
    assert ours is not None and theirs is not None
    finite = np.isfinite(ours) & np.isfinite(theirs)
    largest = np.abs(ours[finite]).max(initial=np.finfo(np.float32).tiny)
    return float(np.abs(ours[finite] - theirs[finite]).max(initial=0) / largest)


def _gross(pair: _Pair, findings: Iterable[Finding]) -> dict[str, Mask]:
    """Where the sides are nearly as far apart as in each finding."""
    masks: dict[str, Mask] = {}
    for finding in findings:
        name = finding.tensor or ""
        ours, theirs = (call.outcome.values.get(name) for call in (pair.reference, pair.candidate))
        if (
            ours
            and theirs
            and ours.data is not None
            and theirs.data is not None
            and ours.shape == theirs.shape
        ):
            with np.errstate(all="ignore"):
                least = (
                    finding.error * constants.GROSS_SHARE if finding.error else np.inf if ours.format else 0
                )
                is_near = np.abs(ours.data.astype(np.float64) - theirs.data) < least
            masks[name] = masks.get(name, False) | (ours.differs_from(theirs) & ~is_near)
    return masks


def _blamed(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.kind not in _NOT_BLAMED)


def _unseen(*texts: str) -> Judgement:
    return Judgement(unseen=doubting(Code.UNSEEN, *texts))
