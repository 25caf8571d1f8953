"""Reads the files of earlier releases as today's. No other code knows how they differed."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphparity.base.precisions import FULL_PRECISION
from graphparity.case import Case
from graphparity.environment import Variables, is_secret
from graphparity.errors import UsageError
from graphparity.mode import literal, parse_mode
from graphparity.store.envelope import CHECKSUM, DATA_CHECKSUM, Damaged, Unreadable

RULE = 2  # of a file that is written today
_FIRST_RULE = 1  # of one that names none
_LONG_GRAPH, _GRAPH = "graph(sizes=[1,2,4,8])", "graph"
_OLD_NOTE = "the engine's log-probabilities are false under speculation, so only tokens were compared"
_OF_BOTH = ("vocab_mean", "logit_scale")
_OF_THE_ANCHOR = (*_OF_BOTH, "jump", "noise", "effects")


@dataclass(frozen=True)
class Vintage:
    """How a file differs from one that would be written today. It keeps its verdicts all the same."""

    rule: int = RULE
    sealed: bool = True  # checksums cover all that sets its limits
    blunt: bool = False  # today's rule would give it narrower limits

    @property
    def outdated(self) -> bool:
        return self.rule < RULE

    def applied(self, case: Case) -> Case:
        """The case as it must run to be compared with this file."""
        if not self.outdated:
            return case
        return replace(case, round_all_weights=True, exact_answers=True, modules=bool(case.modules))

    def advice(self, update: str, upgrade_flag: str) -> Iterator[str]:
        """For a file that matches."""
        if not self.sealed:
            yield (
                "no checksum covers all that sets this file's limits, so an edit could have widened them; "
                f"to add one, delete the file and run {update}"
            )
        if self.blunt:
            yield f"it keeps an earlier release's rule; to sharpen it, add {upgrade_flag} to {update}"

    def farewell(self, matched: bool) -> Iterator[str]:
        """For a file that is being replaced."""
        if self.outdated:
            outcome = "matched", "upgraded to"
            was, now = outcome if matched else ("did not match", "written anew under")
            yield f"it {was} under an earlier release's rule, and is {now} today's"


def vintage_of(fields: dict[str, Any], path: str | Path) -> Vintage:
    """Of a baseline's fields as they were stored. Ask before its other fields or its checksum are judged."""
    if type(rule := fields.get("rule", _FIRST_RULE)) is not int or rule < _FIRST_RULE:
        raise Damaged(f"{path} is damaged: there is no rule {rule!r:.20}")
    if rule > RULE:
        raise Unreadable(f"{path} was written under rule {rule}, newer than {RULE}; upgrade graphparity")
    noise, steps = fields.get("noise"), fields.get("steps")
    coarse = isinstance(noise, dict) and noise.get("precision") != FULL_PRECISION
    jumpy = isinstance(steps, list) and any(isinstance(step, dict) and step.get("jump") for step in steps)
    # A fixed tolerance takes no limit from the file.
    return Vintage(rule, CHECKSUM in fields or not noise, rule < RULE and (coarse or jumpy))


def op_vintage(fields: dict[str, Any]) -> Vintage:
    return Vintage(sealed=CHECKSUM in fields and DATA_CHECKSUM in fields)


def todays_trace(fields: dict[str, Any]) -> dict[str, Any]:
    """A trace or a golden file of schema 1, in today's form."""
    if fields.get("schema") != 1:
        return fields
    try:
        fields = _golden_as_trace(fields) if "kind" in fields else fields
        return fields | {name: mend(fields[name]) for name, mend in _MENDS.items() if fields.get(name)}
    except (LookupError, TypeError, AttributeError):
        if "kind" in fields:
            raise UsageError("its steps are not those of its workload") from None
        return fields  # its reader names the field that is wrong


def todays_result(fields: dict[str, Any]) -> dict[str, Any]:
    for check in fields["checks"] if isinstance(fields.get("checks"), list) else ():
        if isinstance(check, dict) and isinstance(check.get("mode"), str):
            check["mode"] = _respelt(check["mode"])
    return fields


def golden_names(name: str, variables: Variables) -> list[str]:
    """A pytest golden file's name, which may hold its reference, and then those that it may have had."""
    test, against, reference = name.partition(" against ")
    shown = reference
    for variable, value in variables.items():
        if not is_secret(variable, value):  # the others were not hidden
            shown = shown.replace(literal(f"${variable}"), literal(value))
    older = (shown, re.sub(rf"(?<![^+]){_GRAPH}(?![^+])", _LONG_GRAPH, reference))
    return [name, *(test + against + each for each in older)]


def _respelt(spec: str) -> str:
    if "env=" in spec:  # more of its values were shown
        with suppress(UsageError):
            return str(parse_mode(spec))
    return spec.replace(_LONG_GRAPH, _GRAPH)


def _with_anchors(request: dict[str, Any]) -> dict[str, Any]:
    """Where no oracle ran, the anchor was the reference, with its values in its top K."""
    anchor = [{"probe_logprobs": step.get("top_logprobs")} | step for step in request.get("anchor") or ()]
    return request | {"anchor": anchor} if anchor else request


_MENDS: dict[str, Callable[[Any], Any]] = {
    "features": lambda features: {_respelt(name): value for name, value in features.items()},
    "notes": lambda notes: [note for note in notes if note != _OLD_NOTE] if type(notes) is list else notes,
    "requests": lambda requests: list(map(_with_anchors, requests)),
}


def _golden_as_trace(golden: dict[str, Any]) -> dict[str, Any]:
    """It held one list of steps, with the oracle's values alone. Those stand in for the reference's."""
    requests = [
        {
            "batch": number,
            **batch,
            **request,
            "requests": None,
            "max_steps": request["steps"],
            "steps": [],
            "anchor": [],
        }
        for number, batch in enumerate(golden["workload"]["batches"])
        for request in batch["requests"]
    ]
    texts: dict[str, str] = {}
    for step in golden["steps"]:
        token, logprob, probes, values = (step[name] for name in ("token", "logprob", "probes", "values"))
        if step["request"] < 0 or len(probes) != len(values):
            raise LookupError
        # The oracle may outrank the chosen token, which is left out only if all K tie with it.
        top = [
            logprob if probe == token or token not in probes else x if x == "-inf" else min(x, logprob)
            for probe, x in zip(probes, values, strict=True)
        ]
        own = {name: step[name] for name in (*_OF_BOTH, "vocab_nonfinite") if name in step}
        request = requests[step["request"]]
        request["steps"].append(
            {"token": token, "logprob": logprob, "top_ids": probes, "top_logprobs": top} | own
        )
        request["anchor"].append(
            {"probe_logprobs": values} | {k: step[k] for k in _OF_THE_ANCHOR if k in step}
        )
        texts |= {str(token): step["text"]} if step.get("text") is not None else {}
    case = {name: value for name, value in golden["case"].items() if value is not None}
    case |= {"reference": _respelt(case["reference"])} if "reference" in case else {}
    return {
        **golden,
        **golden["reference"],
        "requests": requests,
        "texts": texts,
        "case": case,
        "seed": case.get("seed", 0),
    }
