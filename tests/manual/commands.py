"""Shell commands in the manual, read by the real parser."""

import argparse
import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from graphparity.cli.flags import case_from
from graphparity.cli.main import build_parser, parse_arguments
from graphparity.cli.traces import case_of
from graphparity.mode import parse_mode
from graphparity.results.check import Verdict
from manual.pages import ROOT, source_words, text_under

_PLACEHOLDER = re.compile(r"[A-Z][A-Z_]*(\.\w+)?|\[(--|[A-Z]).*|.*\.\.\.\]?|<.*>")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # from the program's bare name on
    variables: tuple[str, ...] = ()
    exit_code: int = 0

    @property
    def is_synopsis(self):
        return len(self.words) < 2 or any(map(_PLACEHOLDER.fullmatch, self.words))


def commands_in(text):
    """One is expected to exit 0, unless it ends in `# exits N` or the verdict under it says otherwise."""
    lines = text.replace("\\\n", " ").splitlines()
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        if not re.match(r"(\$ )?(\w+=\S* )*(\S*/)?(graphparity|pytest|pip|python3?)( |$)", line):
            continue
        said = re.search(r"# exits (\d)", line)
        shown = [verdict.exit_code for verdict in Verdict if following.startswith(verdict.upper())]
        shown *= "graphparity explain" not in line  # it repeats the verdict that it explains
        lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars="&|;")
        lexer.whitespace_split = True
        for words in _split(list(lexer)):
            start = next(at for at, word in enumerate(words) if not re.match(r"\w+=", word))
            program = (Path(words[start]).name, *words[start + 1 :])
            program = program[2:] if program[1:2] == ("-m",) and program[0].startswith("python") else program
            yield Command(program, tuple(words[:start]), int(said[1]) if said else max(shown, default=0))


def _split(words):
    ends = [at for at, word in enumerate(words) if word in ("&&", "|", ";")]
    for start, end in zip([-1, *ends], [*ends, len(words)], strict=True):
        own = words[start + 1 : end]
        yield own[: own.index(">")] if ">" in own else own


def flags_in(words):
    found = (re.match(r"\[?(--[a-z][\w-]*)", word) for word in words)
    return {flag[1].replace("_", "-") for flag in found if flag}


def flags_of(parser):
    own = {flag for action in parser._actions for flag in action.option_strings}
    return own.union(*map(flags_of, _subcommands(parser).values()))


@cache
def plugin_flags():
    return set(re.findall(r"--parity-[\w-]+", text_under("harness/graphparity/pytest_plugin")))


def _subcommands(parser):
    return next((a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction)), {})


def validate_names(command):
    """All that can be asked of a synopsis: its subcommand, flags, modes and scripts exist."""
    program, *words = command.words
    if program == "graphparity":
        parser = build_parser()
        while words and (choices := _subcommands(parser)) and re.fullmatch(r"[a-z]+", words[0]):
            assert words[0] in choices, f"there is no command {words[0]!r}"
            parser = choices[words.pop(0)]
        assert not (strays := flags_in(words) - flags_of(parser)), f"{parser.prog} has no {strays}"
    elif program == "pytest":
        strays = {flag for flag in flags_in(words) if flag.startswith("--parity")} - plugin_flags()
        assert not strays, f"the plugin has no {strays}"
    for flag, value in pairwise(words):
        if flag in ("--mode", "--aim", "--parity-mode") and not _PLACEHOLDER.fullmatch(value):
            parse_mode(value)
        elif flag == "--only" and not _PLACEHOLDER.fullmatch(value):
            assert value.replace("-", "_") in source_words(), f"there is no fault {value!r}"
    if program.startswith("python") and words and words[0].startswith("benchmarks/"):
        script = (ROOT / words[0]).read_text()
        assert not (strays := [f for f in flags_in(words) if f'"{f}"' not in script]), f"it has no {strays}"


def read(command):
    """The parsed arguments of a whole `graphparity` command, and its case if it describes one."""
    arguments = parse_arguments(command.words[1:])
    if not hasattr(arguments, "mode") or command.words[1] == "hunt":
        return arguments, None
    given = argparse.Namespace(**vars(arguments))
    if given.prompts and not Path(given.prompts).exists():  # the reader's own file
        given.prompts = ROOT / "tests" / "manual" / "reader" / "prompts.txt"
    return arguments, (case_of if command.words[1] == "record" else case_from)(given)
