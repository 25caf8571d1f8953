"""SGLang's native API. Tokens cannot be forced: a logit processor would change the reported values."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from graphparity.base.case import DTYPES
from graphparity.base.completions import Completion
from graphparity.base.runner import Facts
from graphparity_modes.engines.driving import Account, Ask
from graphparity_modes.engines.servers.dialect import Dialect, Served, counter, logprob, require_length

_GREEDY = {
    "temperature": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "ignore_eos": True,
}
_PASSES = "sglang:cuda_graph_passes_total"


class SglangDialect(Dialect):
    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._info = self.client.optional("/server_info") or self.client.optional("/get_server_info") or {}
        self._before = self.client.metrics()
        self._verifications: list[int] = []

    def describe(self) -> Facts:
        info = self._info
        dtype = info.get("dtype") if info.get("dtype") in DTYPES else None
        plain = not info.get("quantization") and info.get("kv_cache_dtype") == "auto"
        plain = plain and info.get("json_model_override_args", "{}") == "{}"
        return self.facts("sglang", info.get("version", ""), info.get("max_req_input_len"), dtype, plain)

    def complete(self, asks: Sequence[Ask], top_k: int) -> list[Completion]:
        return self.client.together(partial(self._complete, top_k=top_k), asks)

    def account(self) -> Account:
        info, account = self._info, Account()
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

    def _complete(self, ask: Ask, top_k: int) -> Completion:
        body = {
            "input_ids": ask.prompt,
            "sampling_params": {"max_new_tokens": ask.steps, **_GREEDY},
            "return_logprob": True,
            "top_logprobs_num": top_k,
            "cache_salt": self.salt,
        }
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
        return Completion(tokens, tops)


def _finish(reason: Any) -> str:
    return " ".join(str(reason[key]) for key in ("type", "message") if key in (reason or {}))
