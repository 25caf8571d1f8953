"""Where a float32 candidate was seen to round to half precision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphparity.stats.modules import ModuleReport

HALF_CASTS = "casts_to"  # in a part's evidence: the dtype, by module


def half_casts(evidence: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {
        module: dtype for counts in evidence.values() for module, dtype in counts.get(HALF_CASTS, {}).items()
    }


def without_casting_modules(report: ModuleReport, casts: Mapping[str, str]) -> ModuleReport:
    """Leave them to the half-precision check, with the modules inside and around them."""

    def casts_there(module: str) -> bool:
        pairs = ((f"{module}.", f"{other}.") for other in casts)
        return "" in casts or any(one.startswith(other) or other.startswith(one) for one, other in pairs)

    excused = [each.module for each in report.wrong if casts_there(each.module)]
    wrong = tuple(each for each in report.wrong if each.module not in excused)
    return replace(report, wrong=wrong, unjudged=(*report.unjudged, *excused))
