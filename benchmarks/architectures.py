"""Tiny models of many architectures, under `graph` and under real Inductor.

    python benchmarks/architectures.py [ARCH...]

`graph` gets the default workload. `compile` gets one batch that crosses the sliding window, so that it
needs two graphs; it runs for each seed, and those runs are the false-alarm sweep's Inductor checks.
"""

import argparse
import sys

from graphparity import Result, check
from graphparity.base.check import Check

ARCHITECTURES = {
    "llama": "grouped-query attention",
    "qwen2": "grouped-query attention with biases",
    "qwen3": "normalised queries and keys",
    "mistral": "sliding window",
    "gemma2": "soft-capping, alternating windows",
    "gpt2": "learned positions",
    "opt": "learned positions with an offset",
    "bloom": "ALiBi",
    "falcon": "multi-query attention",
    "gpt_neox": "partial rotary, parallel residual",
    "mixtral": "mixture of experts",
    "gpt_oss": "mixture of experts, attention sinks",
    "deepseek_v3": "latent attention, grouped experts",
    "lfm2": "convolution hybrid",
    "bamba": "state-space hybrid",
}
PROMPTS = ["The tide goes out twice a day", "def count_words(text):", "Seven times"]


def cell(checks: list[Check]) -> str:
    failed = next((one for one in checks if not one.ok), None)
    if failed:
        print(Result((failed,)), file=sys.stderr)
        return str(failed.verdict)
    breaks = max(one.evidence.get("compile", {}).get("graph_breaks", 0) for one in checks)
    return f"pass, {max(one.tally.margin for one in checks):.2f}" + (
        f" ({breaks} graph breaks)" if breaks else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1000, 1001])
    arguments = parser.parse_args()
    common = {"dtype": arguments.dtype, "device": arguments.device, "twin": False}
    print("| `tiny:` | What it has | `graph` | `compile` |\n|---|---|---|---|")
    for name in arguments.architectures:
        captured = check(f"tiny:{name}", "graph", **common).checks
        models = (f"tiny:{name},seed={seed}" for seed in arguments.seeds)
        compiled = [
            check(model, "compile", prompts=PROMPTS, steps=32, **common).checks[0] for model in models
        ]
        print(
            f"| {name} | {ARCHITECTURES.get(name, '')} | {cell(list(captured))} | {cell(compiled)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
