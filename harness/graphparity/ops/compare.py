"""The comparator of op checks: a pure numpy function from two outcomes to findings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from graphparity.base.judgement import Finding, Tally
from graphparity.ops import tolerance
from graphparity.ops.outcome import GRADIENT, Array, Mask, Outcome, Value, at_element, whole
from graphparity.ops.tolerance import Arithmetic, Errors, FixedTolerance
from graphparity.stats.constants import ACCUMULATOR_ROUNDOFF, CLOSE_ENOUGH
from graphparity.trace import Floats

VALUE_KINDS = ("value", "mutation", "precision", "non-finite")


@dataclass(frozen=True, eq=False)
class Truth:
    """The reference's float64 results, by name. A name is absent if it got none of the right shape."""

    exact: dict[str, Array] = field(default_factory=dict)
    reach: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Expectation:
    outcome: Outcome
    fixed: FixedTolerance | None = None
    truth: Callable[[], Truth] = Truth  # costly, so it is asked only when the two sides differ
    undefined: dict[str, Mask] = field(default_factory=dict)  # what the reference itself leaves unwritten
    coarsest: float = 0.0  # the largest roundoff among the dtypes that the reference used


@dataclass(frozen=True)
class OpComparison:
    findings: tuple[Finding, ...] = ()
    tally: Tally = field(default_factory=Tally)
    coarse: tuple[str, ...] = ()  # within the limits, and yet much further off than the reference


def compare_outcomes(expectation: Expectation, actual: Outcome) -> OpComparison:
    expected = expectation.outcome
    if expected.error or actual.error:
        return OpComparison(tuple(_exceptions(expected, actual)))
    findings, tallies = list(_structure(expected, actual)), []
    coarse: list[str] = []
    reused = actual.holding_gradients()
    for name, value in expected.values.items():
        if (other := actual.values.get(name)) is None or name in reused:
            continue
        if finding := _form(name, value, other):
            findings.append(finding)
        elif value.data is not None and not _is_unchanged_number(value, other):
            with np.errstate(all="ignore"):
                one = _Tensors(name, value, other, expectation).compare()
            findings += one.findings
            tallies.append(one.tally)
            coarse += one.coarse
    return OpComparison((*findings, *_aliasing(expected, actual)), sum(tallies, Tally()), tuple(coarse))


def _is_unchanged_number(expected: Value, actual: Value) -> bool:
    return expected.is_input and expected.kind == "float" and not expected.differs_from(actual).any()


def _exceptions(expected: Outcome, actual: Outcome) -> Iterator[Finding]:
    if not expected.error:
        yield whole("exception", None, f"only the candidate raised {actual.error}")
    elif not actual.error:
        yield whole("exception", None, f"only the reference raised {expected.error}")


def _structure(expected: Outcome, actual: Outcome) -> Iterator[Finding]:
    ours, theirs = (
        ", ".join(f"{name} = {value}" for name, value in one.values.items() if name not in other.values)
        for one, other in ((expected, actual), (actual, expected))
    )
    if ours or theirs:
        sides = (("the reference", ours), ("the candidate", theirs))
        yield whole(
            "structure", None, "; ".join(f"only {side} has {has[:300]}" for side, has in sides if has)
        )


def _form(name: str, expected: Value, actual: Value) -> Finding | None:
    if (expected.data is None) != (actual.data is None) or bool(expected.text) != bool(actual.text):
        kind = "structure"
    elif expected.text != actual.text:
        kind = "mutation" if expected.is_input else "value"
    elif expected.kind != actual.kind and expected.text != "()":
        kind = "dtype"
    elif expected.shape != actual.shape:
        kind = "shape"
    else:
        return None
    finding = whole(kind, name, f"the reference gives {expected}, the candidate {actual}")
    return replace(finding, expected=str(expected), actual=str(actual))


def _aliasing(expected: Outcome, actual: Outcome) -> Iterator[Finding]:
    for name, other in sorted(expected.aliases ^ actual.aliases):
        is_gradient = name.startswith(GRADIENT) or other.startswith(GRADIENT)  # autograd copies if it must
        if {name, other} <= expected.values.keys() & actual.values.keys() and not is_gradient:
            side = "candidate" if (name, other) in actual.aliases else "reference"
            message = f"it shares memory with {other} in the {side} only, so a later write would change both"
            yield whole("aliasing", name, message)


