"""`llama-server`. No grammar is ever sent: one that names an end token or part of a character aborts it.

A batch first runs by itself, through the engine's own sampler. A request that then left the reference's
tokens, met an end token or split a character goes on token by token, from its slot's cache.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from graphparity.base.dotted import is_reference
from graphparity.base.inputs import ADAPTERS
from graphparity.base.sampling import BIAS, FREQUENCY, PENALTIES, PRESENCE, SEED
from graphparity.completions import Completion, TopLogprobs, best_of
from graphparity.engine import engine_of
from graphparity.errors import CouldNotRun, Unavailable
from graphparity.runner import Facts
from graphparity.stats.constants import ENGINE_NUDGE, MOST_LOST_ANSWERS
from graphparity.stats.noise import fixed_tolerance
from graphparity.trace import Features
from graphparity.workers.serve import heartbeat
from graphparity_modes.engines.driving import ALONE, Account, Ask, sampling_options
from graphparity_modes.engines.servers.client import Refused
from graphparity_modes.engines.servers.dialect import Answer, Dialect, Served, logprob

if TYPE_CHECKING:  # it imports torch
    from graphparity_modes.engines.servers.conversion import Conversion

IN_PIECES = "the prompt fed in pieces"
# With Q8_0 weights, the other two changes moved nothing at all, yet flash attention moved values by 0.3.
_NUDGED = "the RoPE base nudged to "
_NO_NUDGE = "the noise of a quantized GGUF can be measured only on a launched server that logs a RoPE base"
_HALF_PRECISION_BYTES = 1.9  # a weight that takes fewer is quantized

# ignore_eos would ban the end tokens, and the emitted token might then not be the likeliest.
_GREEDY = {
    "temperature": 0,
    "samplers": ["top_k"],
    "top_k": 1,
    "mirostat": 0,
    "ignore_eos": False,
    "logit_bias": [],
    "stop": [],
    "post_sampling_probs": False,
    "return_tokens": True,
}
_SAMPLERS = ["temperature", "top_k", "top_p", "min_p"]  # by default the temperature comes last
_SPLIT_CHARACTER = re.compile(r"Failed to parse input|UTF-8")
_CERTAIN = 1e4  # a bias that no logit outweighs
_SINGLY_FED = 4  # how many of the prompt's last tokens IN_PIECES feeds one by one


class LlamaCppDialect(Dialect):
    counters: ClassVar = {"passes": (("llamacpp:n_decode_total", ""),)}

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._properties = self.client.json("/props")
        self._speculative = any(slot.get("speculative") for slot in self.client.optional("/slots") or ())
        self._quantized = (
            served.card["meta"]["size"] < _HALF_PRECISION_BYTES * served.card["meta"]["n_params"]
        )
        self._timings: list[dict[str, Any]] = []
        self._decoded = self._fed_singly = self._prefilled = self._lost = 0
        self._slots: dict[Ask, int] = {}  # where each request of the running batch ran
        if sizes := re.search(r"n_ubatch += (\d+)", served.log()):  # never above the scheduler's own n_batch
            self.budget = int(sizes[1])

    def describe(self) -> Facts:
        base = re.search(r"freq_base += ([\d.]+)", self.served.log())
        nudged = (f"{_NUDGED}{float(base[1]) * ENGINE_NUDGE:.7g}",) if base and float(base[1]) else ()
        return Facts(
            vocabulary=self.served.card["meta"]["n_vocab"],
            context=self._properties["default_generation_settings"]["n_ctx"] - 2,
            engine="llama.cpp",
            variants=(ALONE, *(nudged or [IN_PIECES])),  # nothing shows that a GGUF holds an oracle's weights
            unmeasurable=_NO_NUDGE if self._quantized and not nudged else None,
            precision="float16",  # of its cache and its flash attention, whatever the weights
            computes_in=self._computes_in(),
            largest_batch=self._properties.get("total_slots"),
            abilities=(FREQUENCY, PRESENCE, BIAS, SEED, *[ADAPTERS] * bool(self.served.adapters)),
            penalises_prompt=PENALTIES,
            provenance={"version": str(self._properties.get("build_info", ""))},
        )

    def _computes_in(self) -> str | None:
        if not set(str(self._logged_features().get("KV cache", "f16")).split("/")) <= {"f16", "f32"}:
            return None
        return self._conversion.precision if self._conversion else None if self._quantized else "float16"

    @cached_property
    def _conversion(self) -> "Conversion | None":
        """Its file, if that is on this machine and the reference runs the checkpoint that it came from."""
        spec, path = self.served.spec, str(self._properties.get("model_path", ""))
        is_here = self.served.command and os.access(path, os.R_OK)
        if spec.role != "candidate" or engine_of(spec.case.reference) or not is_here:
            return None
        if is_reference(spec.case.model) or spec.case.sampling or spec.case.model.lower().endswith(".gguf"):
            return None
        if not find_spec("gguf"):
            if fixed_tolerance(spec.case):
                return None
            raise Unavailable("comparing a GGUF with its checkpoint needs gguf; install graphparity[gguf]")
        from graphparity_modes.engines.servers.conversion import Conversion

        return Conversion(path)

    def tokenize(self, text: str) -> list[int]:
        return list(self.client.json("/tokenize", {"content": text, "add_special": True})["tokens"])

    def detokenize(self, tokens: list[int]) -> str:
        return str(self.client.json("/detokenize", {"tokens": tokens})["content"])

    def complete(self, asks: Sequence[Ask], top_k: int) -> list[Completion]:
        if asks[0].sampling:
            return [
                self._with_tops(ask, each, top_k)
                for ask, each in zip(asks, super().complete(asks, top_k), strict=True)
            ]
        if self.served.spec.variant == IN_PIECES:
            starts = [self.answer(ask, top_k, self._feed_in_pieces(ask)).completion for ask in asks]
        else:
            starts = super().complete(asks, top_k)
        return [
            self._finish(ask, start, self._slots.get(ask, 0), top_k)
            for ask, start in zip(asks, starts, strict=True)
        ]

    def account(self) -> Account:
        account = Account(forced=not self._speculates, features=self._logged_features(), budget=self.budget)
        account.caches_prefixes = bool(self.served.prefix_cache)
        account.features["its decode path"] = self._decoded + self._fed_singly > 0
        account.counts = {"decoded": self._decoded, "fed_singly": self._fed_singly}
        drafted, accepted = (sum(t.get(k, 0) for t in self._timings) for k in ("draft_n", "draft_n_accepted"))
        account.speculation(self._speculative, drafted, accepted)
        if self._prefilled > self._decoded + self._fed_singly:
            account.doubts.append(f"{self._prefilled} decode steps ran as prefills: its cache kept no prompt")
        if self._conversion:
            account.findings += self._conversion.differences(self.served.spec.case)
            account.notes += self._conversion.notes
        elif self._quantized:
            account.notes.append(
                "a quantized GGUF's noise can hide a fault in logic; check it against its checkpoint too"
            )
        asked = re.findall(r"(?:^| )(?:-fa|--flash[-_]attn) (\w+)", " ".join(self.served.command))
        if asked[-1:] == ["on"] and account.features.get("flash attention") is False:
            account.doubts.append("flash attention was asked for, but its log says that it is off")
        return account

    @property
    def _speculates(self) -> bool:
        return self._speculative or any(timings.get("draft_n") for timings in self._timings)

    def _post(self, ask: Ask, listed: int, **options: Any) -> Any:
        body = {"prompt": ask.prompt, "n_predict": ask.steps, "n_probs": listed, **_GREEDY, **options}
        if names := self.served.adapters:  # each is named, since one that is left out may keep its scale
            body["lora"] = [
                {"id": at, "scale": int(name == ask.inputs.adapter)} for at, name in enumerate(names)
            ]
        return self.client.json("/completion", body)

    def answer(self, ask: Ask, top_k: int, primed_slot: int | None = None) -> Answer:
        """Send the request in one call, and keep the usable part of its answer."""
        if ask.sampling:
            return self._sampled(ask, top_k)
        place: dict[str, Any] = {
            "cache_prompt": bool(self.served.prefix_cache or ask.inputs.conversation) and not ask.cold
        }
        place |= {} if primed_slot is None else {"cache_prompt": True, "id_slot": primed_slot}
        try:
            answer = self._post(ask, top_k, **place)
        except Refused as refusal:
            if refusal.status == 500 and _SPLIT_CHARACTER.search(refusal.reason):
                return Answer(Completion([], []))
            raise
        self._timings.append(answer["timings"])
        tokens, tops = answer["tokens"], _tops(answer)
        if len(tops) != len(tokens):  # a token that ends inside a character has no entry
            drafted = answer["timings"].get("draft_n")
            tokens, tops = (tokens, [{}] * len(tokens)) if drafted else ([], [])
        self._slots[ask], timings = answer["id_slot"], answer["timings"]
        return Answer(
            Completion(tokens, tops),
            timings.get("cache_n", 0),
            len(tokens) - timings.get("draft_n_accepted", 0),
        )

    def _sampled(self, ask: Ask, top_k: int) -> Answer:
        """Go on after an end token. An answer that is not UTF-8 is lost, and must be drawn again."""
        tokens: list[int] = []
        tops: list[TopLogprobs] = []
        options: dict[str, Any] = sampling_options(ask, no_top_k=0) | {
            "samplers": _SAMPLERS,
            "cache_prompt": False,
        }
        is_fixed = SEED in options or not options["temperature"]
        if options.keys() & PENALTIES:
            options = dict.fromkeys((FREQUENCY, PRESENCE), 0) | {"repeat_penalty": 1} | options
            options |= {"samplers": ["penalties", *_SAMPLERS], "repeat_last_n": len(ask.prompt) + ask.steps}
        options[BIAS] = list(options.get(BIAS, {}).items())
        while len(tokens) < ask.steps:
            try:
                answer = self._post(
                    replace(ask, prompt=(*ask.prompt, *tokens), steps=ask.steps - len(tokens)),
                    top_k,
                    **options,
                )
            except Refused as refusal:
                if refusal.status != 500 or not _SPLIT_CHARACTER.search(refusal.reason):
                    raise
                if is_fixed:  # it would be lost again
                    unread = {self._harmless + rank: -1.0 - rank for rank in range(top_k)}
                    return Answer(
                        Completion([self._harmless] * ask.steps, [unread] * ask.steps, (), range(ask.steps))
                    )
                self._lost += 1
                if self._lost > MOST_LOST_ANSWERS * max(len(self._timings), 100):
                    raise CouldNotRun(
                        "it withholds answers that are not UTF-8, too many here to judge the rest; "
                        "lower the temperature"
                    ) from None
                continue
            self._timings.append(answer["timings"])
            drawn, listed = answer["tokens"], _tops(answer)
            whole = len(listed) == len(drawn) and not answer["timings"].get("draft_n")
            tokens, tops = tokens + drawn, tops + (listed if whole else [{}] * len(drawn))
            self._decoded += len(drawn) - 1
        return Answer(Completion(tokens, tops))

    def _with_tops(self, ask: Ask, drawn: Completion, top_k: int) -> Completion:
        """Ask again for each list that a split character or speculation kept back."""
        tops = list(drawn.tops)
        for step, token in enumerate(drawn.tokens):
            if not tops[step]:
                context = (*ask.prompt, *drawn.tokens[:step])
                top = next(iter(_tops(self._next_token(ask, context, 0, top_k, cached=True))), {})
                tops[step] = {token: min(top.values(), default=0.0) - 1, **top}
        return replace(drawn, tops=tops)

    def _finish(self, ask: Ask, start: Completion, slot: int, top_k: int) -> Completion:
        forced = () if self._speculates else ask.forced
        flips = (
            step for step, pair in enumerate(zip(start.tokens, forced, strict=False)) if len(set(pair)) > 1
        )
        kept = start.cut(next(flips, ask.steps) + 1)
        tokens, tops = list(kept.tokens), list(kept.tops)
        self._decoded += max(len(tokens) - 1, 0)
        while (step := len(tokens)) < ask.steps:
            context = (*ask.prompt, *(forced or tokens)[:step])
            answer = self._next_token(ask, context, slot, top_k, cached=step > 0)
            if step and answer["timings"]["prompt_n"] != 1:  # the slot was cleared, and is full again now
                answer = self._next_token(ask, context, slot, top_k, cached=True)
            self._fed_singly += step > 0 and answer["timings"]["prompt_n"] == 1
            self._prefilled += step > 0 and answer["timings"]["prompt_n"] != 1
            tops.append(next(iter(_tops(answer)), {}))
            tokens.append(best_of(tops[-1]))
            if not tops[-1]:
                break
        return replace(kept, tokens=tokens, tops=tops, paths=kept.paths[: len(kept.tokens)])

    def _next_token(self, ask: Ask, context: Sequence[int], slot: int, top_k: int, cached: bool) -> Any:
        """Get one step's log-probabilities. A bias, applied after them, forces a safe throwaway token."""
        heartbeat()
        bias = [[self._harmless, _CERTAIN]]
        return self._post(
            replace(ask, prompt=tuple(context), steps=1),
            top_k,
            id_slot=slot,
            cache_prompt=cached,
            logit_bias=bias,
        )

    def _feed_in_pieces(self, ask: Ask) -> int | None:
        ends = range(max(1, len(ask.prompt) - _SINGLY_FED), len(ask.prompt))
        for end in ends:
            self._next_token(ask, ask.prompt[:end], 0, 0, cached=end != ends[0])
        return 0 if ends else None

    @cached_property
    def _harmless(self) -> int:
        return int(self.client.json("/tokenize", {"content": "a"})["tokens"][-1])

    def _logged_features(self) -> Features:
        log, features = self.served.log(), Features()
        # The first match is the model's own; a draft model's comes later.
        if flash := re.search(
            r"(?:flash_attn += |Flash Attention .*?)(enabled|disabled)$", log, re.MULTILINE
        ):
            features["flash attention"] = flash[1] == "enabled"
        if "n_ctx" in log:  # it logs at the level that would show them
            offloaded = re.search(r"offloaded ([1-9]\d*/\d+) layers to GPU", log)
            features["layers on the GPU"] = offloaded[1] if offloaded else False
        if cache := re.search(r"K \((\w+)\):.*V \((\w+)\):", log):
            features["KV cache"] = f"{cache[1]}/{cache[2]}"
        if (reuses := re.findall(r"graphs reused = +(\d+)", log)) or "graph reuse disabled" in log:
            features["graph reuse"] = any(map(int, reuses))
        return features


def variant_flags(variant: str | None) -> tuple[str, ...]:
    """The server flags that a noise-measuring variant adds to the command line."""
    if variant and variant.startswith(_NUDGED):
        return ("--rope-freq-base", variant.removeprefix(_NUDGED))
    return ()


def _tops(answer: Any) -> list[TopLogprobs]:
    return [
        {listed["id"]: logprob(listed["logprob"]) for listed in (*entry["top_logprobs"], entry)}
        for entry in answer.get("completion_probabilities") or ()
    ]
