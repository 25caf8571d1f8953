"""The commands that run one kind of check, and `explain`."""

import argparse
import math
import re
import signal
from functools import partial
from itertools import count
from pathlib import Path

from graphparity.audit import run_audit
from graphparity.base.precisions import DTYPES
from graphparity.case import Case
from graphparity.checks.cases import run_case
from graphparity.checks.invariance import check_invariance
from graphparity.checks.relations import RELATIONS
from graphparity.checks.rollouts import SCORE_OPTIONS, score
from graphparity.checks.scorers import DEFAULT_REFERENCE, DEFAULT_SCORER, SCORER_OPTIONS, compare_scorers
from graphparity.cli.flags import (
    add_case_flags,
    add_model,
    add_options,
    case_from,
    case_options,
    command,
    single_side,
)
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, show_result, write_outputs
from graphparity.cli.progress import show_progress
from graphparity.cli.watching import watch
from graphparity.errors import UsageError
from graphparity.explain.explanation import Explanation, may_replace
from graphparity.explain.stages import choose_check, explain
from graphparity.reports.page import audit_page, explanation_page, result_page
from graphparity.reports.terminal import render_audit, render_explanation
from graphparity.results.check import Check, Verdict
from graphparity.results.text import render_check
from graphparity.store.results import read_result
from graphparity.workloads.grid import BATCH_SIZES, PROPOSAL_LENGTHS

_FIELDS = {
    "tokens": "token ids",
    "prompt": "the prompt's token ids, if the tokens leave them out",
    "sampler": "the sampler's log-probabilities",
    "trainer": "the trainer's",
    "mask": "0 for each token to leave out",
}


def _check_flags(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser)
    parser.add_argument("--watch", action="store_true", help="check again whenever a source file changes")
    add_outputs(parser)
    add_quiet(parser)


@command("check", _check_flags)
def run_check_command(arguments: argparse.Namespace) -> int:
    """Check a model's fast modes against its reference."""
    case = case_from(arguments)
    require_outputs(arguments)
    if arguments.watch:
        watch([case.model, case.reference, *map(str, case.modes)], partial(_check, case, arguments))
    return _check(case, arguments)


def _check(case: Case, arguments: argparse.Namespace) -> int:
    shown: list[Check] = []

    def announce(check: Check) -> None:
        progress.say("\n" * bool(shown) + render_check(check))
        shown.append(check)

    with show_progress(arguments.quiet) as progress:
        result = run_case(case, progress, announce=announce)
    if len(shown) > 1:
        print(f"\n{result.summary}", flush=True)
    write_outputs(arguments, result, result_page)
    return result.verdict.exit_code


def _audit_flags(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser, without=["fail_fast"])
    parser.add_argument("--only", action="append", metavar="NAME", help="try only this change; may repeat")
    add_outputs(parser)
    add_quiet(parser)


@command("audit", _audit_flags)
def run_audit_command(arguments: argparse.Namespace) -> int:
    """Inject known faults and harmless changes into a mode, and show what the check makes of each."""
    case = case_from(arguments)
    require_outputs(arguments)
    with show_progress(arguments.quiet) as progress:
        audit = run_audit(case, arguments.only or (), progress)
    print(render_audit(audit), flush=True)
    write_outputs(arguments, audit, audit_page)
    return audit.verdict.exit_code


def _invariance_flags(parser: argparse.ArgumentParser) -> None:
    add_case_flags(parser, without=["fail_fast", "cache"], one_side=True)
    parser.add_argument(
        "--relation", action="append", choices=RELATIONS, help="may repeat (default: all that the mode has)"
    )
    add_outputs(parser)
    add_quiet(parser)


@command("invariance", _invariance_flags)
def run_invariance_command(arguments: argparse.Namespace) -> int:
    """Check that one side's numbers depend on no batch, chunk, phase or cached prefix."""
    mode, relations = single_side(arguments, "invariance"), arguments.relation
    require_outputs(arguments)
    with show_progress(arguments.quiet) as progress:
        result = check_invariance(
            mode=mode, relations=relations, progress=progress, **case_options(arguments)
        )
    return show_result(arguments, result)


