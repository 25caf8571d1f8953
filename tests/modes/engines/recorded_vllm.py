"""What a real vLLM answered, for the tests that run without one.

To record again, beside vLLM: `python tests/modes/engines/recorded_vllm.py offline eager`, and likewise for
each entry of the files in recorded/. Each run starts one engine and rewrites its own entry. On a CPU,
`journal crowded` needs an empty CUDA_VISIBLE_DEVICES.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The tide goes out twice a day because", "def count_words(text):", "Seven times eight is"]
STEPS = 4
SMALL = {
    "kv_cache_memory_bytes": 2**28,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kernel_config": {"enable_jit_warmup": False},  # Triton's interpreter compiles nothing
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
CROWDED = {"block_size": 32, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 5, "max_model_len": 96}
SIDES = {
    "eager": {"enforce_eager": True},
    "compiled": {},
    "crowded": CROWDED | {"enforce_eager": True, "speculative_config": NGRAM, "disable_log_stats": False},
}


def recorded(kind):
    return json.loads(_path(kind).read_text())


def serve_words(**keys):
    words = ["vllm", "serve", MODEL]
    for key, value in keys.items():
        written = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{key.replace('_', '-')}", *([] if value is True else [written])]
    return words


def _path(kind):
    return Path(__file__).parent / "recorded" / f"vllm-{kind}.json"


def _offline(keys):
    import vllm

    llm = vllm.LLM(MODEL, worker_extension_cls="graphparity_modes.engines.vllm.probe.Probe", **keys)
    llm.collective_rpc("graphparity_watch")
    outputs = llm.generate(PROMPTS, vllm.SamplingParams(temperature=0, max_tokens=STEPS, logprobs=20))
    return {
        "version": vllm.__version__,
        "report": llm.collective_rpc("graphparity_report")[0],
        "outputs": [
            {
                "prompt_token_ids": output.prompt_token_ids,
                "token_ids": list(output.outputs[0].token_ids),
                "logprobs": [
                    [[token, entry.logprob, entry.decoded_token] for token, entry in step.items()]
                    for step in output.outputs[0].logprobs
                ],
            }
            for output in outputs
        ],
    }


def _journal(keys):
    """What the scheduler asked of the worker, beside vLLM's own counts of hits and preemptions."""
    import vllm

    from graphparity_modes.engines.vllm.evidence import run_together

    llm = vllm.LLM(MODEL, worker_extension_cls="graphparity_modes.engines.vllm.probe.Probe", **keys)
    llm.collective_rpc("graphparity_watch")
    prompts = ["one two three " * 13 + "one", "a b c d " * 11 + "a", "one two three " * 12 + "four"]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=28, ignore_eos=True)
    outputs = run_together(llm, prompts, [sampling] * 3, [0, 0, 4])
    return {
        "version": vllm.__version__,
        "requests": {
            each.request_id: [len(each.prompt_token_ids), each.num_cached_tokens] for each in outputs
        },
        "steps": sampling.max_tokens,
        "preemptions": sum(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions"),
        "journal": llm.collective_rpc("graphparity_passes")[0],
    }


def _server(keys):
    from graphparity_modes.engines.servers.client import Client
    from graphparity_modes.engines.servers.process import Process

    with tempfile.TemporaryDirectory() as folder:
        process = Process(serve_words(**keys), f"{folder}/log", "")
        try:
            while "Application startup complete" not in process.log:
                assert not process.ending(), process.log
                time.sleep(1)
            time.sleep(1)
            return _exchanges(Client(process.url, "", 120), process.log)
        finally:
            process.stop()


def _exchanges(client, log):
    prompts = [client.json("/tokenize", {"prompt": text})["tokens"] for text in PROMPTS]
    body = {
        "max_tokens": STEPS,
        "temperature": 0,
        "return_tokens_as_token_ids": True,
        "return_token_ids": True,
    }
    too_many = client.send("/v1/completions", body | {"prompt": prompts[0], "logprobs": 50}, 120)
    telling = (
        r"(Initializing a V1 LLM engine|Using \S+ (attention )?backend|torch\.compile t|\w+ (load )?AOT).*"
    )
    return {
        "log": [re.sub(r"(?<![\w.])/[\w./-]+", "PATH", match[0]) for match in re.finditer(telling, log)],
        "pages": {path: client.json(path) for path in ("/v1/models", "/version")},
        "too_many": [too_many[0], json.loads(too_many[2])],
        "completions": [
            [prompt, client.json("/v1/completions", body | {"prompt": prompt, "logprobs": 20})]
            for prompt in prompts
        ],
    }


if __name__ == "__main__":
    kind, side = sys.argv[1:]
    entry = {"offline": _offline, "journal": _journal, "server": _server}[kind](
        {"dtype": "float32"} | SMALL | SIDES[side]
    )
    earlier = recorded(kind) if _path(kind).exists() else {}
    _path(kind).write_text(json.dumps(earlier | {side: entry}, separators=(",", ":")) + "\n")
