"""The audit on one model, in float32 and in bfloat16 with its twin.

    python benchmarks/detection.py tiny:llama

The twin of the bfloat16 audit is the float32 audit, so what that one caught is not run again.
"""

import argparse
from dataclasses import replace

from graphparity.audit import Detection, run_audit
from graphparity.checks.api import make_case
from graphparity.reports.terminal import render_audit
from graphparity.results.text import render_check
from graphparity_modes.faults.library import catalogue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--mode", default="graph")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    faults = [name for name, change in catalogue().items() if not change.harmless]
    case = make_case(arguments.model, arguments.mode, device=arguments.device)
    full = run_audit(case, faults)
    print(render_check(full.clean[0]), render_audit(full), sep="\n\n", flush=True)
    caught = {trial.change.name for trial in full.trials if trial.measured is Detection.CAUGHT}
    half = run_audit(
        replace(case, dtype="bfloat16", twin=False), [name for name in faults if name not in caught]
    )
    print(render_check(half.clean[0]), render_audit(half), sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
