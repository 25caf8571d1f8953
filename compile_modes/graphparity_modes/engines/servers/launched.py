"""Engines that graphparity launches by name."""

import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from graphparity.base.errors import Unavailable, UsageError
from graphparity.base.mode import Mode
from graphparity.base.runner import RunSpec
from graphparity_modes.engines.servers.part import BehindHttp, Words, split_words
from graphparity_modes.engines.settings import split_command

_SGLANG_FLAGS = {"--model-path": "{model}", "--dtype": "{dtype}", "--enable-metrics": None}
_SGLANG_FAST_PATH = re.compile(r"--(speculative-.*|.*torch-compile.*|.*cuda-graph.*)")


@dataclass(frozen=True)
class Sglang(BehindHttp):
    """SGLang's server, launched on MODEL in the case's dtype, with its metrics on."""

    name = "sglang"
    example = 'sglang(args="--chunked-prefill-size 256", python="sglang-env/bin/python")'

    args: Words = ()
    python: str | None = None  # by default, the one that runs graphparity
    dialect: str = field(default="sglang", init=False)

    @property
    def words(self) -> tuple[str, ...]:
        program = (self.python or sys.executable, "-m", "sglang.launch_server")
        given = split_words(self.args, "sglang.args")
        flags = split_command((*program, *given))[1]
        usual = (word for pair in _SGLANG_FLAGS.items() if pair[0] not in flags for word in pair if word)
        return (*program, *usual, *given)

    def with_words(self, words: Sequence[str]) -> Self:
        program, flags = split_command(words)
        own = (
            each
            for flag, each in flags.items()
            if each != list(filter(None, (flag, _SGLANG_FLAGS.get(flag)))) or flag not in _SGLANG_FLAGS
        )
        python = None if program[0] == sys.executable else program[0]
        return replace(self, args=shlex.join(word for each in own for word in each), python=python)

    def own_reference(self) -> Mode:
        """The same server without graphs, compilation and speculation."""
        program, flags = split_command(self.words)
        kept = (
            word for flag, each in flags.items() if not _SGLANG_FAST_PATH.fullmatch(flag) for word in each
        )
        plain = self.with_words([*program, *kept, "--disable-cuda-graph"])
        return Mode((replace(plain, env={}, waive_evidence=False, serving=False),))

    def preflight(self, spec: RunSpec) -> None:
        if not self.python and find_spec("sglang") is None:
            raise Unavailable(
                f'SGLang is not installed for {sys.executable}; name its interpreter as python="..."'
            )
        super().preflight(spec)


@dataclass(frozen=True)
class LlamaCpp(BehindHttp):
    """llama.cpp's server, launched on a GGUF file: the one named here, or else MODEL."""

    name = "llamacpp"
    example = 'llamacpp("model.gguf", args="-fa on", binary="build/bin/llama-server")'

    gguf: str | None = None
    args: Words = ()
    binary: str = "llama-server"
    dialect: str = field(default="llamacpp", init=False)

    @property
    def words(self) -> tuple[str, ...]:
        return (self.binary, "--model", self.gguf or "{model}", *split_words(self.args, "llamacpp.args"))

    def with_words(self, words: Sequence[str]) -> Self:
        flags = split_command(words)[1]
        _, file, *others = flags.pop("--model")
        given = shlex.join([*others, *(word for each in flags.values() for word in each)])
        return replace(self, gguf=None if file == "{model}" else file, args=given, binary=words[0])

    def preflight(self, spec: RunSpec) -> None:
        if not Path(file := self.gguf or spec.case.model).is_file():
            raise UsageError(f'there is no GGUF file {file!r}; give one as MODEL, or as llamacpp("FILE")')
        super().preflight(spec)
