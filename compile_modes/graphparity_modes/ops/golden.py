"""Records an op's reference results for a golden file, and checks both sides against them later."""

import base64
from dataclasses import replace

import numpy as np
import torch

from graphparity.base.judgement import Judgement
from graphparity.errors import CouldNotRun, UsageError, first_line
from graphparity.golden.target import Stale
from graphparity.ops.api import OpCase
from graphparity.ops.compare import compare_outcomes
from graphparity.ops.golden import OpGolden, store_values
from graphparity.results.check import OpenCheck
from graphparity.store.envelope import Damaged
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.ops.baseline import OpBaseline
from graphparity_modes.ops.flow import given_inputs, named_arguments, run_trial, settled
from graphparity_modes.ops.judgement import judge_trial
from graphparity_modes.ops.saved import decode_call, encode_call
from graphparity_modes.ops.search import holds_strategies
from graphparity_modes.ops.trial import OpTrial


def record_op(case: OpCase) -> OpGolden | OpenCheck:
    """Record the reference's inputs and results, or return a Check that says why that failed."""

    def record(case: OpCase) -> OpGolden | OpenCheck:
        arguments = _arguments(case)
        trial = OpTrial(case, arguments)
        try:
            expectation = OpBaseline(trial.reference, arguments, case.options).expectation
            if error := expectation.outcome.error:
                raise CouldNotRun(f"the reference raised {error}")
        except CouldNotRun as failure:
            trial.failure = failure
            return judge_trial(trial)
        call, contents = encode_call(arguments.args, arguments.kwargs)
        check = judge_trial(trial)
        return OpGolden(
            check.model,
            str(arguments),
            {key: value for key, value in check.judgement.provenance.items() if key != "inputs"},
            call,
            {key: base64.b64encode(content.numpy().tobytes()).decode() for key, content in contents.items()},
            expectation.coarsest,
            store_values(expectation),
            tuple(sorted(expectation.outcome.aliases)),
        )

    return settled(record, case)


def replay_op(golden: OpGolden, case: OpCase) -> tuple[OpenCheck, ...] | OpenCheck:
    """Check the reference and the candidate against the golden file. Raises Stale if the inputs changed."""

    def replay(case: OpCase) -> tuple[OpenCheck, ...]:
        if (signature := str(_arguments(case))) != golden.signature:
            raise Stale(f"the inputs were ({golden.signature}), and are ({signature})")
        expectation = golden.expectation(case.options.fixed)
        case = replace(case, options=replace(case.options, gradients=False))  # the file holds none
        trial = run_trial(case, *_stored_inputs(golden), stored=expectation)
        candidate = judge_trial(trial)
        if trial.baseline is None:
            return (candidate,)
        drift = compare_outcomes(expectation, trial.baseline.run.outcome)
        said = Judgement(drift.findings, tally=drift.tally, provenance=candidate.judgement.provenance)
        reference = OpenCheck(candidate.model, "reference", candidate.dtype, said)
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


def _reworded(check: OpenCheck, side: str) -> OpenCheck:
    def reword(message: str) -> str:
        return message.replace("the reference", "the golden file").replace("the candidate", side)

    findings = tuple(replace(x, message=reword(x.message)) for x in check.findings)
    return replace(check, judgement=replace(check.judgement, findings=findings))
