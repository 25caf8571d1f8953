"""Harmless checks over seeds, dtypes, architectures and workloads. Any mismatch is a false alarm.

    python benchmarks/false_alarms.py --first-seed 2000 --seeds 140

Each seed draws one model, dtype and workload, and tries every harmless change on it. The tolerances were
set on seeds below 1000.
"""

import argparse
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from architectures import ARCHITECTURES

from graphparity import SHORT_PROMPTS, Verdict
from graphparity.audit.trials import with_change
from graphparity.base.case import DTYPES
from graphparity.base.check import Check
from graphparity.base.mode import Mode, parse_mode
from graphparity.base.text import render_check
from graphparity.flow.api import make_case
from graphparity.flow.memo import Memo
from graphparity.flow.run import run_case
from graphparity_modes.faults.library import catalogue

EXPERTS = ("mixtral", "gpt_oss", "deepseek_v3")


def is_capturable(architecture: str, dtype: str, device: str) -> bool:
    """These steps copy to or from the host, which a CUDA graph refuses."""
    waits = architecture == "falcon" or (architecture in EXPERTS and dtype != "bfloat16")
    return not (waits and device.startswith("cuda"))


def harmless_checks(seed: int, device: str = "cpu") -> Iterator[Check]:
    draw = random.Random(seed)
    few = {"prompts": draw.sample(SHORT_PROMPTS, draw.randint(2, 8)), "steps": draw.choice([2, 3, 8, 16])}
    (workload,) = draw.choices([few, {"effort": "quick"}, {}], weights=[25, 11, 4])
    architecture = draw.choice(list(ARCHITECTURES))
    model = f"tiny:{architecture},seed={seed}"
    case = make_case(model, "graph", dtype=DTYPES[seed % 3], device=device, seed=seed, **workload)
    changes = [with_change(Mode(), name) for name, change in catalogue().items() if change.harmless]
    memo = Memo()
    captured = [parse_mode("graph")] if is_capturable(architecture, case.dtype, device) else []
    for mode in (*captured, *changes):
        (check,) = run_case(replace(case, modes=(mode,), twin=False), memo=memo).checks
        if check.evidence.get("inject", {}).get("fired") != 0:
            yield check


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=140)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    by_dtype: dict[str, list[Check]] = defaultdict(list)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        for check in harmless_checks(seed, arguments.device):
            by_dtype[check.dtype].append(check)
            tally = check.tally
            print(
                check.model,
                check.dtype,
                check.mode,
                tally.steps,
                tally.jumpy,
                f"{tally.margin:.3f}",
                file=sys.stderr,
            )
            if not check.ok:
                print(render_check(check), flush=True)
    print(
        "| dtype | checks | false alarms | unverified | worst error over its limit |\n|---|---|---|---|---|"
    )
    for dtype, checks in sorted(by_dtype.items()):
        alarms, unverified = (
            sum(c.verdict is v for c in checks) for v in (Verdict.MISMATCH, Verdict.UNVERIFIED)
        )
        worst = max(check.tally.margin for check in checks)
        print(f"| {dtype} | {len(checks)} | {alarms} | {unverified} | {worst:.2f} |")
    return Verdict.worst(check.verdict for checks in by_dtype.values() for check in checks).exit_code


if __name__ == "__main__":
    sys.exit(main())
