"""The flags that describe a case, with those that people paste from a server's command line."""

import argparse
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from graphparity.base import registry
from graphparity.base.case import DTYPES, Case, Effort
from graphparity.base.dotted import resolve
from graphparity.base.errors import UsageError
from graphparity.base.mode import Mode, parse_mode
from graphparity.flow.api import make_case

DEFAULT_MODEL = "tiny:llama"
# By flag: its key in `speculative_config`, its type and its help.
_SPECULATIVE: dict[str, tuple[str, type, str]] = {
    "speculative_model": ("model", str, "a draft model, or [ngram]"),
    "num_speculative_tokens": ("num_speculative_tokens", int, "tokens proposed at once"),
    "ngram_prompt_lookup_max": ("prompt_lookup_max", int, "the longest run of tokens to look up"),
    "ngram_prompt_lookup_min": ("prompt_lookup_min", int, "the shortest"),
    "speculative_draft_tensor_parallel_size": ("draft_tensor_parallel_size", int, "the draft model's ranks"),
}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub id, a folder, tiny:ARCH, mini:MODEL or package.module:factory (default: %(default)s)",
    )
    flag("--dtype", metavar="D", help=f"{', '.join(DTYPES)} (default: {Case.dtype})")
    add_loading_flags(parser)
    flag(
        "--no-twin", dest="twin", action="store_false", help="do not repeat a half-precision check in float32"
    )


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--device", metavar="D", help=f"as torch names it (default: {Case.device})")
    flag("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    flag(
        "--timeout",
        type=float,
        metavar="S",
        help=f"a worker this long silent has hung (default: {Case.timeout:g})",
    )


def add_case_flags(parser: argparse.ArgumentParser, one_side: bool = False) -> None:
    flag = parser.add_argument
    modes = (
        f"the side (default: {registry.PLAIN})"
        if one_side
        else f"may repeat (default: {registry.DEFAULT_MODE})"
    )
    flag("--mode", action="append", metavar="SPEC", help=modes)
    flag("--reference", metavar="SPEC", help=f"the mode to trust (default: {registry.PLAIN})")
    flag("--quantization", metavar="Q", help="applied to both sides: int8, int8-dynamic, int4, float8...")
    add_model_flags(parser)

    flag = parser.add_argument_group("workload").add_argument
    as_list = partial(json_flag, list, 'list, such as ["Once upon a"]')
    flag("--prompts", type=Path, metavar="FILE", help="run these prompts and no others")
    flag("--prompt-field", metavar="NAMES", help="the file's field or column, or several to join: a,b.c")
    flag("--prompt-json", type=as_list, metavar="LIST", help="the prompts, written out as a JSON list")
    flag("--golden-answers", type=as_list, metavar="LIST", help="the text expected after each prompt")
    flag("--steps", type=int, metavar="N", help="tokens for each request, counting the prefill token")
    flag("--batch-size", type=int, metavar="N", help="the largest batch (default with prompts: 8)")
    flag("--effort", choices=get_args(Effort), help="how far the built workload reaches")
    flag("--seed", type=int, metavar="N", help="the same seed builds the same workload (default: 0)")
    flag("--update-weights", action="store_true", help="midway, load other weights in place on every side")
    flag("--sampling", metavar="SETTINGS", help="check sampled decoding: 'temperature=0.8, top_p=0.9'")

    flag = parser.add_argument_group("rule").add_argument
    flag("--atol", type=float, metavar="X", help="a fixed tolerance in place of the measured one")
    flag("--decode-atol", type=float, metavar="X", help="the same for decode (default: twice --atol)")
    flag("--exact", action="store_true", help="log-probabilities must agree bit for bit")
    flag("--top-k", type=int, metavar="K", help=f"tokens compared at each step (default: {Case.top_k})")
    flag("--strict-prefill", action="store_true", help="a flipped prefill token fails even in a tie")
    flag(
        "--modules",
        action=argparse.BooleanOptionalAction,
        help="judge each module of a patched model on its own input (default: in half precision)",
    )
    add_server_flags(parser)


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        action=argparse.BooleanOptionalAction,
        help="keep the reference and its limits between runs (default: unless it is an engine or your code)",
    )


def case_from(arguments: argparse.Namespace) -> Case:
    return make_case(**case_options(arguments), mode=modes_from(arguments))


def case_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in Case.__dataclass_fields__}
    if arguments.prompt_json is not None:
        if arguments.prompts:
            raise UsageError("--prompts and --prompt-json both give the prompts; keep one")
        options["prompts"] = arguments.prompt_json
    return options


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("as a server spells them", "These add to each mode.").add_argument
    flag("--tensor-parallel-size", "-tp", type=int, metavar="N", help="ranks that the model is sharded over")
    for name, (_, kind, text) in _SPECULATIVE.items():
        flag(f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "MODEL", help=text)
    as_object = partial(json_flag, dict, 'object, such as {"method": "ngram"}')
    flag("--speculative-config", type=as_object, metavar="JSON", help="the last five, as one object")
    flag("--enforce-eager", action="store_true", help=f"drop the default mode, {registry.DEFAULT_MODE}")


def modes_from(arguments: argparse.Namespace) -> list[str | Mode]:
    """The modes, with the server flags applied. As in a server, the default is to compile."""
    specs = arguments.mode or [registry.PLAIN if arguments.enforce_eager else registry.DEFAULT_MODE]
    given = {
        "tensor_parallel_size": arguments.tensor_parallel_size,
        "speculative_config": _speculative_config(arguments),
        "enforce_eager": arguments.enforce_eager or None,
    }
    if not (kwargs := {key: value for key, value in given.items() if value is not None}):
        return list(specs)
    translate = resolve(registry.KWARGS_TRANSLATORS[registry.IN_PROCESS_ENGINE])
    return [translate({"model": arguments.model, "mode": spec, **kwargs})["modes"][0] for spec in specs]


def single_side(arguments: argparse.Namespace, command: str) -> Mode:
    if len(arguments.mode or ()) > 1:
        raise UsageError(f"{command} runs one side; give --mode once")
    # Without --mode the side is eager, and --enforce-eager has nothing to turn off.
    plain = argparse.Namespace(**vars(arguments) | {"mode": [registry.PLAIN], "enforce_eager": False})
    return parse_mode(modes_from(arguments if arguments.mode else plain)[0])


def _speculative_config(arguments: argparse.Namespace) -> Any:
    values = {key: getattr(arguments, name) for name, (key, _, _) in _SPECULATIVE.items()}
    if not (config := {key: value for key, value in values.items() if value is not None}):
        return arguments.speculative_config
    if arguments.speculative_config is not None:
        raise UsageError("--speculative-config and the other speculative flags say the same; keep one kind")
    if "model" not in config:
        raise UsageError("the speculative flags need --speculative-model; give it a draft model, or [ngram]")
    return config


def json_flag(kind: type, example: str, text: str) -> Any:
    """Parse a flag's JSON value. With `kind` and `example` bound, it serves as an argparse type."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), kind):
            return value
    raise argparse.ArgumentTypeError(f"write a JSON {example}")