class _Tensors:
    """Compares two arrays of one dtype and shape."""

    def __init__(self, name: str, expected: Value, actual: Value, expectation: Expectation) -> None:
        assert expected.data is not None and actual.data is not None
        self.name, self.value, self.expectation = name, expected, expectation
        self.expected, self.actual = expected.data, actual.data
        self.kind = "mutation" if expected.is_input else "value"
        self.defined = np.broadcast_to(~expectation.undefined.get(name, np.array(False)), self.expected.shape)
        self.differing = expected.differs_from(actual) & self.defined
        self.tally = Tally(tensors=1, elements=int(self.defined.sum()))

    def compare(self) -> OpComparison:
        if not self.differing.any():
            return OpComparison((), self.tally)
        return self._floats() if self.value.format else self._integers()

    def _integers(self) -> OpComparison:
        if self.expectation.coarsest > ACCUMULATOR_ROUNDOFF and not self.expectation.fixed:
            # An index or flag that half precision decided wrongly in the reference, and rightly here.
            exact = self.expectation.truth().exact.get(self.name)
            if exact is not None and (exact == self.actual)[self.differing].all():
                return OpComparison((), replace(self.tally, ties=int(self.differing.sum())))
        # In float64 the gap can round to zero above 2**53; it only picks which element to show.
        gaps = np.abs(self.actual.astype(np.float64) - self.expected) + 1
        worst = int(np.where(self.differing, gaps, 0).argmax())
        return OpComparison((self._finding(self.kind, self.differing, worst, "differ"),), self.tally)

    def _floats(self) -> OpComparison:
        finite = np.isfinite(self.expected) & np.isfinite(self.actual)
        findings = []
        if (special := self.differing & ~finite).any():
            findings.append(
                self._finding("non-finite", special, int(special.argmax()), "differ in NaN or inf")
            )
        if not (self.differing & finite).any():
            return OpComparison(tuple(findings), self.tally)
        places = np.flatnonzero(finite & self.defined)
        errors = self._errors(places)
        ratios = errors.ratios
        worst = int(ratios.argmax())
        if ratios[worst] > 1:
            finding = self._finding(self.kind, ratios > 1, int(places[worst]), "differ beyond the tolerance")
            findings.append(
                replace(finding, error=float(errors.errors[worst]), limit=float(errors.limits[worst]))
            )
        elif errors.rms_ratio > 1:
            what = f"differ, each a little, with an rms error of {errors.rms_ratio:.2g} times the limit"
            findings.append(self._finding("precision", self.differing & finite, int(places[worst]), what))
        tally = replace(self.tally, margin=errors.margin, ties=errors.ties)
        return OpComparison(tuple(findings), tally, (self.name,) if errors.is_coarse else ())

    def _errors(self, places: Array) -> Errors:
        def flat(array: Array) -> Floats:
            return array.reshape(-1)[places].astype(np.float64)

        expected, actual = flat(self.expected), flat(self.actual)
        if fixed := self.expectation.fixed:
            return tolerance.fixed_errors(expected, actual, fixed)
        arithmetic = self._arithmetic()
        if (close := tolerance.last_place_errors(expected, actual, arithmetic)).margin <= CLOSE_ENOUGH:
            return close
        truth = self.expectation.truth()
        if self.name not in truth.reach:
            return tolerance.unmeasured_errors(expected, actual, arithmetic)
        exact, reach = flat(truth.exact[self.name]), flat(truth.reach[self.name])
        return tolerance.measured_errors(expected, actual, exact, reach, arithmetic)

    def _arithmetic(self) -> Arithmetic:
        assert self.value.format is not None
        inputs = [
            v.data for v in self.expectation.outcome.values.values() if v.is_input and v.data is not None
        ]
        length = max((max(1, *x.shape, x.size // self.expected.size) for x in inputs), default=1)
        return Arithmetic(
            self.value.format, max(self.expectation.coarsest, self.value.format.roundoff), length
        )

    def _finding(self, kind: str, wrong: Mask, position: int, what: str) -> Finding:
        sides = {"the reference": self.expected, "the candidate": self.actual}
        return at_element(kind, self.name, int(wrong.sum()), what, position, sides)
