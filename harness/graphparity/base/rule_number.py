"""Golden files and traces name the rule that they were written under, and are held to it."""

from dataclasses import replace
from typing import Any

from graphparity.base.case import Case

FIRST_RULE = 1  # of a file that names none
RULE = 2


def under_rule(case: Case, rule: int) -> Case:
    """The case as it must run to be compared with a file of this rule."""
    return replace(case, round_all_weights=True, modules=bool(case.modules)) if rule == FIRST_RULE else case


def newer_rule(fields: dict[str, Any]) -> str | None:
    """Why a later release's file cannot be read. Ask before its fields or its checksum are judged."""
    if type(rule := fields.get("rule")) is int and rule > RULE:
        return f"was written under rule {rule}, newer than {RULE}; upgrade graphparity"
    return None
