"""`explain` on each of the audit's faults that sits in one module.

python benchmarks/explaining.py [MODEL]
"""

import argparse
import tempfile
import time
from pathlib import Path

from graphparity import check
from graphparity.base.words import silent
from graphparity.explain.explanation import Explanation
from graphparity.explain.stages import choose_check, explain

# Each with the part of a mode that it needs.
FAULTS = {
    "wrong-epsilon": "",
    "attention-scale": "",
    "hidden-downcast": "",
    "dirty-accumulator": "",
    "tail-rows-skipped": "",
    "stride-ignored": "",
    "vocabulary-tail": "",
    "weights-move": "+graph",
    "stale-compiled-constant": '+compile(backend="eager")',
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="tiny:llama")
    model = parser.parse_args().model
    print("| Fault | Put in | Named | Trigger | Seconds |\n|---|---|---|---|---|")
    for name, rest in FAULTS.items():
        found = Explanation(choose_check(check(model, f'inject("{name}"){rest}', effort="quick")))
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            explain(found, Path(folder, "test_it.py"), 900, silent)
        truth, seconds = found.check.evidence["inject"]["module"], time.monotonic() - started
        trigger = found.trigger + ("" if found.confirmed else " (not confirmed)")
        print(f"| {name} | {truth} | {found.module or found.place} | {trigger} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
