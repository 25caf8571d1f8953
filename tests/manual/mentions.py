"""Inline code in the manual: each flag, mode, argument, name and path in it must exist."""

import ast
import dataclasses
import re

from graphparity.base import registry
from graphparity.cli.main import build_parser
from graphparity.mode import part_class
from manual.commands import commands_in, flags_in, flags_of, plugin_flags, validate_names
from manual.pages import ROOT, source_words, text_under

_FOLDERS = ("benchmarks/", "compile_modes/", "docs/", "examples/", "harness/", "tests/")


def validate(span, page_words):
    """`page_words` are those of the page's own examples, which may define names."""
    for command in commands_in(span):
        validate_names(command)
    words = span.split()
    if span.startswith("-"):
        assert not (strays := flags_in(words) - _known_flags()), f"there is no flag {strays}"
    for path in (word for word in words if word.startswith(_FOLDERS)):
        assert any(ROOT.glob(path.partition("::")[0].rstrip("/"))), f"there is no {path}"
    known = source_words() | page_words
    if re.fullmatch(r"[a-z]+([_-][a-z]+)+", span):
        assert {span, span.replace("-", "_")} & known, "the source has no such name"
    for call in _calls(span):
        name, keywords = ast.unparse(call.func), {word.arg for word in call.keywords if word.arg}
        if name in registry.known_parts():
            fields = dataclasses.fields(part_class(name))
            strays = keywords - {field.name for field in fields}
            assert not strays or any(f.metadata.get("rest") for f in fields), f"{name} has no {strays}"
        elif "." not in name or name.startswith(("graphparity.", "parity.", "site.")):
            strays = {name.rpartition(".")[2], *keywords} - known - {"xfail", "raises"}
            assert not strays, f"the source has no {strays}"


def _known_flags():
    """Ours, the plugin's, the benchmarks', and those of the engines that the source deals with."""
    others = text_under("benchmarks", "compile_modes/graphparity_modes/engines")
    return flags_of(build_parser()) | plugin_flags() | set(re.findall(r"--[a-z][\w-]+", others))


def _calls(span):
    try:
        return [node for node in ast.walk(ast.parse(span)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return []
