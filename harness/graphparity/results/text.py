"""Renders a check as text for a terminal or an assertion message."""

import math
from collections.abc import Iterator
from typing import Any

from graphparity.base.judgement import Finding, Tally
from graphparity.base.words import first_few, plural, printable, shown_ratio, telling_lines
from graphparity.results.check import Check

_SHOWN_FINDINGS = 3
_SHOWN_GAPS = 4
_SHOWN_ITEMS = 8
_LONGEST_RERUN = 2000


def render_check(check: Check, with_cause: bool = True) -> str:
    lines = [*cause_lines(check) * with_cause, *_details(check)]
    return "\n".join([headline(check), *(f"  {printable(line)}" for line in lines)])


def headline(check: Check) -> str:
    words = [check.verdict.upper(), check.model, check.mode, check.dtype]
    if check.case and check.case.quantization:
        words.append(check.case.quantization)
    if check.case and check.case.exact:
        words.append("exact")
    if check.case and check.case.sampling:
        words.append(f"sampling {check.case.sampling}")
    if check.relation:
        words.append(check.relation)
    if check.twin_of:
        words.append(f"(twin of {check.twin_of})")
    if ties := check.tally.ties:
        at_prefill = f", {check.tally.prefill_ties} at prefill" if check.tally.steps else ""
        words.append(f"{plural(ties, 'tie')}{at_prefill}")
    return printable("  ".join(word for word in words if word))


def _details(check: Check) -> Iterator[str]:
    shown, worst = _chosen(check)
    for finding in shown:
        yield from _finding(finding, "the worst: " * (finding is worst and finding is not shown[0]))
    yield from check.reasons
    if check.output:
        yield "from its output:"
        yield from (f"  | {line}" for line in telling_lines(check.output.splitlines()))
    if check.tally.steps:
        yield from _measurements(check)
    if check.tally.tensors:
        yield from _op_measurements(check)
    yield from check.notes
    for name, counts in check.evidence.items():
        yield f"evidence: {name}: {', '.join(_count(key, value) for key, value in counts.items())}"
    if reached := len(check.coverage.reached):
        missed = check.coverage.missed
        gaps = f"; not reached: {first_few(missed, _SHOWN_GAPS, '; ')}" if missed else ""
        yield f"coverage: {reached} of {reached + len(missed)} triggers{gaps}"
    if check.engine:
        known = {key: check.provenance[key] for key in (check.engine, "torch") if key in check.provenance}
        versions = ", ".join(f"{name} {version}" for name, version in known.items())
        device = f" on {check.provenance['device']}" if "device" in check.provenance else ""
        attention = check.provenance.get("reference_attention")
        theirs = f"; the reference ran {attention} attention" * bool(attention)
        yield f"engine: {versions if check.engine in known else check.engine}{device}{theirs}"
    if check.ok and check.coverage.unseen:
        yield f"cannot see: {'; '.join(check.coverage.unseen)}"
    if check.rerun and not check.ok:
        short = len(check.rerun) <= _LONGEST_RERUN
        yield f"rerun: {check.rerun if short else 'too long to show; see `rerun` in the JSON result'}"


def _chosen(check: Check) -> tuple[list[Finding], Finding | None]:
    """The first finding, the worst step's, and one that names a module; or else the first few."""
    steps = [each for each in check.findings if each.step is not None and "drift" not in each.kind]
    sized = (each for each in steps if each.limit and each.error and math.isfinite(each.error))
    worst = max(sized, key=lambda each: (each.error or 0) / (each.limit or 1), default=None)
    located = [finding for finding in check.findings if finding.module][:1]
    wanted = list(dict.fromkeys([*check.findings[:1], *filter(None, [worst]), *located]))
    return wanted if len(wanted) > 1 else list(check.findings[:_SHOWN_FINDINGS]), worst


