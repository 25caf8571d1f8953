"""Harmless checks over seeds, dtypes, architectures and workloads. Any mismatch is a false alarm.

    python benchmarks/false_alarms.py tiny --first-seed 3000 --seeds 100 --log sweep.jsonl

Each seed draws one model, dtype and workload. `tiny` tries `graph` and every harmless change on it,
`inductor` tries real Inductor, `pretrained` tries three changes on a real model, and `serve` tries six
schedulers on the workload that was built for the first. `sampled` tries one right sampler.
`requests` tries ten modes on requests with second turns, adapters and images.
A seed that is in the log is not run again, and the table covers the whole log.
The limits were set on seeds below 1000.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from architectures import ARCHITECTURES

from graphparity import SHORT_PROMPTS, Verdict
from graphparity.audit import with_change
from graphparity.base.precisions import DTYPES
from graphparity.case import Case
from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.flow.memo import Memo
from graphparity.mode import Mode, parse_mode
from graphparity.results.check import Check
from graphparity.results.text import render_check
from graphparity_modes.faults.library import catalogue

EXPERTS = ("mixtral", "gpt_oss", "deepseek_v3")
VISION = ("llava", "idefics3", "qwen2_vl", "qwen2_5_vl")
PRETRAINED = ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2")
HARMLESS = [with_change(Mode(), name) for name, change in catalogue().items() if change.harmless]
SAMPLED_MODES = {  # and their shares
    "graph": 3,
    'inject("split-matmul")': 3,
    'inject("unfused-attention")': 3,
    "generate()": 3,
    "serve(budget=128)": 1,
    "ngram": 2,
    'draft(model="tiny:llama,layers=1")': 1,
}


def is_capturable(architecture: str, dtype: str, device: str) -> bool:
    """These steps copy to or from the host, which a CUDA graph refuses."""
    waits = architecture == "falcon" or (architecture in EXPERTS and dtype != "bfloat16")
    return not (waits and device.startswith("cuda"))


def tiny(seed: int, dtype: str, device: str) -> tuple[Case, list[Mode]]:
    draw = random.Random(seed)
    (workload,) = draw.choices([few_prompts(draw), {"effort": "quick"}, {}], weights=[25, 11, 4])
    architecture = draw.choice(list(ARCHITECTURES))
    case = make_case(f"tiny:{architecture},seed={seed}", "graph", dtype=dtype, device=device, **workload)
    return case, [parse_mode("graph")] * is_capturable(architecture, dtype, device) + HARMLESS


def inductor(seed: int, dtype: str, device: str) -> tuple[Case, list[Mode]]:
    """One batch, so that it needs two graphs. The architectures take turns."""
    model = f"tiny:{list(ARCHITECTURES)[seed % len(ARCHITECTURES)]},seed={seed}"
    prompts = random.Random(seed).sample(SHORT_PROMPTS, 3)
    case = make_case(model, "compile", dtype=dtype, device=device, prompts=prompts, steps=24)
    return case, list(case.modes)


def pretrained(seed: int, dtype: str, device: str) -> tuple[Case, list[Mode]]:
    draw = random.Random(seed)
    case = make_case(PRETRAINED[seed // 2 % 2], "graph", dtype=dtype, device=device, **few_prompts(draw))
    return case, draw.sample(HARMLESS, 3)


def serve(seed: int, dtype: str, device: str) -> tuple[Case, list[Mode]]:
    draw = random.Random(seed)
    architecture = draw.choice([*ARCHITECTURES, "qwen3_5_text"])
    specs = [
        f"serve(block={draw.choice([4, 7, 16, 32])}, budget={draw.choice([17, 32, 48, 100])}, "
        f"prefix_cache={draw.random() < 0.8})"
        for _ in range(6)
    ]
    case = make_case(f"tiny:{architecture},seed={seed}", specs[0], dtype=dtype, device=device, effort="quick")
    return case, list(map(parse_mode, dict.fromkeys(specs)))


def sampled(seed: int, dtype: str, device: str) -> tuple[Case, list[Mode]]:
    draw = random.Random(seed)
    sampling = {"temperature": draw.choice([0.5, 0.7, 1.0, 1.3])}
    cuts = {"top_p": [0.5, 0.9, 0.99], "top_k": [5, 50], "min_p": [0.02, 0.1]}
    sampling |= {name: draw.choice(values) for name, values in cuts.items() if draw.random() < 0.45}
    (mode,) = draw.choices(list(SAMPLED_MODES), list(SAMPLED_MODES.values()))
    model = f"tiny:{draw.choice(['llama', 'qwen3', 'gemma2', 'gpt2', 'mixtral', 'phi3'])},seed={seed}"
    case = make_case(model, mode, dtype=dtype, device=device, sampling=sampling, effort="quick")
    return case, list(case.modes)


def requests(seed: int, dtype: str, device: str) -> tuple[Case, list[Mode]]:
    """Conversations on any model, adapters on most, and images on half."""
    draw = random.Random(seed)
    architecture = draw.choice(
        VISION if seed % 2 else ("llama", "qwen3", "gemma2", "gpt2", "lfm2", "mixtral")
    )
    adapters = draw.choice([None, 2, 3, 5])
    model = f"tiny:{architecture},seed={seed}"
    case = make_case(
        model, "graph", dtype=dtype, device=device, effort="quick", adapters=adapters, modules=False
    )
    return case, [parse_mode("graph"), parse_mode("serve"), *draw.sample(HARMLESS, 8)]


def few_prompts(draw: random.Random) -> dict[str, object]:
    return {"prompts": draw.sample(SHORT_PROMPTS, draw.randint(2, 8)), "steps": draw.choice([2, 3, 8, 16])}


SWEEPS = {sweep.__name__: sweep for sweep in (tiny, inductor, pretrained, serve, sampled, requests)}


def harmless_checks(
    seed: int, device: str = "cpu", dtypes: tuple[str, ...] = DTYPES, sweep: str = "tiny"
) -> Iterator[Check]:
    case, modes = SWEEPS[sweep](seed, dtypes[seed % len(dtypes)], device)
    case, memo = replace(case, twin=False, seed=seed), Memo()
    for together in [modes] if sweep == "serve" else [[mode] for mode in modes]:
        checks = run_case(replace(case, modes=tuple(together)), memo=memo).checks
        yield from (check for check in checks if check.evidence.get("inject", {}).get("fired") != 0)


def summary(check: Check) -> dict[str, object]:
    named = {"model": check.model, "dtype": check.dtype, "mode": check.mode, "verdict": str(check.verdict)}
    return named | {"steps": check.tally.steps, "widened": check.tally.jumpy, "margin": check.tally.margin}


def read_log(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", nargs="?", choices=SWEEPS, default="tiny")
    parser.add_argument("--first-seed", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--log", type=Path, default=Path("false_alarms.jsonl"))
    arguments = parser.parse_args()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        if any((line["sweep"], line["seed"]) == (arguments.sweep, seed) for line in read_log(arguments.log)):
            continue
        checks = list(harmless_checks(seed, arguments.device, tuple(arguments.dtypes), arguments.sweep))
        for check in checks:
            if not check.ok:
                print(render_check(check), flush=True)
        with arguments.log.open("a") as log:
            line = {"sweep": arguments.sweep, "seed": seed, "checks": list(map(summary, checks))}
            print(json.dumps(line), file=log)
    rows = defaultdict(list)
    for line in read_log(arguments.log):
        for check in line["checks"]:
            rows[line["sweep"], check["dtype"]].append(check)
    print("| Sweep | dtype | Checks | False alarms | Unverified | Worst margin | Widened steps |")
    print("|---" * 7 + "|")
    for (sweep, dtype), checks in sorted(rows.items()):
        alarms, unverified = (sum(c["verdict"] == v for c in checks) for v in ("mismatch", "unverified"))
        worst, widened = max(c["margin"] for c in checks), sum(c["widened"] for c in checks)
        print(f"| {sweep} | {dtype} | {len(checks)} | {alarms} | {unverified} | {worst:.2f} | {widened} |")
    return Verdict.worst(Verdict(check["verdict"]) for checks in rows.values() for check in checks).exit_code


if __name__ == "__main__":
    sys.exit(main())
