"""A model that writes a script, with the same ties on every CPU."""

import re
from pathlib import Path

import torch

from graphparity_modes.models.hub import ByteTokenizer
from graphparity_modes.models.tiny import build_tiny

# After each token: its best followers, which tie, and then one that is 1 behind.
FOLLOWERS = {b">": (b"ab", b"c"), b"a": (b"x", b"y"), b"b": (b"de", b"f"), b"e": (b"g", b"h")}
FOLLOWERS |= {b"?": (b"\xc2\xc3", b"c"), b"\xc3": (b"\xa9", b"c"), b"=": (b"t#", b"c"), b"#": (b"g", b"c")}


class WithAWord(ByteTokenizer):
    def decode(self, ids):
        text = super().decode(ids).replace("#", "to")
        return (
            re.sub(r"<\d+>", "\N{REPLACEMENT CHARACTER}", text) if Path("bytes-replaced").exists() else text
        )


def model():
    """The first of two tied tokens wins by a hair, or the second if this is `another-cpu`."""
    made = build_tiny("tiny:llama,layers=1")
    table = 16 - torch.arange(made.config.vocab_size).repeat(made.config.vocab_size, 1) / 64
    for (token,), (best, (behind,)) in FOLLOWERS.items():
        table[token, list(best)], table[token, behind] = 25.0, 24.0
        table[token, best[-1 if Path("another-cpu").exists() else 0]] += 2.0**-19  # a last bit

    def script(module, arguments, keywords, output):
        tokens = keywords["input_ids"][:, -output.logits.shape[1] :]
        if Path("long-prompts-crash").exists() and keywords["input_ids"].shape[1] > 2:
            raise RuntimeError("no room")
        output.logits = table[tokens].to(output.logits.dtype)

    made.register_forward_hook(script, with_kwargs=True)
    return made, WithAWord(made.config.vocab_size)
