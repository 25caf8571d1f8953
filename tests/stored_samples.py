"""Small files that release 0.1.0 wrote, and what reads each."""

from pathlib import Path

from graphparity.gate.earlier import read_rows
from graphparity.golden.file import read_golden
from graphparity.ops.golden import _read as read_op_golden
from graphparity.trace_file import read_trace

SAMPLES = Path(__file__).parent / "core" / "inputs" / "samples"
READERS = {
    "golden.json": read_golden,
    "op-golden.json": read_op_golden,
    "reference.json": read_trace,
    "result.json": read_rows,
}
