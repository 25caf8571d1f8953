"""Time and memory, as ratios to a hand-written test, to release 8c77480 and to other runs here.

    python benchmarks/speed.py [--only ROW ...]

It needs the repository's history, for the release. Leave the machine idle: all rows take about 75 minutes
on 2 cores. No baseline is kept between runs unless a row says so.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stopwatch import Measurement, measure

STEPS, ATOL = 3, 0.0689
FOUR_MODES = ("compile", "graph", "compile+graph", "ngram")
MIB = 2**20
HERE, RELEASE = Path(__file__).parent, "8c77480"
PASSES = ("prefill", "decode", "score", "port_logits")
PATCH = 'patch("fused_norm:{}")'


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.model, self.repeats, self.scratch = arguments.model, arguments.repeats, scratch
        self.script, self.prompts = HERE / "hand_written_check.py", HERE / "prompts.txt"
        self.cache = arguments.cache or scratch / "cache"
        self.own_job = ["--prompts", self.prompts, "--steps", STEPS, "--atol", ATOL, "--mode", "compile"]
        self.kernel = Path(shutil.copy(HERE.parent / "examples" / "fused_norm.py", scratch))
        self.table: list[str] = []
        self._first_runs: list[float] = []

    def baseline(self, cache: Path | None = None, memory: bool = False) -> Measurement:
        return measure([sys.executable, self.script, self.model, self.prompts], cache or self.cache, memory)

    def check(self, *flags: object, cache: Path | None = None, **options: Any) -> Measurement:
        command = ["check", self.model, "--quiet", "--json", self.scratch / "result.json", *flags]
        return measure([sys.executable, "-m", "graphparity", *command], cache or self.cache, **options)

    def outside_the_model(self, *flags: object) -> None:
        """A check that also notes when any side was loading, compiling or in a forward pass."""
        log = self.scratch / "spans"
        log.write_text("")
        command = [Path(__file__).with_name("spans.py"), log, "check", self.model, "--quiet", *flags]
        run = measure([sys.executable, *command, "--json", self.scratch / "result.json"], self.cache)
        spans = sorted(tuple(map(float, line.split()[:2])) for line in log.read_text().splitlines())
        busy, reached = 0.0, 0.0
        for start, end in spans:
            busy, reached = busy + max(0.0, end - max(start, reached)), max(reached, end)
        work = "Time outside loading, compiling and forward passes, against the whole `compile` check"
        self.row(work, 0.1, run.seconds - busy, run.seconds)

    def release(self, *flags: object, cache: Path | None = None) -> Measurement:
        if not (folder := self.scratch / "release").exists():
            folder.mkdir()
            archive = subprocess.check_output(["git", "-C", HERE.parent, "archive", RELEASE])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return self.check(*flags, cache=cache, PYTHONPATH=f"{folder}/harness:{folder}/compile_modes")

    def path(self) -> str:
        return os.pathsep.join(filter(None, [str(self.scratch), os.environ.get("PYTHONPATH")]))

    def empty(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def row(self, work: str, goal: float, ours: float, theirs: float, unit: str = "s") -> None:
        measured = f"{ours / theirs:.2f}x ({ours:.4g} against {theirs:.4g} {unit})"
        self.table.append(f"| {work} | at most {goal:g}x | {measured} |")
        print(self.table[-1])

    def in_turns(self, name: str, goal: float, cache: Callable[[], Path]) -> None:
        def pair() -> tuple[float, float]:
            return self.check(*self.own_job, cache=cache()).seconds, self.baseline(cache()).seconds

        self.paired(f"The hand-written test's job, {name}, against that test", goal, pair)

    def paired(self, work: str, goal: float, pair: Callable[[], tuple[float, float]]) -> None:
        """The pair with the median ratio. One pair alone may be far off, since a machine's speed drifts."""
        pairs = sorted((pair() for _ in range(self.repeats)), key=lambda each: each[0] / each[1])
        self.row(work, goal, *pairs[len(pairs) // 2])

    def edited(self) -> None:
        self.kernel.write_text(self.kernel.read_text() + "# edited\n")

    def keeping(self) -> dict[str, str]:
        return {
            "GRAPHPARITY_CACHE_MB": "",
            "GRAPHPARITY_CACHE_DIR": str(self.empty()),
            "PYTHONPATH": self.path(),
        }

    def first(self) -> None:
        def pair() -> tuple[float, float]:
            return self.check("--mode", "graph").seconds, self.release("--mode", "graph").seconds

        self.paired(f"The default `graph` check, against {RELEASE}", 1.1, pair)

    def edit(self) -> None:
        def pair() -> tuple[float, float]:
            keeping = self.keeping()
            self._first_runs.append(self.check("--mode", PATCH.format("install"), **keeping).seconds)
            self.edited()
            return self.check("--mode", PATCH.format("install"), **keeping).seconds, self._first_runs[-1]

        self.paired("An edited `patch`, baseline kept, against its first run", 0.5, pair)

    def fault(self) -> None:
        def pair() -> tuple[float, float]:
            flags, path = ("--mode", PATCH.format("install_without_weight"), "--fail-fast"), self.path()
            if not self._first_runs:
                self._first_runs.append(
                    self.check("--mode", PATCH.format("install"), PYTHONPATH=path).seconds
                )
            return self.check(*flags, exits=1, PYTHONPATH=path).seconds, self._first_runs.pop()

        self.paired("A gross fault with `--fail-fast`, against a right patch's first run", 0.25, pair)

    def watch(self) -> None:
        command = [sys.executable, "-m", "graphparity", "check", "tiny:llama", "--effort", "quick", "--quiet"]
        command += ["--mode", PATCH.format("install")]
        options = {"env": os.environ | self.keeping(), "cwd": self.scratch, "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, "--watch"], text=True, **options) as watching:

            def until_idle() -> float:
                started = time.monotonic()
                next(line for line in watching.stdout if line.startswith("Watching"))
                return time.monotonic() - started

            def pair() -> tuple[float, float]:
                self.edited()
                return until_idle(), measure(command, self.cache, **self.keeping()).seconds

            until_idle()
            self.paired("A quick check of `tiny:llama` under `--watch`, against a fresh command", 0.3, pair)
            watching.terminate()

    def stack(self) -> None:
        flags = ("--mode", "compile+graph", "--dtype", "bfloat16")
        ours, theirs = (run(*flags, cache=self.empty()).seconds for run in (self.check, self.release))
        self.row(f"`compile+graph` in bfloat16, cold caches, against {RELEASE}", 0.6, ours, theirs)

    def readme(self) -> None:
        imports = (
            "import torch, transformers; transformers.AutoModelForCausalLM, transformers.PreTrainedModel"
        )
        floor = min(measure([sys.executable, "-c", imports], self.cache).seconds for _ in range(2))
        command = [
            sys.executable,
            "-m",
            "graphparity",
            "check",
            "tiny:llama",
            "--mode=compile",
            "--mode=graph",
        ]
        first = measure(command, self.empty()).first_line_seconds
        self.row("The README's first verdict, against importing torch and transformers", 3, first, floor)

    def cold(self) -> None:
        self.in_turns("cold", 0.7, self.empty)

    def scouts(self) -> None:
        alone = self.check(*self.own_job, cache=self.empty(), GRAPHPARITY_AT_ONCE="1").seconds
        ahead = self.check(*self.own_job, cache=self.empty()).seconds
        self.row("The cold job with compiling ahead, against without", 0.85, ahead, alone)

    def warm(self) -> None:
        self.baseline()  # these two only fill the cache
        self.check(*self.own_job)
        self.in_turns("warm", 0.6, lambda: self.cache)
        peaks = self.check(*self.own_job, memory=True), self.baseline(memory=True)
        self.row("The same, its peak memory", 1.2, *(run.peak_bytes / MIB for run in peaks), unit="MiB")

    def overhead(self) -> None:
        self.check("--mode", "compile")  # to fill the cache
        self.outside_the_model("--mode", "compile")

    def port(self) -> None:
        """The forward passes are timed inside the run, so this is a ratio in one run."""
        (log := self.scratch / "spans").write_text("")
        flags = ["--mode", 'port("spans:plain_port")', "--effort", "quick", "--quiet"]
        run = measure([sys.executable, HERE / "spans.py", log, "check", self.model, *flags], self.cache)
        spans = [line.split() for line in log.read_text().splitlines()]
        passes = sum(float(end) - float(start) for start, end, name in spans if name in PASSES)
        work = "A function port, against its own forward passes and the reference's"
        self.row(work, 1.3, run.seconds, passes)

    def modes(self) -> None:
        job = ["--prompts", self.prompts, "--steps", 32]
        together = [*job, *(word for mode in FOUR_MODES for word in ("--mode", mode))]
        print(f"  filling the cache: {self.check(*together).seconds:.0f} s")
        apart = [self.check(*job, "--mode", mode).seconds for mode in FOUR_MODES]
        print("  apart:", ", ".join(f"{mode} {s:.1f} s" for mode, s in zip(FOUR_MODES, apart, strict=True)))
        self.row("Four modes in one call, against four calls", 0.6, self.check(*together).seconds, sum(apart))

    def scale(self) -> None:
        def run(requests: int, steps: int) -> Measurement:
            texts = self.prompts.read_text().splitlines()
            prompts = json.dumps([f"{n}. {texts[n % len(texts)]}" for n in range(requests)])
            return self.check("--prompt-json", prompts, "--steps", steps, "--mode", "graph", memory=True)

        small = run(8, 32)
        for name, large in (("requests", run(80, 32)), ("steps", run(8, 320))):
            self.row(f"Ten times the {name}", 11, large.seconds, small.seconds)
            self.row("The same, its peak memory", 11, large.peak_bytes / MIB, small.peak_bytes / MIB, "MiB")


ROWS = (
    "first",
    "edit",
    "fault",
    "watch",
    "stack",
    "warm",
    "cold",
    "readme",
    "scouts",
    "overhead",
    "port",
    "modes",
    "scale",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs, of which the median counts")
    parser.add_argument("--cache", type=Path, help="keep the warm Inductor cache here")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        for name in arguments.only:
            print(name)
            getattr(bench, name)()
    print("\n| Work | Goal | Measured |\n|---|---|---|", *bench.table, sep="\n")


if __name__ == "__main__":
    main()
