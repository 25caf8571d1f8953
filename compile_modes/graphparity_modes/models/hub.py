"""Tokenizers: a checkpoint's own, loaded with no long wait when offline, or else one token for each byte."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants, get_session, try_to_load_from_cache

from graphparity.errors import CouldNotRun, Unavailable, first_line

_PROBE_SECONDS = 5
_ATTEMPTS = 2  # one dropped connection is no outage
# By name, since the hub's HTTP library differs with its version.
_NO_CONNECTION = ("ConnectError", "ConnectTimeout", "ConnectionError", "ProxyError")

_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def use_cache_if_offline(name: str) -> None:
    """Make this worker use only the hub's cache if the hub is unreachable. Call it before loading."""
    if Path(name).exists() or not _is_cut_off():
        return
    constants.HF_HUB_OFFLINE = True
    try:
        cached = try_to_load_from_cache(name, "config.json")
    except ValueError:  # it is no hub id, and loading it says so
        return
    if not isinstance(cached, str):
        raise Unavailable(f"{name} is not cached, and the hub cannot be reached; connect, or give a folder")


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """Load the model's tokenizer, or raise CouldNotRun."""
    use_cache_if_offline(name)
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise CouldNotRun(f"the tokenizer of {name} does not load ({first_line(error)[:160]})") from None


def read_config(name: str) -> dict[str, Any]:
    """The model's config.json, with none of its code run. Raises CouldNotRun."""
    use_cache_if_offline(name)
    try:
        return dict(transformers.PretrainedConfig.get_config_dict(name)[0])
    except (OSError, ValueError) as error:
        raise CouldNotRun(f"the config of {name} does not load ({first_line(error)[:160]})") from None


@cache
def _is_cut_off() -> bool:
    """Whether connecting to the hub fails. A slow answer is no failure; HF_HUB_OFFLINE sends nothing."""
    for _ in range(_ATTEMPTS):
        try:
            get_session().head(constants.ENDPOINT, timeout=_PROBE_SECONDS)
        except Exception as error:
            if type(error).__name__ in _NO_CONNECTION:
                continue
        return False
    return True


@dataclass(frozen=True)
class ByteTokenizer:
    vocabulary: int

    def encode(self, text: str) -> list[int]:
        return [byte % self.vocabulary for byte in text.encode("utf-8", "replace")]

    def decode(self, tokens: Sequence[int]) -> str:
        """Decode as UTF-8, and show by its id any token that is not part of a character."""
        pieces = (bytes([token]) if token < 256 else f"<{token}>".encode() for token in tokens)
        text = b"".join(pieces).decode("utf-8", "surrogateescape")
        return _STRAY_BYTE.sub(lambda stray: f"<{ord(stray[0]) & 0xFF}>", text)


def as_transformers(vocabulary: int) -> Any:
    """The same ids, from a tokenizer that can be saved for an engine."""
    import tokenizers
    import transformers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spellings = bytes_to_unicode()
    ids = {spellings.get(token, f"<{token}>"): token for token in range(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
