"""Size limits on inputs. docs/inputs.md lists these; each stands well above real use."""

from typing import Any

from graphparity.errors import UsageError

MAX_FILE_BYTES = 256 * 2**20
MAX_CONFIG_BYTES = 8 * 2**20  # tomllib reads a few megabytes a second
MAX_ROLLOUT_LINE_BYTES = 64 * 2**20  # characters; the file itself may be of any size
MAX_NESTING = 64
MAX_PROMPTS = 100_000
MAX_PROMPT_LENGTH = 10_000_000  # characters or token ids
MAX_STEPS = 100_000
MAX_TOP_K = 1000
MAX_BATCH_SIZE = 4096
MAX_COMPARED_VALUES = 200_000_000  # each costs 24 bytes in each side's trace
MAX_TABLE_CHECKS = 10_000
LARGEST_TOKEN_ID = 2**31 - 1


def too_deep(where: object) -> UsageError:
    return UsageError(f"{where} is nested too deep, over the limit of {MAX_NESTING} levels; flatten it")


def require_shallow(data: Any, where: object) -> None:
    """Refuse data nested over MAX_NESTING deep. It iterates, since recursion would itself overflow."""
    level = [data]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        if not (level := [item for items in inner for item in items if _nests(item)]):
            return
    raise too_deep(where)


def require_comparable_size(steps: int, top_k: int) -> None:
    """Refuse a workload with too many values to compare. `steps` is the total over all requests."""
    if steps * top_k > MAX_COMPARED_VALUES:
        raise UsageError(
            f"{steps:,} steps in all, times the top {top_k}, are over the limit of {MAX_COMPARED_VALUES:,} "
            "compared values; use fewer prompts or steps, or a smaller top_k"
        )


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)
