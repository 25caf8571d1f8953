"""Right programs under tensor parallelism, speculation and dynamic quantization. A mismatch is a false alarm.

    python benchmarks/fast_paths.py --seeds 40

Each seed draws a tiny model, a dtype and a few prompts.
"""

import argparse
import random
import sys
from collections import defaultdict
from collections.abc import Iterator

from graphparity import SHORT_PROMPTS, Verdict, check
from graphparity.results.check import Check
from graphparity.results.text import render_check

ARCHITECTURES = ("llama", "qwen2", "mistral", "qwen3", "starcoder2")
DTYPES = ("float32", "bfloat16", "float16")


def checks(seed: int) -> Iterator[tuple[str, Check]]:
    draw = random.Random(seed)
    model = f"tiny:{draw.choice(ARCHITECTURES)},seed={seed}"
    prompts = draw.sample(SHORT_PROMPTS, draw.randint(2, 6))
    options = {"prompts": prompts, "dtype": DTYPES[seed % 3], "twin": False}
    few = {"steps": draw.choice([3, 8, 16]), **options}
    yield "tp", check(model, "tp", **few).checks[0]
    yield "draft", check(model, f'draft(model="{model},layers=2")', **options).checks[0]
    other_attention = 'inject("unfused-attention")'
    yield "int8-dynamic", check(model, other_attention, quantization="int8-dynamic", **few).checks[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    by_kind: dict[str, list[Check]] = defaultdict(list)
    for seed in range(parser.parse_args().seeds):
        for kind, found in checks(seed):
            by_kind[kind].append(found)
            if not found.ok:
                print(render_check(found), flush=True)
    for kind, every in by_kind.items():
        counts = ", ".join(f"{sum(c.verdict is verdict for c in every)} {verdict}" for verdict in Verdict)
        print(f"{kind}: {counts}; the worst error is {max(c.tally.margin for c in every):.0%} of its limit")
    return int(any(found.findings for every in by_kind.values() for found in every))


if __name__ == "__main__":
    sys.exit(main())
