"""What vLLM's workers counted, against what the user asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphparity_modes.engines.driving import Account
from graphparity_modes.engines.vllm.part import Vllm


def weigh(part: Vllm, reports: Sequence[Mapping[str, Any]], captures_graphs: bool) -> Account:
    """Check that the requested fast paths ran. `captures_graphs` is vLLM's own choice for this platform."""
    first = reports[0]
    compiled = all(report["compiled"] for report in reports)
    replays = min(report["calls"].get("replays", 0) for report in reports)
    account = Account(counts={"compiled": compiled, **first["calls"], "captures": first["captures"]})
    account.features = {
        "compilation": compiled,
        "graph replay": replays > 0,
        "workers": len(reports) > 1 and str(len(reports)),
        "attention": first["attention"] or False,
    }
    if part.options.get("enforce_eager"):
        if any(report["compiled"] or report["calls"].get("replays") for report in reports):
            account.doubts.append("vLLM compiled the model or replayed graphs, in spite of enforce_eager")
        if _asks_for_graphs(part) or _asks_to_compile(part):
            account.doubts.append("enforce_eager turned off the fast path that the other keys ask for")
        return account
    # A plugin may have a fast path of its own that nothing here can see, and only that can be waived.
    blind = part.waive_evidence and "replays" not in first["calls"] and not first["device"].startswith("cpu")
    if not replays and not blind and (captures_graphs or _asks_for_graphs(part)):
        account.doubts.append(
            f"vLLM replayed no graph on {first['device']}, so the graph mode was not tested"
        )
    elif not compiled and not blind and (_asks_to_compile(part) or not replays):
        account.doubts.append("vLLM ran its model eagerly; if that is meant, say so with enforce_eager=True")
    return account


def _asks_for_graphs(part: Vllm) -> bool:
    mode = part.compilation("cudagraph_mode")
    return bool(part.compilation("cudagraph_capture_sizes")) if mode is None else _is_on(mode)


def _asks_to_compile(part: Vllm) -> bool:
    return _is_on(part.compilation("mode")) or _is_on(part.compilation("level"))


def _is_on(setting: Any) -> bool:
    """Whether a mode is enabled. vLLM takes it as an enum member, a name or a number."""
    return str(getattr(setting, "name", setting)).upper() not in ("NONE", "0")
