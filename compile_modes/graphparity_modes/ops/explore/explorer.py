"""Tries derived inputs on a candidate that is right on the user's, and confirms and shrinks what it finds."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice, takewhile, zip_longest
from textwrap import shorten

import numpy as np

from graphparity.base.judgement import Code, Finding, Judgement, doubting
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.ops.compare import VALUE_KINDS, Truth, compare_outcomes
from graphparity.ops.outcome import Outcome
from graphparity.ops.screening import Sides, gross_cells, is_gross, is_usual, keeps_form
from graphparity.stats import constants
from graphparity.workers.serve import heartbeat
from graphparity_modes.machine import private
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.explore import branches, cells, forms, shapes
from graphparity_modes.ops.explore.budget import Budget
from graphparity_modes.ops.explore.given import Derived, Given, can_be_derived_from
from graphparity_modes.ops.explore.reading import Uses
from graphparity_modes.ops.guards import FIRST, Arena
from graphparity_modes.ops.side import OpCall, OpSide, seeded
from graphparity_modes.ops.ties import OtherOrder
from graphparity_modes.ops.trial import OpTrial, qualified
from graphparity_modes.triton_kernels.launches import intercept_launches
from graphparity_modes.triton_kernels.log import LaunchLog
from graphparity_modes.watch.lines import LineCounter, TooCostly

# Sharing memory depends on sizes even in torch, and an rms has no place that could show again.
_NOT_BLAMED = ("aliasing", "precision", "exception")
_REFUSED, _COSTLY, _AGREED = "refused_by_the_candidate", "too_costly", "agreed"
_MOST_SHRINKS = 8
_ALWAYS_UNSEEN = "other dtypes, most other strides, and other values of arguments that are not tensors"


@dataclass(frozen=True, eq=False)
class _Pair:
    """Both sides' calls on one derived input, and what differs before the oracle is asked."""

    reference: OpCall
    candidate: OpCall
    findings: tuple[Finding, ...]

    @property
    def sides(self) -> Sides:
        return self.reference.outcome, self.candidate.outcome


def explore(trial: OpTrial) -> tuple[Judgement, Arguments | None]:
    """What derived inputs show, and the one that failed."""
    assert trial.baseline is not None
    if not trial.case.options.explore:
        return _unseen("any other input (explore=True)"), None
    if trial.case.options.random or trial.baseline.run.drew_random:
        return _unseen("any other input, since the op draws random numbers"), None
    if not can_be_derived_from(trial.arguments):
        return _unseen("any other input, since only dense tensors are varied"), None
    lines, outcomes = LineCounter(), Counter[str]()
    explorers = [_Explorer(trial, trial.candidate, trial.baseline, trial.outcome, lines)]
    found = explorers[0].run()
    if not found and trial.trained and not explorers[0].is_compiled:
        explorers.append(_Explorer(trial, *trial.trained, lines))
        found = explorers[1].run()
    if found:
        return found
    unseen = [text for each in explorers for text in each.unseen]
    unseen += lines.gaps
    if trial.trained and len(explorers) == 1:
        unseen.append("gradients on any other input")
    for each in explorers:
        outcomes += each.outcomes
    evidence = {"derived_inputs": dict(outcomes)} if outcomes else {}
    said = _unseen(*dict.fromkeys(unseen), _ALWAYS_UNSEEN)
    return said + Judgement(notes=tuple(explorers[0].notes), evidence=evidence), None


