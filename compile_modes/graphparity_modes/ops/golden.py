"""Records an op's reference results for a golden file, and checks both sides against them later."""

import base64
from dataclasses import replace

import numpy as np
import torch

from graphparity.base.check import Check, Verdict
from graphparity.base.errors import CouldNotRun, UsageError, first_line
from graphparity.golden.file import Damaged
from graphparity.golden.target import Stale
from graphparity.ops.case import OpCase
from graphparity.ops.compare import compare
from graphparity.ops.stored import OpGolden, store_values
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.flow import given_inputs, named_arguments, run_trial, settled
from graphparity_modes.ops.saved import decode_call, encode_call
from graphparity_modes.ops.search import holds_strategies
from graphparity_modes.ops.trial import Trial
from graphparity_modes.ops.verdict import judge


def record_op(case: OpCase) -> OpGolden | Check:
    """Record the reference's inputs and results, or return a Check that says why that failed."""

    def record(case: OpCase) -> OpGolden | Check:
        arguments = _arguments(case)
        trial = Trial(case, arguments)
        try:
            expectation = OpBaseline(trial.reference, arguments, case.options).expectation
            if error := expectation.outcome.error:
                raise CouldNotRun(f"the reference raised {error}")
        except CouldNotRun as failure:
            trial.failure = failure
            return judge(trial)
        call, contents = encode_call(arguments.args, arguments.kwargs)
        check = judge(trial)
        return OpGolden(
            check.model,
            str(arguments),
            {key: value for key, value in check.provenance.items() if key != "inputs"},
            call,
            {key: base64.b64encode(content.numpy().tobytes()).decode() for key, content in contents.items()},
            expectation.coarsest,
            store_values(expectation),
            tuple(sorted(expectation.outcome.aliases)),
        )

    return settled(record, case)


def replay_op(golden: OpGolden, case: OpCase) -> tuple[Check, ...] | Check:
    """Check the reference and the candidate against the golden file. Raises Stale if the inputs changed."""

    def replay(case: OpCase) -> tuple[Check, ...]:
        if (signature := str(_arguments(case))) != golden.signature:
            raise Stale(f"the inputs were ({golden.signature}), and are ({signature})")
        expectation = golden.expectation(case.options.fixed)
        case = replace(case, options=replace(case.options, gradients=False))  # the file holds none
        trial = run_trial(case, *_stored_inputs(golden), stored=expectation)
        candidate = judge(trial)
        if trial.baseline is None:
            return (candidate,)
        drift = compare(expectation, trial.baseline.run.outcome)
        verdict = Verdict.of(drift.findings)
        reference = Check(
            candidate.model,
            "reference",
            candidate.dtype,
            verdict,
            drift.findings,
            tally=drift.tally,
            provenance=candidate.provenance,
        )
        return _reworded(reference, "today's reference"), _reworded(candidate, "the candidate")

    return settled(replay, case)


def _arguments(case: OpCase) -> Arguments:
    inputs, kwargs = given_inputs(case)
    if case.options.random:
        raise UsageError("a golden file holds one call, so it cannot take random=True; pass the draws in")
    if holds_strategies((inputs, kwargs)):
        raise UsageError("a golden file holds one input, so it cannot take strategies; pass tensors")
    return named_arguments(case, inputs, kwargs)


def _stored_inputs(golden: OpGolden) -> tuple[tuple[object, ...], dict[str, object]]:
    try:
        raw = {key: base64.b64decode(text, validate=True) for key, text in golden.storages.items()}
        return decode_call(
            golden.call, {key: torch.tensor(np.frombuffer(x, np.uint8)) for key, x in raw.items()}
        )
    except Exception as error:
        raise Damaged(f"its inputs are damaged ({first_line(error)})") from None


def _reworded(check: Check, side: str) -> Check:
    def reword(message: str) -> str:
        return message.replace("the reference", "the golden file").replace("the candidate", side)

    return replace(check, findings=tuple(replace(x, message=reword(x.message)) for x in check.findings))
