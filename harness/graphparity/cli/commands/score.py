"""Judge an RL run's recorded log-probabilities against the oracle, and say which side is off."""

import argparse

from graphparity.base.case import DTYPES
from graphparity.cli.case_flags import add_loading_flags
from graphparity.cli.outputs import add_outputs, add_quiet, require_outputs, show_result
from graphparity.cli.progress import show_progress
from graphparity.rollouts.score import score

_FIELDS = {
    "tokens": "token ids (default: token_ids)",
    "prompt": "the prompt's token ids, if the tokens leave them out",
    "sampler": "the sampler's log-probabilities (default: generation_logprobs)",
    "trainer": "the trainer's (default: prev_logprobs, if it is there)",
    "mask": "0 for each token to leave out (default: token_loss_mask, if it is there)",
}
_OPTIONS = ("dtype", "device", "quantization", "sampling", "trust_remote_code", "timeout")


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", metavar="MODEL", help="the weights that made the rollouts")
    flag("rollouts", metavar="ROLLOUTS.jsonl", help="one rollout on each line, as NeMo-RL writes them")
    flag("--dtype", metavar="D", help=f"that the run used: {', '.join(DTYPES)} (default: bfloat16)")
    flag("--quantization", metavar="Q", help="as for check")
    flag(
        "--sampling", metavar="SETTINGS", help="that the values may come after: 'temperature=0.8, top_p=0.9'"
    )
    add_loading_flags(parser)
    flag = parser.add_argument_group("fields", "A list that is too short ends with the tokens.").add_argument
    for role, words in _FIELDS.items():
        flag(f"--{role}-field", metavar="NAME", help=words)
    add_outputs(parser)
    add_quiet(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in (*_OPTIONS, *(f"{role}_field" for role in _FIELDS))}
    require_outputs(arguments, reads=arguments.rollouts)
    with show_progress(arguments.quiet) as progress:
        result = score(arguments.model, arguments.rollouts, progress=progress, **options)
    return show_result(arguments, result)
