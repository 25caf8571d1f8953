"""`golden_answers`: where a run leaves the text that it must begin with, and which tokens would not."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphparity.base.judgement import Finding
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.judges.run import Fork, WrongTurn
from graphparity.runner import Runner
from graphparity.trace import Guide, Trace

Decode = Callable[[Sequence[Sequence[int]]], list[str]]

# Some tokenizers spell a token by what precedes it, so a little of the prompt is decoded along.
_CONTEXT_TOKENS = 8
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def find_wrong_turns(
    case: Case, workload: Workload, trace: Trace, guide: Guide | None, runner: Runner
) -> tuple[WrongTurn, ...]:
    """Compares text, which other tokens may spell too. Ids past a case's prompt begin its answer."""
    found = []
    asked = zip(case.prompts or (), case.golden_answers or (), workload.requests, strict=True)
    for number, (prompt, answer, request) in enumerate(asked):
        length = len(prompt) if isinstance(prompt, tuple) else len(request.prompt)
        run = _Spelling(
            number, answer, request.prompt[:length], request.prompt[length:], trace, runner.decode
        )
        found.append(_wrong_turn(run, guide.tokens_of(number) if guide else run.tokens, runner))
    return tuple(filter(None, found))


@dataclass(frozen=True)
class _Spelling:
    """One request's steps, read as text."""

    number: int
    answer: str
    prompt: tuple[int, ...]
    given: tuple[int, ...]  # the answer's first tokens, which it was fed
    trace: Trace
    decode: Decode

    @cached_property
    def tokens(self) -> list[int]:
        return [int(token) for token in self.trace.tokens[self.trace.span(self.number)]]

    @cached_property
    def growing(self) -> list[str]:
        """Its text before each step, and after the last."""
        return self._texts([self.tokens[:count] for count in range(len(self.tokens) + 1)])

    def row(self, step: int) -> int:
        return int(self.trace.offsets[self.number]) + step

    def rivals(self, step: int) -> list[tuple[int, str]]:
        """A step's top tokens, best first, each with the text that it would leave."""
        top = self.trace.top_ids[self.row(step)].tolist()
        return list(zip(top, self._texts([[*self.tokens[:step], rival] for rival in top]), strict=True))

    def fits(self, text: str) -> bool:
        return text.startswith(self.answer) or self.answer.startswith(text.rstrip(_PART_OF_A_CHARACTER))

    def spelt(self, text: str) -> int:
        pairs = enumerate(zip(text, self.answer, strict=False))
        return next((at for at, (own, wanted) in pairs if own != wanted), min(len(text), len(self.answer)))

    def fork(self, step: int, token: int, text: str) -> Fork:
        return Fork(step, self.tokens[step], (*self.given, *self.tokens[:step], token), self.spelt(text))

    def _texts(self, continuations: Sequence[Sequence[int]]) -> list[str]:
        context = self.prompt[-_CONTEXT_TOKENS:]
        opening, *whole = self.decode([context, *((*context, *self.given, *each) for each in continuations)])
        return [text[len(opening) :] for text in whole]


def _wrong_turn(run: _Spelling, guided: Sequence[int], runner: Runner) -> WrongTurn | None:
    last = len(run.tokens) - 1
    # The last that fits, since a tokenizer may show part of a character as anything.
    wrong = max((step for step, text in enumerate(run.growing[:-1]) if run.fits(text)), default=0)
    # Past the step at which it leaves its guide, either its context or the guide's limits are not its own.
    pairs = enumerate(zip(run.tokens, guided, strict=False))
    left = next((step for step, (own, fed) in pairs if own != fed), last)
    finding = None if run.growing[-1].startswith(run.answer) else _finding(run, wrong)
    if finding is None and run.growing[left + 1].startswith(run.answer):
        return None
    if finding is None or left < wrong:
        end, forks = left, [run.fork(left, run.tokens[left], run.growing[left + 1])]
    else:
        end, forks = wrong, []
    forks += _forks(run, end, runner.encode([run.answer])[0])
    furthest_first = tuple(sorted(forks, key=lambda fork: -fork.spelt))
    return WrongTurn(run.number, run.prompt, run.answer, furthest_first, finding)


def _forks(run: _Spelling, end: int, answer_tokens: Sequence[int]) -> Iterator[Fork]:
    """Rivals that get further than the run did. One may come early: " the" also fits " there"."""
    reached = run.spelt(run.growing[end])
    for step in range(end + 1):
        for token, text in run.rivals(step):
            # Any stray byte reads as part of a character, so only the answer's own count as that.
            begins_more = text.endswith(_PART_OF_A_CHARACTER) and token in answer_tokens
            fork = run.fork(step, token, text)
            goes_further = run.fits(text) and fork.spelt + begins_more > reached
            is_answers_own = step == end and fork.tokens == tuple(answer_tokens[: len(fork.tokens)])
            if token != fork.chosen and (goes_further or is_answers_own):
                yield fork


def _finding(run: _Spelling, step: int) -> Finding:
    trace, row, settled = run.trace, run.row(step), len(run.growing[step])
    rivals = [text for _, text in run.rivals(step)]
    behind = trace.token_logprobs[row] - trace.top_logprobs[row]
    rank = next((rank for rank, text in enumerate(rivals) if len(text) > settled and run.fits(text)), None)
    if run.fits(run.growing[-1]):
        call = "it ran out of steps before the answer ended; give it more"
    elif rank is None:
        call = f"no token in its top {len(rivals)} fits the answer, so any is {behind[-1]:.3g} or more behind"
    else:
        call = f"{_quote(rivals[rank][settled:])} would fit the answer, and was {behind[rank]:.3g} behind"
    fed = f", fed the answer up to token {len(run.given) - 1}" if run.given else ""
    message = (
        f"expected {_quote(run.answer)}, but the reference wrote {_quote(run.growing[-1])}{fed}: "
        f"it chose {_quote(run.growing[step + 1][settled:])} at {trace.token_logprobs[row]:.4g}; {call}"
    )
    at = len(run.given) + step
    return Finding("golden-answer", message, run.number, at, place=answer_place(run.number, at))


def answer_place(request: int, step: int | None) -> str:
    return f"request {request}, token {step}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
