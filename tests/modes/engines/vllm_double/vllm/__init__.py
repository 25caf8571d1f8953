"""Stands in for vLLM where it is not installed: the toy model behind the parts of `LLM` that we use.

Its workers' reports are those recorded from the real one. Each start is written to $TOY_JOURNAL.
"""

import itertools
import json
import os
from dataclasses import make_dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np

import engine_toy
from modes.engines.recorded_vllm import recorded

__version__ = "0.0"
_NUMBERS = itertools.count()

_KEYS = """model dtype enforce_eager compilation_config cudagraph_capture_sizes additional_config hf_overrides
speculative_config disable_log_stats worker_extension_cls logits_processors enable_trace_replay
max_model_len block_size tensor_parallel_size enable_expert_parallel offload_backend offload_group_size
offload_params"""


def _runs_v2(arguments):
    return os.environ.get("TOY_RUNNER") in ("V2", "V2 alone") and not arguments.logits_processors


def _config(arguments):
    alone = os.environ.get("TOY_RUNNER") == "V2 alone"  # from 0.34, the attribute is gone
    return SimpleNamespace(**{} if alone else {"use_v2_model_runner": _runs_v2(arguments)})


EngineArgs = make_dataclass(
    "EngineArgs",
    [(key, object, None) for key in _KEYS.split()],
    namespace={"create_engine_config": _config},
)


def SamplingParams(trace_decode_token_ids=None, extra_args=None, **fields):
    return SimpleNamespace(trace=trace_decode_token_ids, extra_args=extra_args, **fields)


class LLM:
    def __init__(self, model, **keys):
        self._arguments = arguments = EngineArgs(model, **keys)
        self._quirks = os.environ.get("TOY_QUIRKS", "").split()
        entry = {"keys": keys, "pid": os.getpid(), "v2": _runs_v2(arguments), "env": dict(os.environ)}
        with Path(os.environ["TOY_JOURNAL"]).open("a") as journal:
            print(json.dumps(entry, default=repr), file=journal)
        model_config = SimpleNamespace(
            dtype="torch.bfloat16" if arguments.dtype == "auto" else f"torch.{arguments.dtype}",
            quantization=None,
            max_model_len=96,
            get_vocab_size=lambda: engine_toy.VOCABULARY,
        )
        config = SimpleNamespace(
            model_config=model_config,
            cache_config=SimpleNamespace(cache_dtype="auto", block_size=16, enable_prefix_caching=False),
            scheduler_config=SimpleNamespace(max_num_seqs=8, enable_chunked_prefill=False),
            compilation_config=SimpleNamespace(),
        )
        self.llm_engine = SimpleNamespace(vllm_config=config)

    def get_tokenizer(self):
        return SimpleNamespace(encode=str.encode, decode=lambda tokens: "".join(map(chr, tokens)))

    def collective_rpc(self, method, args=()):
        if method == "graphparity_watch":
            self._proofs = args[0]
        if method == "graphparity_passes":
            return [[]]
        eager = self._arguments.enforce_eager and "always-compiles" not in self._quirks
        report = recorded("offline")["eager" if eager or "never-compiles" in self._quirks else "compiled"][
            "report"
        ]
        return [report | self._as_a_plugin(eager) if "plugin" in self._quirks else report]

    def _as_a_plugin(self, eager):
        """An accelerator with graphs, and with a native runtime that takes their place."""
        native = "xlite_graph_config" in (self._arguments.additional_config or {})
        replays = dict.fromkeys(["replays", "full_replays"], 0 if eager or native else 9)
        replays |= {name: 9 * (native or "native" not in name) for name in self._proofs}
        offloader = "PrefetchOffloader" if self._arguments.offload_backend else ""
        return {
            "device": "npu:0",
            "calls": replays,
            "compiled": not (eager or native),
            "offloader": offloader,
        }

    def generate(self, prompts, sampling, use_tqdm):
        return [self._one(p["prompt_token_ids"], params) for p, params in zip(prompts, sampling, strict=True)]

    def _one(self, prompt, params):
        names = () if "ignores-processors" in self._quirks else self._arguments.logits_processors or ()
        processors = [resolve_name(name)().new_req_logits_processor(params) for name in names]

        def choose(emitted, values):
            if params.trace and self._arguments.enable_trace_replay:
                return params.trace[len(emitted)]
            logits = np.array(values).view(_Logits)
            for processor in filter(None, processors):
                logits = processor(emitted, logits)
            return int(
                logits.argmin()
                if "bad-sampler" in self._quirks and logits.min() > -np.inf
                else logits.argmax()
            )

        tokens, tops = engine_toy.generate(prompt, params.max_tokens, params.logprobs, self._quirks, choose)
        listed = [{token: SimpleNamespace(logprob=value) for token, value in top.items()} for top in tops]
        return SimpleNamespace(
            request_id=str(next(_NUMBERS)), outputs=[SimpleNamespace(token_ids=tokens, logprobs=listed)]
        )


class _Logits(np.ndarray):
    fill_ = np.ndarray.fill
