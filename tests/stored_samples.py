"""Small files that release 0.1.0 wrote, and what reads each."""

from pathlib import Path

from graphparity.gate.stored import read_stored
from graphparity.golden.file import read_golden
from graphparity.ops.golden import OpTarget
from graphparity.traces.file import read_trace

SAMPLES = Path(__file__).parent / "core" / "inputs" / "samples"
READERS = {
    "golden.json": read_golden,
    "op-golden.json": lambda path: OpTarget("op", path, "", "", None).read(),
    "reference.json": read_trace,
    "result.json": read_stored,
}
