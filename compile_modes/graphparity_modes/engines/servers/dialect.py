"""What the engines' HTTP interfaces have in common, and what their counters prove of a batch."""

import math
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

from graphparity.base.serving import Event
from graphparity.base.sizes import MAX_TOP_K
from graphparity.completions import Completion
from graphparity.errors import CouldNotRun, UsageError
from graphparity.runner import UNKNOWN_VOCABULARY, Facts, RunSpec
from graphparity.trace import Path
from graphparity.workers.serve import heartbeat
from graphparity_modes.engines.driving import PREFILLED, Account, Ask
from graphparity_modes.engines.servers.client import Client

_UNSTATED_CONTEXT = 2048
_LONGEST_STEP = 0.1  # seconds between arrivals, until a step is seen to be quicker
# JSON has no infinity. vLLM sends this in its place, and llama.cpp the lowest float.
_RULED_OUT = -9999.0
_CHANGES_THE_MODEL = re.compile(r"--\S*(override|rope|load[-_]format|revision|lora)")


@dataclass(frozen=True)
class Answer:
    completion: Completion
    cached: int = 0  # prompt tokens that a prefix hit supplied
    passes: int | None = None  # that it took part in, if fewer than its tokens
    preempted: bool = False
    late: bool = False  # it was sent while another was running


