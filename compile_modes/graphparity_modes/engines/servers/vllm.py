"""`vllm serve`. Tokens cannot be forced. Its metrics show speculation, and its log the other features."""

import math
import re
from dataclasses import replace
from typing import ClassVar

from graphparity.base.sampling import EXTRAS, PENALTIES
from graphparity.completions import Completion
from graphparity.errors import CouldNotRun
from graphparity.runner import Facts
from graphparity.trace import Features
from graphparity_modes.engines.driving import Account, Ask, sampling_options
from graphparity_modes.engines.servers.client import Refused
from graphparity_modes.engines.servers.dialect import (
    Answer,
    Dialect,
    Served,
    counter,
    logprob,
    require_length,
)

# The model's generation_config.json fills whatever a request leaves unset.
_GREEDY = {
    "temperature": 0,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "ignore_eos": True,
}
_DRAFTED, _ACCEPTED = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
_PREEMPTED = "vllm:num_preemptions_total"
_COMPILED = re.compile(
    r"torch\.compile (took|takes|and initial)|saved AOT compiled function|Directly load (AOT|the compiled)"
)


class VllmDialect(Dialect):
    counters: ClassVar = {
        "passes": (("vllm:iteration_tokens_total_count", ""),),  # those that gave a token
        "accepted": ((_ACCEPTED, ""),),
        "cached": (("vllm:prefix_cache_hits_total", ""),),
    }

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._before = self.client.metrics()
        self._not_numbers = False
        # The line is absent when the log's level is above INFO, and then its silence proves nothing.
        line = re.search(r"Initializing a V1 LLM engine.*", served.log())
        self._settings = dict(re.findall(r"(\w+)=([\w.]+)", line[0])[::-1]) if line else {}
        if budget := re.search(r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)", served.log()):
            self.budget = int(budget[1])
        elif self._settings.get("enable_chunked_prefill") == "False":
            self.budget = 0

    def describe(self) -> Facts:
        version = (self.client.optional("/version") or {}).get("version", "")
        dtype = self._settings.get("dtype", "").removeprefix("torch.") or None
        plain = (self._settings.get("quantization"), self._settings.get("kv_cache_dtype")) == ("None", "auto")
        extras = PENALTIES if _DRAFTED in (self._before or "") else EXTRAS  # its verifier takes no bias
        return replace(self.facts("vllm", version, None, dtype, plain), abilities=extras)

    def answer(self, ask: Ask, top_k: int) -> Answer:
        return Answer(self._complete(ask, top_k))

    def account(self) -> Account:
        account = Account(features=self._logged_features(), budget=self.budget)
        if caches := re.search(r'enable_prefix_caching="(True|False)"', self._before or ""):
            account.caches_prefixes = caches[1] == "True" and self.served.prefix_cache is not False
        if self._before is not None and (after := self.client.metrics()) is not None:
            drafted, accepted = (counter(after, n) - counter(self._before, n) for n in (_DRAFTED, _ACCEPTED))
            account.speculation(_DRAFTED in after, drafted, accepted)
            if preemptions := counter(after, _PREEMPTED) - counter(self._before, _PREEMPTED):
                account.counts["preemptions"] = preemptions  # it does not say of which request, or when
        if "Graph capturing finished" in self.served.log():
            account.notes.append("the server captured graphs, but only vllm(...) can show their replay")
        if self.served.command and not self._settings:
            account.notes.append("its log shows no settings; set VLLM_LOGGING_LEVEL=INFO to get evidence")
        if self._not_numbers:
            account.notes.append("the server refused to send a NaN, and does not say at which step it came")
        return account

    def _complete(self, ask: Ask, top_k: int) -> Completion:
        body = {
            "model": self.served.card["id"],
            "prompt": ask.prompt,
            "max_tokens": ask.steps,
            "logprobs": top_k,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
            "cache_salt": self.salt(ask),
        } | ({"prompt_logprobs": top_k} if ask.scored else {})
        try:
            choice = self.client.json("/v1/completions", body | _GREEDY | sampling_options(ask))["choices"][0]
        except Refused as refusal:
            if "not JSON compliant" in refusal.reason:
                self._not_numbers = True
                return Completion(
                    [-1] * ask.steps, [dict.fromkeys(range(-1, top_k), math.nan)] * (ask.scored + ask.steps)
                )
            if "max allowed" in refusal.reason:
                raise CouldNotRun(f"{refusal}; raise its --max-logprobs, or lower --top-k") from None
            raise
        listed = choice["logprobs"] or {"tokens": [], "top_logprobs": []}
        tokens = choice.get("token_ids") or [_token_id(token) for token in listed["tokens"]]
        require_length(tokens, ask, choice.get("finish_reason"))
        tops = [
            {_token_id(token): logprob(value) for token, value in (top or {}).items()}
            for top in listed["top_logprobs"]
        ]
        scored = (choice.get("prompt_logprobs") or [])[-ask.scored :] if ask.scored else []
        scores = [{int(token): logprob(entry["logprob"]) for token, entry in each.items()} for each in scored]
        return Completion(tokens, scores + tops)

    def _logged_features(self) -> Features:
        if not self._settings:
            return {}
        ranks = self._settings.get("tensor_parallel_size", "1")
        features: Features = {
            "compilation": bool(_COMPILED.search(self.served.log())),
            "tensor parallelism": ranks != "1" and ranks,
            "KV cache": self._settings.get("kv_cache_dtype", "auto"),
        }
        if backend := re.search(r"Using (\S+) (attention )?backend", self.served.log()):
            features["attention"] = backend[1]
        return features


def _token_id(token: str) -> int:
    if not token.startswith("token_id:"):
        raise CouldNotRun(
            "it returned text in place of token ids; start it with --return-tokens-as-token-ids"
        )
    return int(token.removeprefix("token_id:"))
