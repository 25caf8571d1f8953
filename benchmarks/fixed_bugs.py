"""Real bugs that have a released fix: the check must fail before it, at that bug's trigger, and pass after.

    python benchmarks/fixed_bugs.py --work DIR

Each release of transformers is installed into DIR once.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from graphparity import check
from graphparity.hunt.screen import trigger_of
from graphparity.runner import Facts

BEFORE, AFTER = "5.17.0", "5.27.1"
# Each one's mode, options and trigger, or under sampling its finding's kind. The model is a Llama.
BUGS = {
    "a second turn in chunks feeds its old tokens again": (
        "generate(prefill_chunk_size=8)",
        {},
        "a second turn",
    ),
    "a cache that was reset keeps its length": (
        "generate",
        {"reference": "generate(use_cache=False)"},
        "a new conversation on a used cache",
    ),
    "a repetition penalty counts the padding": (
        "generate",
        {"sampling": "temperature=0, repetition_penalty=1.5"},
        "sampling-outside",
    ),
}


def installed(version: str, work: Path) -> str:
    if not (folder := work / version).exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
        subprocess.run([*pip, f"transformers=={version}"], check=True)
    return str(folder.absolute())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("fixed_bugs"))
    work, held = parser.parse_args().work, 0
    for name, (mode, options, trigger) in BUGS.items():
        before, after = (
            check("tiny:llama", mode, env={"PYTHONPATH": installed(version, work)}, **options).checks[0]
            for version in (BEFORE, AFTER)
        )
        triggers = {
            trigger_of(before.workload, Facts(0, 0), each.request or 0, 0) if before.workload else each.kind
            for each in before.findings
        }
        held += trigger in triggers and after.ok
        print(f"{name}: {before.verdict} on {BEFORE}, at {sorted(triggers)}; {after.verdict} on {AFTER}")
    print(f"{held} of {len(BUGS)} fail before their fix and pass after it")
    return held < len(BUGS)


if __name__ == "__main__":
    sys.exit(main())
