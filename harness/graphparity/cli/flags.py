"""The flags that describe a case or choose among a config's, and those pasted from a server's command."""

import argparse
import json
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

from graphparity.base import registry
from graphparity.base.dotted import resolve
from graphparity.case import DEFAULTS, OPTIONS, Case, Role, flag_of
from graphparity.checks.api import make_case
from graphparity.cli.outputs import add_quiet
from graphparity.config.matrix import Entry
from graphparity.config.project import OpEntry, Project, read_project
from graphparity.errors import UsageError
from graphparity.golden.model import ModelTarget
from graphparity.golden.target import GoldenTarget, file_name
from graphparity.mode import Mode, parse_mode
from graphparity.ops.golden import OpTarget

C = TypeVar("C", bound=Callable[[argparse.Namespace], int])
COMMANDS: dict[
    str, tuple[Callable[[argparse.ArgumentParser], None], Callable[[argparse.Namespace], int]]
] = {}
DEFAULT_MODEL = "tiny:llama"
# By flag: its key in `speculative_config`, its type and its help.
_SPECULATIVE: dict[str, tuple[str, type, str]] = {
    "speculative_model": ("model", str, "a draft model, or [ngram]"),
    "num_speculative_tokens": ("num_speculative_tokens", int, "tokens proposed at once"),
    "ngram_prompt_lookup_max": ("prompt_lookup_max", int, "the longest run of tokens to look up"),
    "ngram_prompt_lookup_min": ("prompt_lookup_min", int, "the shortest"),
    "speculative_draft_tensor_parallel_size": ("draft_tensor_parallel_size", int, "the draft model's ranks"),
}


def command(
    name: str, add_flags: Callable[[argparse.ArgumentParser], None] = lambda parser: None
) -> Callable[[C], C]:
    """Register a function from the parsed arguments to an exit code. Its docstring is its help."""

    def register(run: C) -> C:
        COMMANDS[name] = add_flags, run
        return run

    return register


def add_options(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    """A flag for each of these options of a case. One that is not given is None."""
    workload, rule = parser.add_argument_group("workload"), parser.add_argument_group("rule")
    as_list = partial(json_flag, list, 'list, such as ["Once upon a"]')
    if "prompts" in names:
        workload.add_argument("--prompts", type=Path, metavar="FILE", help="run these prompts and no others")
        workload.add_argument(
            "--prompt-json", type=as_list, metavar="LIST", help="the prompts, as a JSON list"
        )
    for name, hint in get_type_hints(Case).items():
        option, default, kinds = OPTIONS[name], DEFAULTS.get(name), (hint, *get_args(hint))
        if name not in names or not option.help:
            continue
        settings: dict[str, Any] = {"dest": name, "default": None, "help": option.help}
        if bool in kinds:
            settings["action"] = (
                argparse.BooleanOptionalAction if default is None else f"store_{str(not default).lower()}"
            )
        elif option.repeats:
            settings |= {"action": "append", "metavar": option.metavar}
        else:
            settings["type"] = (
                as_list if tuple[str, ...] in kinds else next((k for k in (int, float) if k in kinds), str)
            )
            settings |= {"metavar": option.metavar} if option.metavar else {"choices": get_args(hint)}
            settings["help"] += f" (default: {default})" * isinstance(default, int | float | str)
        group = (
            workload if Role.WORKLOAD in option.roles else rule if Role.TWO_SIDED in option.roles else parser
        )
        group.add_argument(flag_of(name), **settings)


def add_model(parser: argparse.ArgumentParser) -> None:
    kinds = "a hub id, a folder, tiny:ARCH, mini:MODEL or package.module:factory (default: %(default)s)"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=kinds)


def add_case_flags(
    parser: argparse.ArgumentParser, without: Collection[str] = (), one_side: bool = False
) -> None:
    add_model(parser)
    modes = (
        f"the side (default: {registry.PLAIN})"
        if one_side
        else f"may repeat (default: {registry.DEFAULT_MODE})"
    )
    parser.add_argument("--mode", action="append", metavar="SPEC", help=modes)
    add_options(parser, OPTIONS.keys() - set(without))
    add_server_flags(parser)


def case_from(arguments: argparse.Namespace) -> Case:
    return make_case(**case_options(arguments), mode=modes_from(arguments))


def case_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name in OPTIONS}
    if getattr(arguments, "prompt_json", None) is not None:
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


def add_project_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("names", nargs="*", metavar="NAME", help="only these cases (default: all)")
    flag("--config", metavar="FILE", help="default: the nearest graphparity.toml or pyproject.toml")
    flag("--device", metavar="D", help="run every case on this device")
    add_options(parser, ["cache"])
    add_quiet(parser)


def project_from(arguments: argparse.Namespace) -> Project:
    project = read_project(arguments.config)
    project = project if arguments.cache is None else project.with_cache(arguments.cache)
    return project.on_device(arguments.device) if arguments.device else project


def golden_target(
    project: Project, entry: Entry | OpEntry, arguments: argparse.Namespace
) -> GoldenTarget[Any]:
    """The golden-file target of a config entry. Known failures are left to their live checks."""
    given = {"--config": arguments.config, "--device": arguments.device}
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    words = shlex.join([*flags, *["--"] * entry.name.startswith("-"), entry.name])
    path = project.golden_dir / file_name(entry.name)
    commands = f"graphparity golden check {words}", f"graphparity golden update {words}"
    if isinstance(entry, OpEntry):
        return OpTarget(entry.name, path, *commands, entry, reference_only=entry.known is not None)
    modes = tuple(mode for mode in entry.case.modes if str(mode) not in entry.known)
    return ModelTarget(entry.name, path, *commands, entry.case, modes)


def orphan_notes(project: Project) -> list[str]:
    return [
        f"orphan: {path} belongs to no case; `graphparity golden update --prune` removes it"
        for path in project.orphans()
    ]
