"""Flags that people paste from a server's command line. They add parts to each mode."""

import argparse
import json
from contextlib import suppress
from functools import partial
from typing import Any

from graphparity.base import registry
from graphparity.base.dotted import resolve
from graphparity.base.errors import UsageError
from graphparity.base.mode import Mode

# By flag: its key in `speculative_config`, its type and its help.
_SPECULATIVE: dict[str, tuple[str, type, str]] = {
    "speculative_model": ("model", str, "a draft model, or [ngram]"),
    "num_speculative_tokens": ("num_speculative_tokens", int, "tokens proposed at once"),
    "ngram_prompt_lookup_max": ("prompt_lookup_max", int, "the longest run of tokens to look up"),
    "ngram_prompt_lookup_min": ("prompt_lookup_min", int, "the shortest"),
    "speculative_draft_tensor_parallel_size": ("draft_tensor_parallel_size", int, "the draft model's ranks"),
}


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
