"""Converts engine output (a token and a map of log-probabilities for each step) to a trace."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from graphparity.errors import CouldNotRun
from graphparity.trace import Path, Step, Trace

TopLogprobs = Mapping[int, float]


@dataclass(frozen=True)
class Completion:
    tokens: Sequence[int]  # what the engine emitted, or would have emitted
    tops: Sequence[TopLogprobs]  # for each step, by token id: the top K and the emitted token
    paths: Sequence[Path] = ()  # how its first steps ran, as far as the engine showed
    left_out: Container[int] = ()  # the steps whose answers could not be read

    def cut(self, steps: int) -> "Completion":
        return Completion(self.tokens[:steps], self.tops[:steps], self.paths[:steps], self.left_out)

    def path_of(self, step: int, ran: tuple[str, ...] = ()) -> Path:
        return replace(self.paths[step] if step < len(self.paths) else Path(), ran=ran)


def best_of(top: TopLogprobs) -> int:
    """The greedy choice. Like argmax, it takes the lowest id in a tie."""
    return _ranked(top)[0] if top else -1


def is_placeholder(token: int, top: TopLogprobs) -> bool:
    """Whether these are dummy values, as engines give drafted tokens. A true 0.0 has finite rivals."""
    return top.get(token) == 0.0 and all(value == -math.inf for id_, value in top.items() if id_ != token)


def trace_of(completions: Sequence[Completion], top_k: int, speculates: bool, path: Path) -> Trace:
    """Build a trace. Missing or false log-probabilities raise, or under speculation leave tokens only."""
    problems = (_lack(number, completion, top_k) for number, completion in enumerate(completions))
    if not (problem := next(filter(None, problems), None)):
        return Trace.of(
            [
                [
                    replace(
                        listed_step(token, each.tops[at], top_k, each.path_of(at, path.ran)),
                        left_out=at in each.left_out,
                    )
                    for at, token in enumerate(each.tokens)
                ]
                for each in completions
            ]
        )
    if not speculates:
        raise CouldNotRun(problem)
    if any(math.isnan(value) for each in completions for top in each.tops for value in top.values()):
        raise CouldNotRun(f"{problem}, and others are NaN, which comparing tokens alone would hide")
    requests = [
        [bare_step(token, each.path_of(at, path.ran)) for at, token in enumerate(each.tokens)]
        for each in completions
    ]
    return Trace.of(requests, tokens_only=True)


def bare_step(token: int, path: Path) -> Step:
    """A step of a trace that has tokens only."""
    return Step(token, math.nan, [token], [math.nan], path=path)


def _lack(number: int, completion: Completion, top_k: int) -> str | None:
    tokens, tops = completion.tokens, completion.tops
    if len(tops) != len(tokens):
        return f"request {number} has log-probabilities for {len(tops)} of its {len(tokens)} tokens"
    for step, (token, top) in enumerate(zip(tokens, tops, strict=True)):
        place = f"request {number}, step {step}"
        if len(top) < top_k:
            return (
                f"{place} has fewer log-probabilities than asked: {len(top)} of {top_k}; "
                "raise the engine's cap, or lower --top-k"
            )
        if token not in top:
            return f"{place} has no log-probability for the token that it emitted"
        if step and is_placeholder(token, top):
            return f"{place} has a placeholder of 0.0 for its log-probabilities"
    return None


def listed_step(token: int, top: TopLogprobs, top_k: int, path: Path) -> Step:
    ids = _ranked(top)[:top_k]
    return Step(token, top[token], ids, [top[id_] for id_ in ids], path=path)


def _ranked(top: TopLogprobs) -> list[int]:
    """Token ids, best first. A NaN comes first, so that truncating to the top K cannot hide it."""
    return sorted(top, key=lambda id_: (-math.inf if math.isnan(top[id_]) else -top[id_], id_))