class _Explorer:
    """Explores a forward, or a forward with its backward."""

    def __init__(
        self, trial: OpTrial, candidate: OpSide, baseline: OpBaseline, outcome: Outcome, lines: LineCounter
    ) -> None:
        self._trial, self._baseline, self._seed = trial, baseline, trial.case.options.seed
        self._candidate, self._own = replace(candidate, launches=LaunchLog()), (baseline.run.outcome, outcome)
        self.is_compiled = bool(trial.mode or private.graphs_compiled())
        self._lines, self._reference_lines = lines, LineCounter()
        self.outcomes: Counter[str] = Counter()
        self.unseen: list[str] = []
        self.notes: list[str] = []
        self._strided: list[str] = []  # the tensors whose strides the candidate reads
        self._varied: set[int] = set()
        self._too_large: set[tuple[int, int]] = set()
        arguments, before = baseline.arguments, lines.count
        with self._reference_lines.counting():
            uses, self._ignored, _ = self._uses(baseline.side, arguments)
        if not self.is_compiled:
            with lines.counting():
                _, unused, self._strided = self._uses(self._candidate, arguments)
            # A plan that was made from some lengths beforehand would not follow them.
            if len(unused) < len(arguments.tensors()):
                self._ignored += [x for x in unused if not arguments.tensors()[x].is_floating_point()]
        on_host = baseline.side.main_device(arguments).type == "cpu"
        self._given = Given(
            arguments, uses, self._accepts, trial.kept_by_user(), self._seed, list(lines.constants), on_host
        )
        self._budget = Budget(
            self._given, lines.count - before, self._reference_lines.count, self._largest_in
        )

    def run(self) -> tuple[Judgement, Arguments | None] | None:
        """The first confirmed fault, if there is one."""
        trains = self._candidate.backward is not None
        if self._trial.has_unsorted and not trains and (findings := self._in_another_order()):
            return Judgement(qualified(findings, "with topk(sorted=False) in another order")), None
        for derived in chain(self._derived(trains), () if trains else chain(self._steered(), self._forms())):
            if findings := self._confirmed(derived):
                derived, findings = self._shrunk(derived, findings)
                notes = (
                    f"the derived input: {shorten(str(derived.arguments), 400)}",
                    "if the op need not take such an input, say so with valid=",
                )
                found = qualified(findings, f"on your input with {derived.words}")
                return Judgement(found, notes=notes), derived.arguments
        if not (trains or self._ignored or self.is_compiled):
            self._note_sizes()
        return None

    def _note_sizes(self) -> None:
        if kept := self._given.sizes - self._varied - {0, 1}:
            self.unseen.append(f"other sizes in place of {', '.join(map(str, sorted(kept)))}")
        if costly := min((each for each in self._too_large if each[0] in self._varied), default=None):
            self.unseen.append(f"a size of {costly[1]} in place of {costly[0]}, which would cost too much")

    def _derived(self, trains: bool) -> Iterator[Derived]:
        """Each means in turn, so that the count cuts none off."""
        given, most = self._given, constants.DERIVED_INPUTS // (1 + trains)
        means: list[Iterable[Derived]] = [] if trains else [cells.junk(given, self._baseline, self._is_right)]
        if self._ignored:  # it may hold the same facts as another argument, and would not follow that
            self.unseen.append(
                f"other rows, integers and sizes, since one side never reads {self._ignored[0]}"
            )
        elif trains:
            means += [cells.integer_edges(given), self._sized()]
        else:
            means += [shapes.reordered(given), cells.integer_edges(given)]
            if self.is_compiled:
                self.unseen.append("other sizes, which would each be compiled anew")
            else:
                means += [shapes.other_company(given), self._sized()]
        every = (derived for turn in zip_longest(*means) for derived in turn if derived)
        return takewhile(lambda _: self.outcomes.total() < most, every)

    def _steered(self) -> Iterator[Derived]:
        def matters(arguments: Arguments) -> bool:
            call = self._expected(Derived("", arguments))
            return bool(
                call and call.outcome.differences(self._own[0]).keys() - dict(arguments.items()).keys()
            )

        if self._lines.unreached() and not self._ignored:
            tries = islice(branches.steered(self._given, matters), constants.DERIVED_INPUTS)
            yield from takewhile(lambda _: self._lines.unreached(), tries)

    def _forms(self) -> Iterator[Derived]:
        """Code that reads a tensor's strides claims to follow them. Other code may need it contiguous."""
        yield from () if self._ignored else forms.magnitudes(self._given)
        for name, derived in () if self.is_compiled else forms.slices(self._given).items():
            if name in self._strided:
                yield derived
            elif not self.notes and self._confirmed(derived, counts=False):
                self.notes.append(
                    f"it needs {name} to be contiguous and does not check that: with {derived.words} it "
                    "is wrong, with no error; if callers may pass such a view, assert or copy"
                )

    def _sized(self) -> Iterator[Derived]:
        @cache
        def lean(size: int) -> Given:
            given = shapes.leanest(self._given, size)
            is_taken = given is self._given or isinstance(self._pair(Derived("", given.arguments)), _Pair)
            return given if is_taken else self._given

        for size, new in shapes.edge_sizes(self._given)[: 2 * constants.DERIVED_INPUTS]:
            start = lean(size) if new > constants.FAR_GROWTH * size else self._given
            start = self._given if new in start.sizes else start
            if self._budget.allows(start, size, new):
                derived = shapes.resized(start, size, new)
                yield replace(
                    derived, words=derived.words + ", and the others small" * (start is not self._given)
                )
            else:
                self._too_large.add((size, new))

    def _largest_in(self, arguments: Arguments) -> int:
        with self._reference_lines.counting(self._budget.most_lines):
            return max(1, self._uses(self._baseline.side, arguments)[0].largest)

    def _uses(self, side: OpSide, arguments: Arguments) -> tuple[Uses, list[str], list[str]]:
        """What one call does, the tensors that it never looks into, and those whose strides it reads."""
        placed, uses = side.place(arguments, Arena(FIRST, guarded=False)), Uses()
        with (
            seeded(side.main_device(arguments), self._seed),
            intercept_launches(LaunchLog()),
            suppress(Exception),
            uses,
        ):
            side.call(placed)
        storages = {name: x.untyped_storage() for name, x in placed.tensors().items() if x.numel()}
        unread = [name for name, storage in storages.items() if storage not in uses.storages]
        return uses, unread, [name for name, storage in storages.items() if storage in uses.strided]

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
            with self._reference_lines.counting(self._budget.most_lines):
                call = self._baseline.side.run(derived.arguments, FIRST, self._seed)
        except (CouldNotRun, TooCostly):
            return None
        is_refused = call.outcome.error or call.faults or call.drew_random
        return None if is_refused or not keeps_form(call.outcome, self._own[0], derived.resized) else call

    def _pair(self, derived: Derived) -> _Pair | str | None:
        heartbeat()
        if not self._is_valid(derived.arguments) or (expected := self._expected(derived)) is None:
            return None
        try:
            if self.is_compiled:
                actual = self._candidate.run(derived.arguments, FIRST, self._seed)
            else:
                with self._lines.counting(self._budget.most_lines):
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
        before, reached, pair = self._lines.count, self._lines.reached, self._pair(derived)
        if derived.seeks_branch and self._lines.reached == reached:
            return ()
        if derived.resized and pair is not None:
            self._budget.learn(*derived.resized, self._lines.count - before)
        if derived.resized and isinstance(pair, _Pair):
            self._varied.add(derived.resized[0])
        if pair is not None and counts:
            self.outcomes[pair if isinstance(pair, str) else _AGREED] += 1
        if not isinstance(pair, _Pair) or all(
            is_usual(each, pair.sides, self._own) for each in pair.findings
        ):
            return ()
        if derived.only_if_gross and not any(is_gross(each, pair.sides) for each in pair.findings):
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
        wrong = gross_cells(pair.sides, pair.findings)
        for turn in range(constants.CONFIRMATIONS):
            shaken = shapes.shaken(self._given, derived.arguments, self._seed + 1 + turn)
            if isinstance(again := self._pair(replace(derived, arguments=shaken)), _Pair):
                now = gross_cells(again.sides, pair.findings)
                wrong = {name: mask & now[name] for name, mask in wrong.items() if name in now}
                if not again.findings or not any(mask.any() for mask in wrong.values()):
                    return False
        return True

    def _shrunk(self, derived: Derived, findings: tuple[Finding, ...]) -> tuple[Derived, tuple[Finding, ...]]:
        """Halve each other size while the fault stays."""
        given, kept = replace(self._given, arguments=derived.arguments), (derived.resized or ())[1:]
        words, tries = derived.words, 0
        for size in [] if self._ignored or self.is_compiled else sorted(given.sizes - {*kept}, reverse=True):
            while size > 1 and tries < _MOST_SHRINKS and size // 2 not in given.sizes - {1}:
                tries += 1
                if not shapes.can_resize(given, size, size // 2):
                    break
                if not (
                    found := self._confirmed(smaller := shapes.resized(given, size, size // 2), counts=False)
                ):
                    break
                given, findings, size = replace(given, arguments=smaller.arguments), found, size // 2
                words = f"{derived.words}, and the other sizes cut down"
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


def _blamed(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(finding for finding in findings if finding.kind not in _NOT_BLAMED)


def _unseen(*texts: str) -> Judgement:
    return Judgement(unseen=doubting(Code.UNSEEN, *texts))
