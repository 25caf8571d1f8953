"""The runner of `server` and `llamacpp`: finds or launches a server, awaits it, and picks its dialect."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from graphparity.base.files import scratch_folder
from graphparity.base.inputs import CONVERSATIONS
from graphparity.base.workload import Workload
from graphparity.errors import CouldNotRun, UsageError, first_line, unknown
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Guide, Trace
from graphparity.workers.serve import heartbeat, progress
from graphparity_modes.engines.driving import drive, exact_float32
from graphparity_modes.engines.servers.client import Client, read_key
from graphparity_modes.engines.servers.dialect import Dialect, Served
from graphparity_modes.engines.servers.llamacpp import LlamaCppDialect, variant_flags
from graphparity_modes.engines.servers.openai import OpenAIDialect
from graphparity_modes.engines.servers.part import BehindHttp, LlamaCpp
from graphparity_modes.engines.servers.process import Process
from graphparity_modes.engines.servers.sglang import SglangDialect
from graphparity_modes.engines.servers.vllm import VllmDialect

# By the owner that each names in /v1/models.
DIALECTS: dict[str, type[Dialect]] = {
    "vllm": VllmDialect,
    "sglang": SglangDialect,
    "llamacpp": LlamaCppDialect,
    "openai": OpenAIDialect,
}

_POLL_SECONDS = 0.1
_HEALTH_SECONDS = 30.0  # SGLang's health check generates a token
_SILENT_URL_SECONDS = 2.0  # a server that is said to be running gets this long to accept a connection

Card = dict[str, Any]

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")
_GGUF_ENDING = re.compile(r"([-.](gguf|b?f16|f32|i?q\d\w*))+(:\w+)?$")
_MODEL_FLAGS = ("-m", "--model", "--model-path", "--model_path", "-hf", "--hf-repo")


class ServerRunner(AbstractContextManager["ServerRunner"]):
    def __init__(self, spec: RunSpec) -> None:
        (part,) = spec.mode.parts
        assert isinstance(part, BehindHttp)
        self._spec, self._part = spec, part
        key, command = read_key(part.api_key_env), part.command(spec.case) + variant_flags(spec.variant)
        self._files, adapters = ExitStack(), tuple(spec.case.adapter_names) * isinstance(part, LlamaCpp)
        if adapters:
            from graphparity_modes.engines.servers.gguf_adapters import adapter_flags

            command += adapter_flags(spec.case, self._files.enter_context(scratch_folder()))
        self._switches = exact_float32() if command else {}
        self._process = process = Process(command, part.log, key) if command else None
        self._client = Client(process.url if process else part.url or "", key, spec.case.timeout)
        with self._blamed():
            self._await_health()
            card, self._is_model = self._card(command)
            self._served_as = served_as(card)
            served = Served(
                spec,
                self._client,
                card,
                command,
                lambda: process.log if process else "",
                part.prefix_cache,
                adapters,
            )
            self._dialect = DIALECTS.get(part.dialect or card.get("owned_by", ""), OpenAIDialect)(served)
            self._facts = self._dialect.describe()

    def __exit__(self, *exception: object) -> None:
        if self._process:
            self._process.stop()
        self._files.close()

    def describe(self) -> Facts:
        provenance = self._facts.provenance | {"served_model": self._served_as} | self._switches
        provenance[self._part.name] = f"({self._facts.engine} {provenance.pop('version')}".strip() + ")"
        if self._process:
            provenance["log"] = str(self._process.log_path)
        return replace(
            self._facts,
            provenance=provenance,
            forms_batches=True,
            samples=self._dialect.samples,
            abilities=(CONVERSATIONS, *self._facts.abilities),
            budget=self._dialect.budget or 0,
            remote=not self._process,
        )

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        with self._blamed():
            return self._dialect.encode(prompts)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        with self._blamed():
            return self._dialect.decode(sequences)

    def run(self, workload: Workload, guide: Guide | None) -> Trace:
        top_k = min(self._spec.case.top_k, self._facts.vocabulary, self._dialect.most_logprobs)
        with self._blamed():
            trace = drive(self._dialect, self._spec, workload, guide, top_k, self._facts.scores_prompts)
        kept = (f"its log: {self._process.log_path}",) if self._process else ()
        model = self._spec.case.model
        named = (f"the server serves {self._served_as}",) * (self._is_model and self._served_as != model)
        other = (
            f"the server serves {self._served_as}, not {model}; "
            "correct MODEL, or if they are one model, give the server's name for it as served_name"
        )
        doubts = trace.doubts + (other,) * (not self._is_model)
        return replace(trace, doubts=doubts, notes=trace.notes + named + kept)

    def _await_health(self) -> None:
        progress("waiting for the server")
        started, patience = time.monotonic(), self._part.startup or self._spec.case.timeout
        while True:
            waited, answered = time.monotonic() - started, True
            try:
                status = self._client.send("/health", None, min(_HEALTH_SECONDS, patience))[0]
                last = f"/health answers HTTP {status}"
            except CouldNotRun as failure:
                status, last, answered = 0, failure.reason, False
            if self._process and self._process.ending():
                raise CouldNotRun("it never became healthy")
            if 0 < status < 500 and status != 429:  # a gateway may have no such page; the next request tells
                return
            expected = answered or self._process or self._part.startup
            if waited >= patience or (not expected and waited >= _SILENT_URL_SECONDS):
                raise CouldNotRun(f"it never became healthy in {waited:.0f} s: {last}")
            heartbeat()
            time.sleep(_POLL_SECONDS)

    def _card(self, command: Sequence[str]) -> tuple[Card, bool]:
        """The entry of /v1/models to ask, and whether it is MODEL, as `served_name` vouches."""
        cards = {card["id"]: card for card in self._client.json("/v1/models")["data"]}
        if (name := self._part.served_name) and name not in cards:
            raise unknown("served_name", name, cards)
        model = self._spec.case.model
        listed = [card for card in cards.values() if lists(card, model, command)]
        card = cards.get(name or model) or next(iter(listed or cards.values()))
        return card, bool(name) or card in listed or was_launched_on(card, model, command)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Add to any error which side's server failed, and the end of its log if we launched it."""
        try:
            try:
                yield
            except UsageError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
                raise CouldNotRun(f"its answer has an unknown shape ({first_line(error)})") from None
        except CouldNotRun as failure:
            reason = f"the {self._spec.role}'s server failed: {failure.reason}"
            if not self._process:
                raise CouldNotRun(reason) from None
            if ending := self._process.ending(patience=0.5):
                reason += f"; it {ending}"
            raise CouldNotRun(f"{reason}; its log: {self._process.log_path}", self._process.tail) from None


