"""Each rank's peak memory under `tp`, as a share of what one process takes for the whole model.

    python benchmarks/rank_memory.py [--model MODEL] [--size N]

The default model is a Llama of 400 million random weights, saved in bfloat16. Memory is the peak resident
set, mapped files included, less that of the same side with a tiny model, which is the libraries' own.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import psutil
import torch
import transformers

from graphparity.base.dotted import Named
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import read_case
from graphparity.runner import RunSpec
from graphparity.workers.worker import worker_for

WORKLOAD = Workload((Batch((Request(tuple(range(1, 33)), steps=4),)),))


def peaks(model: str, mode: str, dtype: str) -> list[float]:
    """In MiB, for each process of this side."""
    case = read_case(model, modes=[], reference=mode, dtype=dtype)
    with worker_for(case, mode) as worker:
        worker.open(Named(case.reference.runner), RunSpec(case, case.reference)).run(WORKLOAD, None)
        first = psutil.Process(worker.call(os.getpid))
        statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in (first, *first.children())]
    return [int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024 for status in statuses]


def save_llama(folder: str) -> str:
    config = transformers.LlamaConfig(
        vocab_size=8192, hidden_size=1024, intermediate_size=4096, num_hidden_layers=23, num_attention_heads=8
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--size", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or save_llama(folder)
        for dtype in ("float32", "bfloat16"):
            whole = peaks(model, "eager", dtype)[0] - peaks("tiny:llama", "eager", dtype)[0]
            libraries = min(peaks("tiny:llama", "tp(size=2)", dtype))
            ranks = [peak - libraries for peak in peaks(model, f"tp(size={arguments.size})", dtype)]
            shares = ", ".join(f"{rank / whole:.2f} ({rank:.0f} MiB)" for rank in ranks)
            print(f"{dtype}: the whole model takes {whole:.0f} MiB; the ranks take {shares}")


if __name__ == "__main__":
    main()
