"""The flags by which each engine's scheduler is set."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SchedulerFlags:
    """The first of several spellings is the one to write."""

    budget: tuple[str, ...]
    block: str = ""
    pool: str = ""
    pool_in_blocks: bool = False  # or else in tokens
    rows: str = ""  # which may not exceed the budget
    no_cache: str = ""
    smallest_budget: int = 1
    budget_in_blocks: bool = False  # it must be a multiple of the block


SCHEDULERS = {
    "vllm": SchedulerFlags(
        ("--max-num-batched-tokens",),
        "--block-size",
        "--num-gpu-blocks-override",
        pool_in_blocks=True,
        rows="--max-num-seqs",
        no_cache="--no-enable-prefix-caching",
    ),
    "sglang": SchedulerFlags(
        ("--chunked-prefill-size",),
        "--page-size",
        "--max-total-tokens",
        no_cache="--disable-radix-cache",
        budget_in_blocks=True,
    ),
    "llamacpp": SchedulerFlags(("-b", "--batch-size", "-ub", "--ubatch-size"), smallest_budget=32),
}
