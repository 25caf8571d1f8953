"""A tiny model with a real tokenizer, which adds its own first token, and a chat template."""

import time

import tokenizers
import torch
import transformers

from graphparity_modes.models.load import load_model
from graphparity_modes.models.tiny import build_tiny

WORDS = ["<s>", "?", "system", "user", "assistant", "tools", "be", "brief", "hello", "there"]
TEMPLATE = (
    "{{ bos_token }}{% if tools %} tools{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}"
    "{% if m.role in ['system', 'user', 'assistant'] %} {{ m.role }} {{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %} assistant{% endif %}"
)


def model():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", chat_template=TEMPLATE
    )
    return build_tiny("tiny:llama,layers=1"), tokenizer


def waits_while_loading(name):
    """In a worker of its own."""
    waits = []
    time.sleep = waits.append
    load_model(name, "float32", torch.device("cpu"), False)
    return waits
