"""A chat model whose tokenizer a test changes by making a file in the current folder. Workers import this."""

from pathlib import Path

import chat_models


def model():
    if Path("words").exists():
        chat_models.WORDS[:] = Path("words").read_text().split()
    made, tokenizer = chat_models.model()
    if Path("template").exists():
        tokenizer.chat_template = Path("template").read_text()
    return made, tokenizer
