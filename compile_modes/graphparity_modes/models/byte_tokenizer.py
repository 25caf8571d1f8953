"""Text for models that have no tokenizer: one token for each UTF-8 byte."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ByteTokenizer:
    vocabulary: int

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [byte % self.vocabulary for byte in text.encode("utf-8", "replace")]

    def decode(self, tokens: Sequence[int]) -> str:
        """A token that is not ASCII is no character on its own, so it is shown by its id."""
        return "".join(chr(token) if token < 128 else f"<{token}>" for token in tokens)
