"""How sharp a bfloat16 check is with no twin, and what that costs against an earlier release.

    python benchmarks/half_precision.py [--only ROW ...] [--release COMMIT]

Run it in a git clone, on an idle machine.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from stopwatch import measure

from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.flow.memo import Memo
from graphparity.mode import parse_mode
from graphparity.results.check import Check

ROOT = Path(__file__).parent.parent
EXPERTS = ("tiny:mixtral", "tiny:gpt_oss", "tiny:deepseek_v3")
ONE_LAYER = 1.02


def scale_attention(model) -> None:
    _middle(model).self_attn.scaling *= ONE_LAYER


def scale_branch(model) -> None:
    _middle(model).mlp.register_forward_hook(lambda module, inputs, output: output * ONE_LAYER)


def _middle(model):
    return model.model.layers[len(model.model.layers) // 2]


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.model, self.release, self._memo = arguments.model, arguments.release, Memo()

    def check(self, mode: str, model: str | None = None, **options: object) -> Check:
        case = make_case(model or self.model, "graph", dtype="bfloat16", twin=False, **options)
        return run_case(replace(case, modes=(parse_mode(mode),)), memo=self._memo).checks[0]

    def limits(self) -> None:
        check = self.check("graph")
        tally = check.tally
        show("graph", check)
        print(
            f"  limit for one log-probability: median {tally.median_limit:.3g}, worst {tally.sensitivity:.3g}"
        )
        for name, size in tally.smallest_fits.items():
            print(f"  smallest error found in the {name}: {size:.2%}")

    def fits(self) -> None:
        for mode in ('inject("half-attention-scale", size=0.02)', 'inject("half-rope-base", size=0.1)'):
            show(mode, self.check(mode, modules=False))

    def modules(self) -> None:
        for name in ("scale_attention", "scale_branch"):
            show(name, self.check(f'patch("half_precision:{name}")', effort="quick"))

    def experts(self) -> None:
        for model in EXPERTS:
            check = self.check("graph", model)
            show(f"{model}, {check.tally.jumpy} of {check.tally.steps} limits widened", check)

    def time(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.run(
                ["git", "archive", self.release], cwd=ROOT, capture_output=True, check=True
            )
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            theirs, ours = (self._seconds(source, Path(folder)) for source in (Path(folder), ROOT))
        print(f"  graph with its twin: {ours / theirs:.2f}x ({ours:.0f} s against {theirs:.0f} s)")

    def _seconds(self, source: Path, scratch: Path) -> float:
        python = ["env", f"PYTHONPATH={source / 'harness'}:{source / 'compile_modes'}", sys.executable]
        flags = ["--mode", "graph", "--dtype", "bfloat16", "--quiet"]
        return measure([*python, "-m", "graphparity", "check", self.model, *flags], scratch).seconds


ROWS = {row.__name__: row for row in (Bench.limits, Bench.fits, Bench.modules, Bench.experts, Bench.time)}


def show(name: str, check: Check) -> None:
    print(f"  {name}: {check.verdict}, margin {check.tally.margin:.2f}", *check.reasons)
    for finding in check.findings:
        if finding.kind in ("likely-error", "module"):
            print(f"    {finding.message}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--release", default="e2926fc")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    bench = Bench(arguments)
    for name in arguments.only:
        print(name)
        ROWS[name](bench)


if __name__ == "__main__":
    main()