def _finding(finding: Finding, label: str) -> Iterator[str]:
    if finding.place:
        yield label + finding.place
    yield f"  {finding.message}"
    if size := finding_size(finding):
        yield f"  {size}"


def finding_size(finding: Finding) -> str:
    """A finding's error and limit, as every report words them. Empty if it has none, as for a wrong token."""
    if finding.error is None or finding.limit is None:
        return ""
    return f"error {finding.error:.3g}, limit {finding.limit:.3g} ({times_the_limit(finding)})"


def times_the_limit(finding: Finding) -> str:
    if finding.error is None or finding.limit is None:
        return ""
    ratio = shown_ratio(finding.error / finding.limit) if finding.limit else math.inf
    return f"{ratio:.15g} times the limit" if math.isfinite(ratio) else "differs outright"


def cause_lines(check: Check) -> list[str]:
    """What every report says first of a regression."""
    return [f"likely cause: {check.likely_cause}"] if check.likely_cause else []


def _measurements(check: Check) -> Iterator[str]:
    tally, exact = check.tally, check.case and check.case.exact
    if tally.differing:
        padded = ", all in padded batches" if tally.differing_padded == tally.differing else ""
        yield f"{tally.differing} of {tally.steps} steps differ{padded}"
    elif not check.findings:
        how = " bit for bit" if exact else f"; the worst error is {tally.margin:.0%} of its limit"
        yield f"{plural(tally.steps, 'step')} of {plural(tally.requests, 'request')} agree{how}"
    if check.noise:
        yield f"measured noise {check.noise.levels['spread'].rms:.2g} ({check.noise.source})"
    if tally.sensitivity is not None and tally.median_limit is not None:
        limits = f"{tally.median_limit:.2g} at the median step and {tally.sensitivity:.2g} at the worst"
        yield f"measured tolerance: the limit for any top-{tally.top_k} token's log-probability is {limits}"
    elif tally.sensitivity is not None and not exact:
        kind = "measured" if check.noise else "fixed"
        top = f"any top-{tally.top_k} token's" if tally.top_k else "any top token's"
        which = top if check.noise and tally.top_k != 1 else "a chosen token's"
        yield f"{kind} tolerance: an error of {tally.sensitivity:.3g} in {which} log-probability is seen"
    if (least := tally.smallest_temperature) is not None and least < 1:
        yield f"{tally.draws} draws had a choice; would detect a temperature off by {_percent(least)}"
        yield "a right sampler fails at most one check in a million"
    if tally.smallest_fits:
        sizes = (f"{name} {_percent(size)}" for name, size in tally.smallest_fits.items())
        yield f"smallest error that a fit finds: {', '.join(sizes)}"
    if tally.rerouted:
        yield rerouted(tally)
    if tally.jumpy:
        yield f"{plural(tally.jumpy, 'jumpy step')} had a wider limit, for a near tie of experts or keys"


def rerouted(tally: Tally) -> str:
    cut = f"so {plural(tally.uncompared, 'later step')} could not be compared"
    then = cut if tally.uncompared else "and the oracle followed"
    return f"in {plural(tally.rerouted, 'request')} a token took other experts, {then}"


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _op_measurements(check: Check) -> Iterator[str]:
    tally = check.tally
    if rest := check.findings[_SHOWN_FINDINGS:]:
        yield f"also: {'; '.join(finding.place for finding in rest)}"
    elif not check.findings:
        how = f"; the worst error is {tally.margin:.0%} of its limit" if tally.margin else " exactly"
        yield f"{plural(tally.elements, 'element')} of {plural(tally.tensors, 'tensor')} agree{how}"


def _count(key: str, value: Any) -> str:
    if isinstance(value, dict):
        counts = [f"{name}: {count}" for name, count in value.items()]
        value = "{" + first_few(counts, _SHOWN_ITEMS) + "}"
    elif isinstance(value, list | tuple):
        value = first_few(value, _SHOWN_ITEMS, "; ")
    return f"{key.replace('_', ' ')} {value}"
