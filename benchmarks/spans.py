"""Runs a graphparity command, and logs when each side loads, compiles or is in a forward pass.

python benchmarks/spans.py LOG check ...
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

LOG_VARIABLE = "SPANS_LOG"


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        started = time.monotonic()
        result = function(*args, **kwargs)
        with Path(os.environ[LOG_VARIABLE]).open("a") as log:
            log.write(f"{started} {time.monotonic()} {function.__name__}\n")
        return result

    return run


def plain_port(model: str, dtype: str, device: str) -> Callable[..., Any]:
    import torch
    from transformers import AutoModelForCausalLM

    runtime = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))

    def port_logits(tokens: list[int]) -> Any:
        return runtime(torch.tensor([tokens])).logits[0]

    return timed(port_logits)


def watch_workers() -> None:
    from graphparity_modes.inprocess import host
    from graphparity_modes.inprocess.executor import Executor
    from graphparity_modes.oracle import runner as oracle

    host.read_model, widen = timed(host.read_model), timed(oracle.widen)
    for method in ("__init__", "prefill", "decode", "score"):
        setattr(Executor, method, timed(getattr(Executor, method)))

    def widen_and_watch(model: Any, *arguments: Any) -> None:
        widen(model, *arguments)
        model.forward = timed(model.forward)

    oracle.widen = widen_and_watch


if __name__ == "__main__":
    from graphparity.base import registry
    from graphparity.cli.main import main

    os.environ[LOG_VARIABLE] = sys.argv[1]
    registry.PRELOAD = (*registry.PRELOAD, Path(__file__).stem)
    sys.exit(main(sys.argv[2:]))
else:
    watch_workers()
