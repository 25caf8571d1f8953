"""The flags that describe a case, shared by the commands that take one."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any, get_args

from graphparity.base import registry
from graphparity.base.case import DTYPES, Case, Effort
from graphparity.base.errors import UsageError
from graphparity.cli.server_flags import add_server_flags, json_flag, modes_from
from graphparity.flow.api import make_case

DEFAULT_MODEL = "tiny:llama"


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub id, a folder, tiny:ARCH or package.module:factory (default: %(default)s)",
    )
    flag("--dtype", metavar="D", help=f"{', '.join(DTYPES)} (default: {Case.dtype})")
    flag("--device", metavar="D", help=f"as torch names it (default: {Case.device})")
    flag("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    flag(
        "--timeout",
        type=float,
        metavar="S",
        help=f"a worker this long silent has hung (default: {Case.timeout:g})",
    )
    flag(
        "--no-twin", dest="twin", action="store_false", help="do not repeat a half-precision check in float32"
    )


def add_case_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--mode", action="append", metavar="SPEC", help=f"may repeat (default: {registry.DEFAULT_MODE})")
    flag("--reference", metavar="SPEC", help=f"the mode to trust (default: {registry.PLAIN})")
    flag("--quantization", metavar="Q", help="applied to both sides: int8, int8-dynamic, int4, float8...")
    add_model_flags(parser)

    flag = parser.add_argument_group("workload").add_argument
    as_list = partial(json_flag, list, 'list, such as ["Once upon a"]')
    flag("--prompts", type=Path, metavar="FILE", help="run these prompts and no others")
    flag("--prompt-json", type=as_list, metavar="LIST", help="the same, written out as a JSON list")
    flag("--golden-answers", type=as_list, metavar="LIST", help="the text expected after each prompt")
    flag("--steps", type=int, metavar="N", help="tokens for each request, counting the prefill token")
    flag("--batch-size", type=int, metavar="N", help="the largest batch (default with prompts: 8)")
    flag("--effort", choices=get_args(Effort), help="how far the built workload reaches")
    flag("--seed", type=int, metavar="N", help="the same seed builds the same workload (default: 0)")

    flag = parser.add_argument_group("rule").add_argument
    flag("--atol", type=float, metavar="X", help="a fixed tolerance in place of the measured one")
    flag("--decode-atol", type=float, metavar="X", help="the same for decode (default: twice --atol)")
    flag("--top-k", type=int, metavar="K", help=f"tokens compared at each step (default: {Case.top_k})")
    flag("--strict-prefill", action="store_true", help="a flipped prefill token fails even in a tie")
    add_server_flags(parser)


def case_from(arguments: argparse.Namespace) -> Case:
    return make_case(**case_options(arguments), mode=modes_from(arguments))


def case_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in Case.__dataclass_fields__}
    if arguments.prompt_json is not None:
        if arguments.prompts:
            raise UsageError("--prompts and --prompt-json both give the prompts; keep one")
        options["prompts"] = arguments.prompt_json
    return options