def served_as(card: Card) -> str:
    """The name by which a server knows a model, and the weights behind it if it names others."""
    return f"{card['id']} ({root})" if (root := card.get("root")) and root != card["id"] else str(card["id"])


def lists(card: Card, model: str, command: Sequence[str]) -> bool:
    """Whether the entry itself says that it is this model."""
    return _same(_root(card), model) or (_same(card["id"], model) and not _denies(card, model, command))


def was_launched_on(card: Card, model: str, command: Sequence[str]) -> bool:
    """Whether the command loads this model under any name, or a GGUF file that the user chose for it."""
    words = [piece for word in command for piece in word.split("=", 1)]
    loaded = [
        word for before, word in pairwise(words) if before in _MODEL_FLAGS or not before.startswith("-")
    ]
    chosen = any(_same(word, model) or word.lower().endswith(".gguf") for word in loaded)
    return chosen and not _denies(card, model, command)


def _denies(card: Card, model: str, command: Sequence[str]) -> bool:
    """Whether its weights are another hub model's. A folder's name may be anything, and so may an alias."""
    root = _root(card)
    alias = root == card["id"] and any(word.rpartition("=")[2] == root for word in command)
    return _is_hub_id(root) and _is_hub_id(model) and not _same(root, model) and not alias


def _root(card: Card) -> str:
    return str(card.get("root") or card["id"])


def _same(one: str, other: str) -> bool:
    """Two hub ids must agree in full. A folder or a file is known by its last name."""
    if one == other or (_exists(one) and _exists(other)):
        return Path(one).resolve() == Path(other).resolve()
    one, other = ("/".join(found.groups()) if (found := _HUB_CACHE.search(n)) else n for n in (one, other))
    if _is_hub_id(one) and _is_hub_id(other):
        return one.lower() == other.lower()
    names = [Path(name).name.lower() for name in (one, other)]
    if not all(name.endswith(".gguf") for name in names):  # two files of one model may hold other weights
        names = [_GGUF_ENDING.sub("", name) for name in names]
    return names[0] == names[1]


def _exists(name: str) -> bool:
    return os.access(name, os.F_OK)  # Path.exists raises on a word that is too long for a path


def _is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith("gguf") and not _exists(name)
