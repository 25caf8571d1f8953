"""Any server with OpenAI's `/v1/completions`. It names tokens by their text, and cannot be forced.

So a request that leaves the reference's tokens, or ends, is sent again with them in its prompt.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

from graphparity.base.words import plural
from graphparity.completions import Completion, TopLogprobs, best_of
from graphparity.errors import CouldNotRun
from graphparity.runner import Facts
from graphparity_modes.engines.driving import Account, Ask
from graphparity_modes.engines.servers.dialect import Answer, Dialect, Served, logprob

_SPACES = (" ", "\u2581")

Listing = tuple[Any, list[tuple[Any, float]]]  # one step's token, and its top tokens with their values


class OpenAIDialect(Dialect):
    most_logprobs = 5  # the API reference's limit
    samples = False

    def __init__(self, served: Served) -> None:
        super().__init__(served)
        self._steps: list[str] = []  # how each went: "prefilled", "decoded" or "left_out"
        self._keeps_spaces, self._unexplained_ends = False, 0

    def describe(self) -> Facts:
        facts = self.facts("openai", "", None, None, plain=False)
        stated = getattr(self._tokenizer, "model_max_length", facts.context + 1)
        return replace(facts, context=min(facts.context, stated - 1), scores_prompts=False)

    def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text))

    def detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def answer(self, ask: Ask, top_k: int) -> Answer:
        tokens: list[int] = []
        tops: list[TopLogprobs] = []
        left_out, has_ended, ends = set(), False, set(self._tokenizer.all_special_ids)
        while (first := len(tokens)) < ask.steps:
            listings = self._post([*ask.prompt, *(ask.forced or tokens)[:first]], ask.steps - first, top_k)
            # A server may send nothing for the end of text.
            for step, (emitted, listed) in enumerate(listings[: ask.steps - first] or [(None, [])], first):
                token, top = self._id_of(emitted), {self._id_of(name): value for name, value in listed}
                # It ended in place of this step, so decode chose an end token there.
                self._unexplained_ends += has_ended and emitted is not None and ends.isdisjoint(top)
                # Tokens of one text collapse into one entry, so a short list hides some too.
                if has_ended or token is None or None in top or token not in top or len(top) < top_k:
                    left_out.add(step)
                    top = {number: -top_k - number for number in range(top_k)}
                tops.append(own := {id_: value for id_, value in top.items() if id_ is not None})
                tokens.append(best_of(own) if step in left_out or token is None else token)
                self._steps.append(
                    "left_out" if step in left_out else "decoded" if step > first else "prefilled"
                )
                has_ended = False
                if token is None or (ask.forced and token != ask.forced[step]):
                    break
            else:
                has_ended = token not in ends
        return Answer(Completion(tokens, tops, left_out=left_out))

    def account(self) -> Account:
        counts = {name: self._steps.count(name) for name in ("prefilled", "decoded", "left_out")}
        account = Account(forced=True, features={"its decode path": counts["decoded"] > 0}, counts=counts)
        if count := counts["left_out"]:
            account.notes.append(
                f"{plural(count, 'step')} were left out, since their tokens could not be read"
            )
        if count := self._unexplained_ends:
            account.doubts.append(f"it ended {plural(count, 'answer')} early, where no end of text is likely")
        return account

    def _post(self, prompt: list[int], steps: int, top_k: int) -> list[Listing]:
        body = {"model": self.served.card["id"], "prompt": prompt, "max_tokens": steps}
        choice = self.client.json("/v1/completions", body | {"temperature": 0, "logprobs": top_k})["choices"][
            0
        ]
        if not (given := choice.get("logprobs")):
            if choice.get("text"):
                raise CouldNotRun("it sends no log-probabilities, though they were asked for")
            return []
        if "content" in given:  # the form of chat completions, which some servers use here too
            listings = [
                (
                    _name(step),
                    [(_name(each), logprob(each["logprob"])) for each in (*step["top_logprobs"], step)],
                )
                for step in given["content"] or ()
            ]
        else:
            pairs = zip(given["tokens"], given["top_logprobs"], strict=True)
            listings = [
                (text, [(x, logprob(value)) for x, value in (top or {}).items()]) for text, top in pairs
            ]
        self._keeps_spaces |= any(
            str(name).startswith(_SPACES) for _, listed in listings for name, _ in listed
        )
        return listings

    def _id_of(self, name: Any) -> int | None:
        if not isinstance(name, str):
            return name if isinstance(name, int) else None
        inside, alone = self._texts
        ids = inside.get(name, set()) | (set() if self._keeps_spaces else alone.get(name, set()))
        return min(ids) if len(ids) == 1 and "\ufffd" not in name else None

    @cached_property
    def _texts(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        """The ids by their text inside a sentence, and by their text alone, which may lack its space."""
        tokenizer, inside, alone = self._tokenizer, defaultdict(set), defaultdict(set)
        ids, before = range(len(tokenizer)), tokenizer.encode("a", add_special_tokens=False)
        texts = tokenizer.batch_decode([[*before, id_] for id_ in ids], clean_up_tokenization_spaces=False)
        lone = tokenizer.batch_decode([[id_] for id_ in ids], clean_up_tokenization_spaces=False)
        opening = tokenizer.decode(before)
        for id_, text, own, piece in zip(ids, texts, lone, tokenizer.convert_ids_to_tokens(ids), strict=True):
            inside[text.removeprefix(opening)].add(id_)
            alone[own].add(id_)
            if piece and piece.startswith(_SPACES):  # SentencePiece's own spelling
                inside[piece].add(id_)
        return inside, alone


def _name(entry: dict[str, Any]) -> Any:
    return entry.get("id", entry["token"])