def witnessed(
    asks: Sequence[Ask], answers: Sequence[Answer], moved: Counter[str], budget: int | None, tick: int
) -> list[Completion]:
    """`moved` is what the server counted meanwhile: passes, prefills, accepted, cached and preempted."""
    needed = sum(each.passes or len(each.completion.tokens) for each in answers) - moved["accepted"]
    # A counter may lag one pass behind the last answer.
    rows = min(len(asks), -(-needed // (moved["passes"] + 1))) if moved["passes"] else 1
    steps = Path(rows=rows if rows > 1 or len(asks) == 1 else None, tick=tick, decode_only=True)
    uncached = [len(ask.prompt) - answer.cached for ask, answer in zip(asks, answers, strict=True)]
    unplaced = moved["cached"] if not any(answer.cached for answer in answers) else 0
    completions = []
    for place, answer in enumerate(answers):
        longest = place == uncached.index(max(uncached))
        happened = {
            Event.HIT: answer.cached or (longest and unplaced),
            Event.LATER_CHUNK: (budget and uncached[place] - unplaced > budget)
            or (longest and moved["prefills"] > len(asks) + moved["preempted"]),
            Event.LATE_ARRIVAL: answer.late,
        }
        story = f"a batch of {len(asks)} requests" + f", after a prefix hit of {answer.cached} tokens" * bool(
            answer.cached
        )
        own = replace(
            steps,
            hit=answer.cached or unplaced * (len(asks) == 1),
            story=story if len(asks) > 1 or answer.cached else "",
        )
        paths = [replace(own, decode_only=False, events=tuple(str(e) for e, did in happened.items() if did))]
        paths += [own] * (len(answer.completion.tokens) - 1)
        if answer.preempted:
            paths[-1] = replace(paths[-1], events=(*paths[-1].events, str(Event.PREEMPTED_IN_DECODE)))
        completions.append(replace(answer.completion, paths=paths))
    return completions


@dataclass(frozen=True)
class Served:
    """One healthy server, and all that is known of it."""

    spec: RunSpec
    client: Client
    card: dict[str, Any]  # its model's entry in /v1/models
    command: tuple[str, ...]  # empty unless we launched it
    log: Callable[[], str]  # likewise
    prefix_cache: bool | None = None
    adapters: tuple[str, ...] = ()  # those that it was launched with, in order


class Dialect(ABC):
    """One engine's HTTP API. The defaults suit vLLM and SGLang, which both extend OpenAI's."""

    # For each figure that `witnessed` reads: the counters, with a label or none, whose sum it is.
    counters: ClassVar[dict[str, tuple[tuple[str, str], ...]]] = {}
    budget: int | None = None  # tokens in a step, where it shows that; 0 if it cuts no prompt
    most_logprobs = MAX_TOP_K
    samples = True

    def __init__(self, served: Served) -> None:
        self.served, self.client = served, served.client
        # What earlier traffic left in the prefix cache stays out of this run. Its own prefixes are shared.
        self._salt = secrets.token_hex(16)
        self._batches, self._step_seconds = count(), _LONGEST_STEP

    @abstractmethod
    def describe(self) -> Facts: ...

    @abstractmethod
    def answer(self, ask: Ask, top_k: int) -> Answer: ...

    @abstractmethod
    def account(self) -> Account: ...

    def complete(self, asks: Sequence[Ask], top_k: int) -> list[Completion]:
        running: list[Ask] = []

        def send(ask: Ask) -> Answer:
            time.sleep(ask.arrives * self._step_seconds)
            late = bool(ask.arrives and running)
            running.append(ask)
            answer = self.answer(ask, top_k)
            running.remove(ask)
            return replace(answer, late=late)

        before, started = self._counted(), time.monotonic()
        answers = self.client.together(send, asks)
        seconds = (time.monotonic() - started) / max(ask.steps for ask in asks)
        self._step_seconds = min(self._step_seconds, seconds)
        return witnessed(asks, answers, self._counted() - before, self.budget, next(self._batches))

    def salt(self, ask: Ask) -> str:
        return secrets.token_hex(16) if ask.cold or self.served.prefix_cache is False else self._salt

    def _counted(self) -> Counter[str]:
        metrics = self.client.metrics() or ""
        return Counter(
            {name: sum(counter(metrics, *each) for each in own) for name, own in self.counters.items()}
        )

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self.tokenize(prompt) for prompt in _beating(prompts)]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.detokenize(list(tokens)) for tokens in _beating(sequences)]

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self.served.card["id"], "prompt": text, "add_special_tokens": True}
        answer = self.client.optional("/tokenize", body)
        return list(self._tokenizer.encode(text) if answer is None else answer["tokens"])

    def detokenize(self, tokens: list[int]) -> str:
        answer = self.client.optional("/detokenize", {"model": self.served.card["id"], "tokens": tokens})
        return str(
            self._tokenizer.decode(tokens) if answer is None else answer.get("text", answer.get("prompt"))
        )

    def facts(
        self,
        engine: str,
        version: object,
        context: int | None,
        dtype: str | None,
        plain: bool,
        root: str | None = None,
    ) -> Facts:
        """Build the server's Facts. The oracle needs MODEL's own weights, unquantized (`plain`)."""
        served = self.served
        same = (root or served.card.get("root")) == served.spec.case.model
        oracle = dtype and plain and same and not _CHANGES_THE_MODEL.search(" ".join(served.command))
        return Facts(
            vocabulary=UNKNOWN_VOCABULARY,
            context=(context or served.card.get("max_model_len") or _UNSTATED_CONTEXT) - 1,
            engine=engine,
            variants=() if oracle else (PREFILLED,),
            fallback_variants=(PREFILLED,),
            precision=dtype if plain else None,
            computes_in=dtype if plain else None,
            scores_prompts=True,
            provenance={"version": str(version), **({"dtype": dtype} if dtype else {})},
        )

    @cached_property
    def _tokenizer(self) -> Any:
        case = self.served.spec.case
        try:
            from graphparity_modes.models.hub import load_tokenizer

            return load_tokenizer(case.model, case.trust_remote_code)
        except (ImportError, CouldNotRun) as lack:
            raise UsageError(
                f"the server has no tokenizer, and {lack}; give the prompts as token ids"
            ) from None


def logprob(value: float | None) -> float:
    """Parse a log-probability from JSON, where null means NaN and a very low value means -inf."""
    return math.nan if value is None else -math.inf if value <= _RULED_OUT else float(value)


def require_length(tokens: Sequence[int], ask: Ask, finish: object) -> None:
    if len(tokens) != ask.steps:
        raise CouldNotRun(
            f"it returned {len(tokens)} of {ask.steps} tokens, though told to ignore the end of text "
            f"(finish reason: {finish})"
        )


def counter(metrics: str, name: str, label: str = "") -> int:
    """The sum of a Prometheus counter's samples, or of those that have this label."""
    samples = re.findall(rf"^{re.escape(name)}(\{{.*\}})? +(\S+)", metrics, re.MULTILINE)
    return round(sum(float(value) for labels, value in samples if label in labels))


def _beating(items: Sequence[Any]) -> Any:
    for item in items:
        heartbeat()
        yield item
