from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from graphparity.errors import UsageError
from graphparity_modes.parts.server import BehindHttp, Words, split_words

if TYPE_CHECKING:
    from graphparity.runner import RunSpec


@dataclass(frozen=True)
class LlamaCpp(BehindHttp):
    """llama.cpp's server, launched on a GGUF file: the one named here, or else MODEL."""

    name = "llamacpp"
    example = 'llamacpp("model.gguf", args="-fa on", binary="build/bin/llama-server")'

    gguf: str | None = None
    args: Words = ()
    binary: str = "llama-server"

    @property
    def words(self) -> tuple[str, ...]:
        return (self.binary, "--model", self.gguf or "{model}", *split_words(self.args, "llamacpp.args"))

    @property
    def speaks(self) -> str:
        return "llamacpp"

    def preflight(self, spec: "RunSpec") -> None:
        if not Path(file := self.gguf or spec.case.model).is_file():
            raise UsageError(f'there is no GGUF file {file!r}; give one as MODEL, or as llamacpp("FILE")')
        super().preflight(spec)
