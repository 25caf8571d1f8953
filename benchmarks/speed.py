"""Time and memory, as ratios to a hand-written test and to other runs on the same machine.

    python benchmarks/speed.py BASELINE.py PROMPTS.txt [--only ROW ...]

BASELINE.py is run as `python BASELINE.py MODEL PROMPTS.txt`. It compares 3 tokens of each prompt between
eager and torch.compile, and exits 0. Leave the machine idle: all rows take about 45 minutes on 2 cores.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from stopwatch import Measurement, measure

STEPS, ATOL = 3, 0.0689
FOUR_MODES = ("compile", "graph", "compile+graph", "ngram")
MIB = 2**20


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.model, self.repeats, self.scratch = arguments.model, arguments.repeats, scratch
        self.script, self.prompts = arguments.baseline, arguments.prompts
        self.cache = arguments.cache or scratch / "cache"
        self.own_job = ["--prompts", self.prompts, "--steps", STEPS, "--atol", ATOL, "--mode", "compile"]
        self._baseline_seconds: list[float] = []

    def baseline(self, cache: Path | None = None, memory: bool = False) -> Measurement:
        return measure([sys.executable, self.script, self.model, self.prompts], cache or self.cache, memory)

    def check(self, *flags: object, cache: Path | None = None, memory: bool = False) -> Measurement:
        command = ["check", self.model, "--quiet", "--json", self.scratch / "result.json", *flags]
        return measure([sys.executable, "-m", "graphparity", *command], cache or self.cache, memory)

    def outside_the_model(self, *flags: object) -> Measurement:
        """A check that also notes when any side was loading, compiling or in a forward pass."""
        log = self.scratch / "spans"
        log.write_text("")
        command = [Path(__file__).with_name("spans.py"), log, "check", self.model, "--quiet", *flags]
        run = measure([sys.executable, *command, "--json", self.scratch / "result.json"], self.cache)
        spans = sorted(tuple(map(float, line.split())) for line in log.read_text().splitlines())
        busy, reached = 0.0, 0.0
        for start, end in spans:
            busy, reached = busy + max(0.0, end - max(start, reached)), max(reached, end)
        starting = spans[0][0] - run.started
        print(
            f"  outside loading, compiling and forward passes: {1 - busy / run.seconds:.1%} of "
            f"{run.seconds:.1f} s ({starting:.1f} s of imports, {run.seconds - busy - starting:.1f} s else)"
        )
        return run

    def compared_steps(self) -> int:
        checks = json.loads((self.scratch / "result.json").read_text())["checks"]
        return sum(check["tally"]["steps"] for check in checks)

    def in_turns(self, name: str, cache: Callable[[], Path]) -> list[float]:
        """The baseline's own job, done by each in turn, since a machine's speed drifts. Returns its times."""
        pairs = [
            (self.check(*self.own_job, cache=cache()).seconds, self.baseline(cache()).seconds)
            for _ in range(self.repeats)
        ]
        ours, theirs = map(list, zip(*pairs, strict=True))
        print("  pairs:", ", ".join(f"{mine:.1f}/{other:.1f}" for mine, other in pairs))
        show_ratio(name, statistics.median(ours), statistics.median(theirs))
        return theirs

    def cold(self) -> None:
        def empty() -> Path:
            return Path(tempfile.mkdtemp(dir=self.scratch))

        self.in_turns("cold caches", empty)

    def warm(self) -> None:
        self.baseline()  # these two only fill the cache
        self.check(*self.own_job)
        self._baseline_seconds = self.in_turns("warm cache", lambda: self.cache)
        peaks = self.check(*self.own_job, memory=True), self.baseline(memory=True)
        show_ratio("peak memory", *(run.peak_bytes / MIB for run in peaks), unit="MiB")
        self.outside_the_model(*self.own_job)

    def default(self) -> None:
        if not self._baseline_seconds:
            self._baseline_seconds = [self.baseline().seconds for _ in range(2)][1:]
        print(f"  filling the cache: {self.check('--mode', 'compile').seconds:.0f} s")
        seconds = self.outside_the_model("--mode", "compile").seconds
        tokens = STEPS * len(self.prompts.read_text().splitlines())
        theirs = tokens / statistics.median(self._baseline_seconds)
        show_ratio(f"{self.compared_steps()} tokens", self.compared_steps() / seconds, theirs, "a second")

    def modes(self) -> None:
        job = ["--prompts", self.prompts, "--steps", 32]
        together = [*job, *(word for mode in FOUR_MODES for word in ("--mode", mode))]
        print(f"  filling the cache: {self.check(*together).seconds:.0f} s")
        apart = [self.check(*job, "--mode", mode).seconds for mode in FOUR_MODES]
        print("  apart:", ", ".join(f"{mode} {s:.1f} s" for mode, s in zip(FOUR_MODES, apart, strict=True)))
        show_ratio("four modes in one call", self.check(*together).seconds, sum(apart))

    def scale(self) -> None:
        def run(requests: int, steps: int) -> Measurement:
            texts = self.prompts.read_text().splitlines()
            prompts = json.dumps([f"{n}. {texts[n % len(texts)]}" for n in range(requests)])
            return self.check("--prompt-json", prompts, "--steps", steps, "--mode", "graph", memory=True)

        small = run(8, 32)
        for name, large in (("requests", run(80, 32)), ("steps", run(8, 320))):
            show_ratio(f"ten times the {name}", large.seconds, small.seconds)
            show_ratio("  their peak memory", large.peak_bytes / MIB, small.peak_bytes / MIB, "MiB")


ROWS = {row.__name__: row for row in (Bench.cold, Bench.warm, Bench.default, Bench.modes, Bench.scale)}


def show_ratio(name: str, ours: float, theirs: float, unit: str = "s") -> None:
    print(f"  {name}: {ours / theirs:.2f}x ({ours:.4g} against {theirs:.4g} {unit})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs of the baseline's own job")
    parser.add_argument("--cache", type=Path, help="keep the warm Inductor cache here")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        for name in arguments.only:
            print(name)
            ROWS[name](bench)


if __name__ == "__main__":
    main()