def _scorers_flags(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_options(parser, SCORER_OPTIONS)
    flag = parser.add_argument
    kinds = f"{DEFAULT_SCORER}, {DEFAULT_REFERENCE} or package.module:function (default: %(default)s)"
    flag("--scorer", default=DEFAULT_SCORER, metavar="NAME", help=kinds)
    flag("--reference", default=DEFAULT_REFERENCE, metavar="NAME", help="the same (default: %(default)s)")
    for name, default in (("--batch-sizes", BATCH_SIZES), ("--proposal-lengths", PROPOSAL_LENGTHS)):
        flag(
            name,
            type=_numbers,
            default=",".join(map(str, default)),
            metavar="N,N",
            help="(default: %(default)s)",
        )
    add_outputs(parser, html=False)
    add_quiet(parser)


@command("scorers", _scorers_flags)
def run_scorers_command(arguments: argparse.Namespace) -> int:
    """Check that two ways to score speculative proposals give the same scores."""
    require_outputs(arguments)
    names = ("model", "scorer", "reference", "batch_sizes", "proposal_lengths", *SCORER_OPTIONS)
    with show_progress(arguments.quiet) as progress:
        result = compare_scorers(**{name: getattr(arguments, name) for name in names}, progress=progress)
    return show_result(arguments, result)


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("write whole numbers with commas, such as 1,2,4") from None


def _score_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", metavar="MODEL", help="the weights that made the rollouts")
    flag(
        "rollouts",
        metavar="ROLLOUTS.jsonl",
        help="one rollout on each line, as NeMo-RL, TRL, slime or OpenRLHF holds them",
    )
    flag("--dtype", metavar="D", help=f"that the run used: {', '.join(DTYPES)} (default: bfloat16)")
    flag(
        "--sampling", metavar="SETTINGS", help="that the values may come after: 'temperature=0.8, top_p=0.9'"
    )
    flag("--previous", metavar="MODEL", help="also test for these weights, from before the last update")
    add_options(parser, set(SCORE_OPTIONS) - {"dtype", "sampling"})
    usage = "Name these for any other file. A list that is too short ends with the tokens."
    flag = parser.add_argument_group("fields", usage).add_argument
    for role, words in _FIELDS.items():
        flag(f"--{role}-field", metavar="NAME", help=words)
    add_outputs(parser)
    add_quiet(parser)


@command("score", _score_flags)
def run_score_command(arguments: argparse.Namespace) -> int:
    """Judge an RL run's recorded log-probabilities against the oracle, and say which side is off."""
    options = {
        name: getattr(arguments, name)
        for name in (*(set(SCORE_OPTIONS) - {"env"}), "previous", *(f"{role}_field" for role in _FIELDS))
    }
    require_outputs(arguments, reads=[arguments.rollouts])
    with show_progress(arguments.quiet) as progress:
        result = score(arguments.model, arguments.rollouts, progress=progress, **options)
    return show_result(arguments, result)


def _explain_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("result", type=Path, metavar="RESULT.json", help="written by --json")
    flag("--check", type=int, metavar="N", help="which of its checks, from 1 (default: the first mismatch)")
    flag("--budget", type=float, default=900, metavar="S", help="seconds to spend (default: %(default)s)")
    flag(
        "--reproduction",
        type=Path,
        metavar="FILE",
        help="default: test_RESULT_reproduction.py beside the result",
    )
    add_outputs(parser)
    add_quiet(parser)


@command("explain", _explain_flags)
def run_explain_command(arguments: argparse.Namespace) -> int:
    """Find a mismatch's smallest trigger, its ingredient and its place, and write a reproduction."""
    if not 0 < arguments.budget < math.inf:
        raise UsageError(f"--budget must be a number of seconds above 0, not {arguments.budget}")
    found = Explanation(choose_check(read_result(arguments.result), arguments.check))
    stem = re.sub(r"\W", "_", arguments.result.stem)  # pytest imports the file by its name
    names = (f"test_{stem}_reproduction{f'_{number}' * (number > 1)}.py" for number in count(1))
    reproduction = arguments.reproduction or next(filter(may_replace, map(arguments.result.with_name, names)))
    require_outputs(arguments, reproduction, reads=[arguments.result])
    if not may_replace(reproduction):
        raise UsageError(
            f"{reproduction} holds text that explain did not write; name another file, or remove it"
        )
    try:
        with show_progress(arguments.quiet) as progress:
            explain(found, reproduction, arguments.budget, progress)
        code = 0 if found.failures or found.slip else Verdict.UNVERIFIED.exit_code
    except KeyboardInterrupt:
        found.stopped, code = "it was interrupted", 128 + signal.SIGINT
    print(render_explanation(found), flush=True)
    write_outputs(arguments, found, explanation_page)
    return code
