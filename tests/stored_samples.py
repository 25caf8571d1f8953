"""Small files that release 0.1.0 wrote, and what reads each."""

from pathlib import Path

from graphparity.gate.split import read_stored
from graphparity.ops.golden import OpTarget
from graphparity.store.baseline import read_golden, read_trace

SAMPLES = Path(__file__).parent / "core" / "inputs" / "samples"
READERS = {
    "golden.json": read_golden,
    "op-golden.json": lambda path: OpTarget("op", path, "", "", None).read(),
    "reference.json": read_trace,
    "result.json": read_stored,
}
