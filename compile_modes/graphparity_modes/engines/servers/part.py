import re
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from graphparity.base.case import Case
from graphparity.base.engine import Engine, Settings
from graphparity.base.errors import UsageError
from graphparity.base.files import require_writable
from graphparity.base.part import Traits
from graphparity.base.runner import RunSpec
from graphparity_modes.engines.settings import command_settings, engine_variables

Words = str | tuple[str, ...]

_SPECULATION_FLAGS = ("--spec", "--model-draft", "-md")
_USUAL_DRAFT_LENGTH = 4


@dataclass(frozen=True, kw_only=True)
class BehindHttp(Engine):
    runner = "graphparity_modes.engines.servers.runner:ServerRunner"

    # A subclass may take these three as arguments.
    url: str | None = field(default=None, init=False)
    dialect: str | None = field(default=None, init=False)
    served_name: str | None = field(default=None, init=False)
    api_key_env: str | None = field(default=None, compare=False)  # the variable that holds the key
    startup: float | None = field(default=None, compare=False)  # seconds to wait for health
    log: str | None = field(default=None, compare=False)  # a launched server's output is appended here

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.startup is not None and not self.startup > 0:
            raise UsageError(f"{self.name}.startup must be a number of seconds above 0")
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise UsageError(f'{self.name}.api_key_env takes the name of a variable, such as "VLLM_API_KEY"')
        if self.env.get(self.api_key_env or ""):
            raise UsageError(f"{self.name}.env is printed in every report; export the key in the shell")
        flags = {word.partition("=")[0].replace("_", "-") for word in self.words}
        if flags & {"--api-key", "--admin-api-key", "--hf-token"}:
            raise UsageError("a mode is printed in every report; export the key, and name it in api_key_env")
        if "--port" in flags and not any("{port}" in word for word in self.words):
            raise UsageError("a launched server is given a free port; remove --port, or write --port {port}")

    @property
    def words(self) -> tuple[str, ...]:
        """The command line as written. Empty for a server that is running."""
        raise NotImplementedError

    @property
    def family(self) -> str | None:
        return "llama.cpp" if self.dialect == "llamacpp" else self.dialect

    @property
    def follows_dtype(self) -> bool:
        return any("{dtype}" in word for word in self.words)

    @property
    def traits(self) -> Traits:
        speculates = any(word.startswith(_SPECULATION_FLAGS) and word != "--special" for word in self.words)
        return Traits(draft_length=_USUAL_DRAFT_LENGTH if speculates else 0)

    def compared_settings(self) -> Settings | None:
        return command_settings(self.words) | engine_variables(self.env) if self.words else None

    def command(self, case: Case) -> tuple[str, ...]:
        return tuple(w.replace("{dtype}", case.dtype).replace("{model}", case.model) for w in self.words)

    def preflight(self, spec: RunSpec) -> None:
        from graphparity_modes.engines.servers.client import read_key
        from graphparity_modes.engines.servers.process import missing_program

        read_key(self.api_key_env)
        if spec.case.quantization:
            raise UsageError(f"--quantization cannot reach {self.name}; set it in the server's own options")
        if self.log:
            require_writable(self.log)
            Path(self.log).parent.mkdir(parents=True, exist_ok=True)
        if self.words and not shutil.which(self.words[0]):
            raise missing_program(self.words[0])


@dataclass(frozen=True)
class Server(BehindHttp):
    """A vLLM, SGLang or llama.cpp server: one that is running, or one to launch."""

    name = "server"
    example = 'server(url="http://127.0.0.1:8000") or server(launch="vllm serve {model}", env={...})'

    url: str | None = None
    launch: Words | None = None
    dialect: Literal["vllm", "sglang", "llamacpp"] | None = field(default=None, compare=False)
    served_name: str | None = None  # which of the server's models

    def __post_init__(self) -> None:
        if (self.url is None) == (not self.words):
            raise UsageError('server takes either url="http://..." or launch="its command line"')
        if self.words and re.match(r"\w+=", self.words[0]):
            raise UsageError('server.launch runs no shell; set variables with env={"NAME": "value"}')
        if self.url is not None:
            object.__setattr__(self, "url", _base_url(self.url))
            if self.env or self.log:
                raise UsageError(
                    "env and log cannot reach a server that is running; remove them, or use launch"
                )
        super().__post_init__()

    @property
    def words(self) -> tuple[str, ...]:
        return split_words(self.launch or (), "server.launch")


def split_words(given: Words, where: str) -> tuple[str, ...]:
    """Split a command line as a shell would. Nothing is expanded, and no shell runs."""
    try:
        words = tuple(shlex.split(given)) if isinstance(given, str) else given
    except ValueError as error:
        raise UsageError(f"{where} cannot be split into words ({error}); give it as a list") from None
    if any("\0" in word for word in words):
        raise UsageError(f"{where} holds a NUL character; remove it")
    return words


def _base_url(url: str) -> str:
    """Validate and normalise the URL. Errors never repeat it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole or not re.fullmatch(r"[!-~]+", url):
        raise UsageError('server.url must be an address such as "http://127.0.0.1:8000"')
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            "server.url is printed in every report; remove its password or query, and use api_key_env"
        )
    return url.rstrip("/").removesuffix("/v1")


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

    def preflight(self, spec: RunSpec) -> None:
        if not Path(file := self.gguf or spec.case.model).is_file():
            raise UsageError(f'there is no GGUF file {file!r}; give one as MODEL, or as llamacpp("FILE")')
        super().preflight(spec)
