"""The devices or server that a mode needs, so that a gate can schedule cases in parallel."""

from itertools import pairwise
from math import prod
from urllib.parse import urlsplit

from graphparity.engine import engine_of
from graphparity.gate.spread.schedule import Demand
from graphparity.mode import Mode
from graphparity_modes.engines.servers.part import BehindHttp
from graphparity_modes.engines.vllm.part import Vllm

# Each multiplies an engine's devices: as vLLM's keys, then as vLLM's and SGLang's flags.
_DEGREES = {
    "tensor_parallel_size": ("--tensor-parallel-size", "-tp", "--tp", "--tp-size"),
    "pipeline_parallel_size": ("--pipeline-parallel-size", "-pp", "--pp", "--pp-size"),
    "data_parallel_size": ("--data-parallel-size", "-dp", "--dp", "--dp-size"),
}


def demand_of(mode: Mode) -> Demand:
    engine = engine_of(mode)
    if engine is None or engine.preloads:
        return Demand(mode.processes)
    degrees: list[object] = []
    if isinstance(engine, Vllm):
        degrees = [engine.options.get(key) for key in _DEGREES]
    elif isinstance(engine, BehindHttp):
        if not engine.words:
            return Demand(0, server=urlsplit(engine.url or "").netloc)
        words = [piece for word in engine.words for piece in word.replace("_", "-").split("=", 1)]
        degrees = [
            next((value for flag, value in reversed(list(pairwise(words))) if flag in flags), None)
            for flags in _DEGREES.values()
        ]
    return Demand(prod(max(1, int(n)) for n in map(str, degrees) if n.isdecimal()), seeks_gpu=True)
