"""Text for models that have no tokenizer: one token for each UTF-8 byte."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_STRAY_BYTE = re.compile("[\udc80-\udcff]")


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
