"""`server`, and the engines that graphparity launches by name."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from graphparity.base.files import require_writable
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.serving import UNCUT, WHOLE, Serving
from graphparity.case import Case
from graphparity.engine import Engine, Settings, split_variables, variable_switches
from graphparity.errors import Unavailable, UsageError
from graphparity.mode import Mode, Traits, spell_precision
from graphparity.runner import RunSpec
from graphparity_modes.engines.settings import (
    command_settings,
    engine_variables,
    flag_value,
    option_settings,
    split_command,
)

Words = str | tuple[str, ...]

_SPECULATION_FLAGS = ("--spec", "--model-draft", "-md")
_USUAL_DRAFT_LENGTH = 4
_PROGRAM = "the program"

_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_DEVICE_FLAGS = {"-dev", "--device", "--op-offload", "--no-op-offload"}
_HALF_ATTENTION = ("fa3", "fa4", "flashinfer", "trtllm_mha", "trtllm_mla", "flashmla", "cutlass_mla")
_SGLANG_FLAGS = {"--model-path": "{model}", "--dtype": "{dtype}", "--enable-metrics": None}
_SGLANG_FAST_PATH = re.compile(r"--(speculative-.*|.*torch-compile.*|.*cuda-graph.*)")


@dataclass(frozen=True)
class SchedulerFlags:
    """The first of several spellings is the one to write."""

    budget: tuple[str, ...]
    block: str = ""
    pool: str = ""
    pool_in_blocks: bool = False  # or else in tokens
    rows: str = ""  # which may not exceed the budget
    no_cache: str = ""
    smallest_budget: int = 1
    usual_budget: int = 0  # if it is the same on every device
    budget_in_blocks: bool = False  # it must be a multiple of the block


SCHEDULERS = {
    "vllm": SchedulerFlags(
        ("--max-num-batched-tokens",),
        "--block-size",
        "--num-gpu-blocks-override",
        pool_in_blocks=True,
        rows="--max-num-seqs",
        no_cache="--no-enable-prefix-caching",
    ),
    "sglang": SchedulerFlags(
        ("--chunked-prefill-size",),
        "--page-size",
        "--max-total-tokens",
        no_cache="--disable-radix-cache",
        budget_in_blocks=True,
    ),
    "llamacpp": SchedulerFlags(
        ("-b", "--batch-size", "-ub", "--ubatch-size"), smallest_budget=32, usual_budget=512
    ),
}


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
    # Whether the run's requests may share prefixes. By default they do, except in llama.cpp.
    prefix_cache: bool | None = None
    serving: bool = field(default=False, compare=False)  # aim the workload at its scheduler
    precision: str | None = field(default=None, compare=False)  # where the server does not show it

    def __post_init__(self) -> None:
        super().__post_init__()
        spell_precision(self)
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
    def follows_dtype(self) -> bool:
        return any("{dtype}" in word for word in self.words)

    @property
    def traits(self) -> Traits:
        speculates = any(word.startswith(_SPECULATION_FLAGS) and word != "--special" for word in self.words)
        flags = self._scheduler_flags
        return Traits(
            draft_length=_USUAL_DRAFT_LENGTH if speculates else 0,
            serving=self._scheduler if self.serving else None,
            budget=(flags and (self._number(*flags.budget) or flags.usual_budget)) or 0,
        )

    def varied(self, setting: str) -> Self:
        """A launched server's settings are flags."""
        if not self.words:
            raise UsageError("the settings of a server that is running cannot be varied; use launch")
        return self.with_words([*self.words, *split_words(setting, "a setting")])

    def with_words(self, words: Sequence[str]) -> Self:
        """This side with another command line."""
        raise NotImplementedError

    def compared_settings(self) -> Settings | None:
        own = option_settings({} if self.prefix_cache is None else {"prefix_cache": self.prefix_cache})
        return command_settings(self.words) | own | engine_variables(self.env) if self.words else None

    def switches(self) -> dict[str, Any]:
        if not self.words:
            return {}
        program, flags = split_command(self.words)
        own = {} if self.prefix_cache is None else {"prefix_cache": self.prefix_cache}
        return {_PROGRAM: program, **flags, **own, **variable_switches(self.env)}

    def switched(self, switches: Mapping[str, Any]) -> Self:
        variables, own = split_variables(switches)
        program, caches = own.pop(_PROGRAM), own.pop("prefix_cache", None)
        words = [*program, *(word for written in own.values() for word in written)]
        return replace(self.with_words(words), env=variables, prefix_cache=caches)

    def scheduled(self, serving: Serving) -> Self:
        """A salt, or llama.cpp's switch, keeps each request cold, so only the budget needs a launch."""
        side, flags = replace(self, prefix_cache=serving.prefix_cache), self._scheduler_flags
        if not (self.words and flags):
            if serving.budget < WHOLE:
                raise UsageError("only a launched server of a known dialect can be given a token budget")
            return side
        if serving.prefix_cache and flags.no_cache in self.words:
            raise UsageError(f"{flags.no_cache} leaves it no prefix cache")
        switches, own = side.switches(), self._number(*flags.budget)
        if serving.budget == WHOLE and not (own and own < UNCUT):
            return side
        budget = max(min(serving.budget, UNCUT), flags.smallest_budget)
        if flags.budget_in_blocks:
            budget += -budget % (self._number(flags.block) or 1)
        switches = {
            name: each for name, each in switches.items() if name.replace("_", "-") not in flags.budget
        }
        switches[flags.budget[0]] = [flags.budget[0], str(budget)]
        if flags.rows and serving.budget < WHOLE:
            switches[flags.rows] = [
                flags.rows,
                str(min(self._number(flags.rows) or budget, budget // (self.traits.draft_length + 1))),
            ]
        return side.switched(switches)

    @property
    def _scheduler_flags(self) -> SchedulerFlags | None:
        names = (Path(word).name.partition(".")[0].replace("llama-server", "llamacpp") for word in self.words)
        return next((SCHEDULERS[name] for name in (self.dialect, *names) if name in SCHEDULERS), None)

    @property
    def _scheduler(self) -> Serving:
        if not (flags := self._scheduler_flags):
            return Serving()
        block, pool = self._number(flags.block) or Serving.block, self._number(flags.pool)
        blocks = pool and max(1, pool - 1 if flags.pool_in_blocks else pool // block)
        return Serving(block, min(self._number(*flags.budget) or UNCUT, UNCUT), blocks)

    def _number(self, *spellings: str) -> int | None:
        flags = split_command(self.words)[1] if self.words else {}
        values = (
            flag_value(written) for flag, written in flags.items() if flag.replace("_", "-") in spellings
        )
        return min((int(value) for value in values if value.isdecimal() and int(value)), default=None)

    def command(self, case: Case) -> tuple[str, ...]:
        words = tuple(w.replace("{dtype}", case.dtype).replace("{model}", case.model) for w in self.words)
        flags = split_command(words)[1] if words else {}
        given = {flag: flag_value(written) for flag, written in flags.items()}
        if self._scheduler_flags is SCHEDULERS["llamacpp"]:
            # With no layers on it, a GPU would still multiply each long prompt.
            on_cpu = "0" in map(given.get, _GPU_LAYERS) and not given.keys() & _DEVICE_FLAGS
            return (*words, *("--device", "none") * on_cpu)
        if self._scheduler_flags is SCHEDULERS["sglang"] and given.get("--dtype") == FULL_PRECISION:
            if (backend := given.get("--attention-backend")) in _HALF_ATTENTION:
                raise Unavailable(f"SGLang's {backend} attention has no float32; use --dtype bfloat16")
            if not backend and given.get("--device", "") != "cpu" and shutil.which("nvidia-smi"):
                return (*words, "--attention-backend", "triton")  # it would choose one of those
        return words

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
    """A vLLM, SGLang, llama.cpp or OpenAI-compatible server: one that is running, or one to launch."""

    name = "server"
    example = 'server(url="http://127.0.0.1:8000") or server(launch="vllm serve {model}", env={...})'

    url: str | None = None
    launch: Words | None = None
    dialect: Literal["vllm", "sglang", "llamacpp", "openai"] | None = field(default=None, compare=False)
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

    def with_words(self, words: Sequence[str]) -> Self:
        return replace(self, launch=tuple(words))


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
    hunted = (
        "-fa on",
        "-fa off",
        "-ub 32",
        "-np 1",
        "-np 4 --kv-unified",
        "-ctk f32 -ctv f32",
        "--spec-type ngram-simple",
    )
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
            fix = "correct the path, or make it with llama.cpp's convert_hf_to_gguf.py"
            fix = fix if self.gguf else 'give one as MODEL, or as llamacpp("FILE")'
            raise UsageError(f"there is no GGUF file {file!r}; {fix}")
        if spec.case.adapter_names and spec.case.model.lower().endswith(".gguf"):
            raise UsageError('adapters are made for a checkpoint; give that as MODEL, with llamacpp("FILE")')
        if spec.case.adapter_names and not find_spec("gguf"):
            raise Unavailable("giving llama.cpp adapters needs gguf; install graphparity[gguf]")
        super().preflight(spec)
