"""`golden_answers`: the text that each prompt's continuation must begin with."""

import json
from collections.abc import Callable, Sequence

from graphparity.base.check import Finding
from graphparity.base.trace import Trace
from graphparity.base.workload import Workload

Decode = Callable[[Sequence[Sequence[int]]], list[str]]

# Some tokenizers spell a token by what precedes it, so a little of the prompt is decoded along.
_CONTEXT_TOKENS = 8
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def check_answers(
    answers: Sequence[str], workload: Workload, trace: Trace, decode: Decode
) -> tuple[Finding, ...]:
    """A finding for each wrong answer. It compares text, since other tokens may spell the same text."""
    findings = (
        _check(number, answer, request.prompt[-_CONTEXT_TOKENS:], trace, decode)
        for number, (answer, request) in enumerate(zip(answers, workload.requests, strict=True))
    )
    return tuple(finding for finding in findings if finding)


def _check(
    number: int, answer: str, context: tuple[int, ...], trace: Trace, decode: Decode
) -> Finding | None:
    def texts(continuations: Sequence[Sequence[int]]) -> list[str]:
        opening, *whole = decode([context, *((*context, *tokens) for tokens in continuations)])
        return [text[len(opening) :] for text in whole]

    def fits(text: str) -> bool:
        return text.startswith(answer) or answer.startswith(text.rstrip(_PART_OF_A_CHARACTER))

    tokens = trace.tokens[trace.span(number)].tolist()
    growing = texts([tokens[:count] for count in range(len(tokens) + 1)])
    if growing[-1].startswith(answer):
        return None
    step = next((step for step, text in enumerate(growing[1:]) if not fits(text)), len(tokens) - 1)
    row, settled = trace.span(number).start + step, len(growing[step])
    rivals = texts([[*tokens[:step], rival] for rival in trace.top_ids[row].tolist()])
    behind = trace.token_logprobs[row] - trace.top_logprobs[row]
    rank = next((rank for rank, text in enumerate(rivals) if len(text) > settled and fits(text)), None)
    if fits(growing[-1]):
        call = "it ran out of steps before the answer ended; give it more"
    elif rank is None:
        call = f"no token in its top {len(rivals)} fits the answer, so any is {behind[-1]:.3g} or more behind"
    else:
        call = f"{_quote(rivals[rank][settled:])} would fit the answer, and was {behind[rank]:.3g} behind"
    message = (
        f"expected {_quote(answer)}, but the reference wrote {_quote(growing[-1])}: "
        f"it chose {_quote(growing[step + 1][settled:])} at {trace.token_logprobs[row]:.4g}; {call}"
    )
    return Finding("golden-answer", message, number, step, place=f"request {number}, token {step}")


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
