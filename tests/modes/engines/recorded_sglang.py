"""What a real SGLang answered, for the tests that run without one.

To record again, beside SGLang: `python tests/modes/engines/recorded_sglang.py`.
"""

import json
import sys
import time
from pathlib import Path

from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity.runner import RunSpec
from graphparity_modes.engines.driving import drive
from graphparity_modes.engines.servers.client import Client
from graphparity_modes.engines.servers.dialect import Served
from graphparity_modes.engines.servers.process import Process
from graphparity_modes.engines.servers.sglang import SglangDialect

MODEL = "HuggingFaceTB/SmolLM2-135M"
ON_A_CPU = "--device cpu --attention-backend torch_native --sleep-on-idle --max-total-tokens 4096"
ON_A_CPU += " --context-length 512 --mem-fraction-static 0.5"
RECORDING = Path(__file__).parent / "recorded" / "sglang.json"

_PROMPT = tuple(range(1000, 1040))
# One prompt, the same again, and then three of its positions scored.
WORKLOAD = Workload(
    (
        *[Batch((Request(_PROMPT, 3),))] * 2,
        Batch(tuple(Request(_PROMPT[:length], 1) for length in (38, 39, 40)), scored=True),
        Batch((Request(_PROMPT[:38], 1),)),
    )
)
_INFO = [
    "version",
    "dtype",
    "model_path",
    "quantization",
    "kv_cache_dtype",
    "json_model_override_args",
    "max_req_input_len",
    "tp_size",
    "attention_backend",
    "speculative_algorithm",
    "chunked_prefill_size",
    "disable_radix_cache",
    "enable_torch_compile",
]


def launch(flags, log=None):
    words = [sys.executable, "-m", "sglang.launch_server", "--model-path", MODEL, "--enable-metrics"]
    process = Process([*words, *ON_A_CPU.split(), *flags.split()], log, "")
    while "ready to roll" not in process.log:
        assert not process.ending(), process.tail
        time.sleep(1)
    return process


def run(client):
    """Drive the dialect through the workload. Returns its facts and its trace."""
    case = make_case(MODEL, "sglang", top_k=5)
    spec = RunSpec(case, case.modes[0])
    dialect = SglangDialect(Served(spec, client, client.json("/v1/models")["data"][0], (), str))
    dialect.decode = lambda sequences: [""] * len(sequences)
    return dialect.describe(), drive(dialect, spec, WORKLOAD, None, case.top_k, scores=True)


class Replaying(Client):
    """Gives the recorded answers in order, and demands the recorded requests."""

    def __init__(self, edit=lambda path, text: text):
        super().__init__("http://127.0.0.1", "", 60)
        self._exchanges, self._edit = iter(json.loads(RECORDING.read_text())), edit

    def send(self, path, body, timeout):
        asked, sent, text = next(self._exchanges)
        assert [asked, sent] == [path, _unsalted(body)]
        return 200, "", self._edit(path, text)


class _Recording(Client):
    def __init__(self, url):
        super().__init__(url, "", 120)
        self.exchanges = []

    def send(self, path, body, timeout):
        status, pause, text = super().send(path, body, timeout)
        if path == "/server_info":
            text = json.dumps({key: json.loads(text)[key] for key in _INFO})
        elif path == "/metrics":
            text = "\n".join(
                line for line in text.splitlines() if line.startswith("sglang:cuda_graph_passes")
            )
        self.exchanges.append([path, _unsalted(body), text])
        return status, pause, text


def _unsalted(body):
    return body and json.loads(json.dumps(body | {"cache_salt": ""}))


def record(url):
    run(client := _Recording(url))
    RECORDING.write_text(json.dumps(client.exchanges, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    server = launch("--chunked-prefill-size 16 --served-model-name small")
    try:
        record(server.url)
    finally:
        server.stop()
