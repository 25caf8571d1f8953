"""Tiny models of many architectures, under `graph`, `serve` and real Inductor.

    python benchmarks/architectures.py [ARCH...]

`graph` and `serve` get the default workload. `compile` gets one batch that crosses the sliding window, so
that it needs two graphs.
"""

import argparse
import sys

from graphparity import Result, check
from graphparity.results.check import Check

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
ONE_BATCH = {
    "prompts": ["The tide goes out twice a day", "def count_words(text):", "Seven times"],
    "steps": 32,
}


def cell(one: Check) -> str:
    if not one.ok:
        print(Result((one,)), file=sys.stderr)
        return str(one.verdict)
    breaks = one.evidence.get("compile", {}).get("graph_breaks", 0)
    return f"pass, {one.tally.margin:.2f}" + f" ({breaks} graph breaks)" * bool(breaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--modes", nargs="+", default=["graph", "serve", "compile"])
    arguments = parser.parse_args()
    common = {"dtype": arguments.dtype, "device": arguments.device, "twin": False}
    print("| `tiny:` | What it has |", *(f"`{mode}` |" for mode in arguments.modes))
    print("|---" * (2 + len(arguments.modes)) + "|")
    for name in arguments.architectures:
        checks = [
            check(f"tiny:{name}", mode, **common, **ONE_BATCH if mode == "compile" else {}).checks[0]
            for mode in arguments.modes
        ]
        print(
            f"| {name} | {ARCHITECTURES.get(name, '')} |", *(f"{cell(one)} |" for one in checks), flush=True
        )
        print(*(f"{one.mode}: {one.seconds:.1f} s" for one in checks), file=sys.stderr)


if __name__ == "__main__":
    main()
