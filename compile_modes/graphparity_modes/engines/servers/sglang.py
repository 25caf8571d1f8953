"""SGLang's native API. Tokens cannot be forced: a logit processor would change the reported values."""

from dataclasses import replace
from typing import Any, ClassVar

from graphparity.base.precisions import DTYPES
from graphparity.completions import Completion
from graphparity.errors import CouldNotRun
from graphparity.runner import Facts
from graphparity_modes.engines.driving import Account, Ask, sampling_options
from graphparity_modes.engines.servers.dialect import (
    Answer,
    Dialect,
    Served,
    counter,
    logprob,
    require_length,
)

_GREEDY = {
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "ignore_eos": True,
}
_PASSES = "sglang:cuda_graph_passes_total"
_ALIASES = {"half": "float16", "float": "float32"}


class SglangDialect(Dialect):
    counters: ClassVar = {
        "passes": ((_PASSES, ""),),
        "prefills": ((_PASSES, 'mode="prefill_'),),
        "preempted": (("sglang:num_retracted_requests_total", ""),),
    }

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._info = self.client.optional("/server_info") or self.client.optional("/get_server_info") or {}
        self._before = self.client.metrics()
        self._verifications: list[int] = []
        if (size := self._info.get("chunked_prefill_size")) is not None:
            self.budget = max(0, size)

    def describe(self) -> Facts:
        info = self._info
        # The card's root is only the served name, and a checkpoint's own quantization is in no answer.
        root = info.get("model_path")
        config = _config(root) if root == self.served.spec.case.model else None
        plain = not (info.get("quantization") or (config or {}).get("quantization_config"))
        plain = (
            plain
            and info.get("kv_cache_dtype") == "auto"
            and info.get("json_model_override_args", "{}") == "{}"
        )
        dtype = _dtype(info.get("dtype"), config)
        facts = self.facts(
            "sglang", info.get("version", ""), info.get("max_req_input_len"), dtype, plain, root
        )
        # No counter shows that compiled code ran, so this is no feature.
        compiles = {"torch_compile": "asked for"} if info.get("enable_torch_compile") else {}
        return replace(facts, provenance=facts.provenance | compiles, tempers_logprobs=True)

    def account(self) -> Account:
        info, account = self._info, Account(budget=self.budget)
        if "disable_radix_cache" in info:
            account.caches_prefixes = (
                not info["disable_radix_cache"] and self.served.prefix_cache is not False
            )
        if info:
            ranks = info.get("tp_size", 1)
            account.features["tensor parallelism"] = ranks > 1 and str(ranks)
        for feature, setting in (("attention", "attention_backend"), ("KV cache", "kv_cache_dtype")):
            if info.get(setting):
                account.features[feature] = str(info[setting])
        account.speculation(bool(info.get("speculative_algorithm")), sum(self._verifications), None)
        if self._before is None or (after := self.client.metrics()) is None:
            account.notes.append("start it with --enable-metrics to get evidence of graph replay")
            return account
        for phase in ("prefill", "decode"):
            replayed, eager = (
                counter(after, _PASSES, label) - counter(self._before, _PASSES, label)
                for label in (f'mode="{phase}_cuda_graph"', f'mode="{phase}_none"')
            )
            if replayed or eager:
                account.features[f"graph replay in {phase}"] = replayed > 0
                account.counts |= {f"{phase}_replays": replayed, f"{phase}_eager": eager}
        return account

    def answer(self, ask: Ask, top_k: int) -> Answer:
        body = {
            "input_ids": ask.prompt,
            "sampling_params": {"max_new_tokens": ask.steps, **_GREEDY, **sampling_options(ask)},
            "return_logprob": True,
            "top_logprobs_num": top_k,
            "cache_salt": self.salt(ask),
        } | ({"logprob_start_len": len(ask.prompt) - ask.scored - 1} if ask.scored else {})
        answer = self.client.json("/generate", body)
        meta = answer["meta_info"]
        self._verifications.append(meta.get("spec_verify_ct") or 0)
        emitted, listed = meta.get("output_token_logprobs") or [], meta.get("output_top_logprobs") or []
        # Some versions put the prompt's last tokens before the new ones.
        tokens = (answer.get("output_ids") or [entry[1] for entry in emitted])[-meta["completion_tokens"] :]
        require_length(tokens, ask, _finish(meta.get("finish_reason")))
        tops = [
            {entry[1]: logprob(entry[0]) for entry in (*(top or ()), own)}
            for own, top in zip(emitted, listed, strict=False)
        ]
        scored = (meta.get("input_top_logprobs") or [])[-ask.scored :] if ask.scored else []
        scores = [{entry[1]: logprob(entry[0]) for entry in top or ()} for top in scored]
        passes = meta.get("spec_verify_ct") and meta["spec_verify_ct"] + 1
        return Answer(
            Completion(tokens, scores + tops),
            meta.get("cached_tokens") or 0,
            passes,
            bool(meta.get("num_retractions")),
        )


def _config(model: str) -> dict[str, Any] | None:
    try:
        from graphparity_modes.models.hub import read_config

        return read_config(model) or None
    except (ImportError, CouldNotRun):
        return None


def _dtype(typed: object, config: dict[str, Any] | None) -> str | None:
    """The server reports its dtype as it was typed. For `auto`, it halves a float32 checkpoint."""
    if typed == "auto" and config is not None:
        typed = config.get("dtype") or config.get("torch_dtype") or "float32"
        if typed == "float32":
            typed = "bfloat16" if str(config.get("model_type")).startswith("gemma") else "float16"
    dtype = _ALIASES.get(str(typed), str(typed))
    return dtype if dtype in DTYPES else None


def _finish(reason: Any) -> str:
    return " ".join(str(reason[key]) for key in ("type", "message") if key in (reason or {}))
