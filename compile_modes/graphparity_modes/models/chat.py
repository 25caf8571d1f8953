"""Chats to token ids, through the model's own template. Every runner is then given the ids."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any
from unittest import mock

import torch

from graphparity.base.prompt import Chat
from graphparity.case import Case
from graphparity.errors import CouldNotRun, Unavailable, UsageError, first_line
from graphparity.workers.serve import heartbeat
from graphparity_modes.models.checkpoint import base_of_adapter, tokenizer_of
from graphparity_modes.models.hub import load_tokenizer
from graphparity_modes.models.load import is_factory, is_seeded, load_model

_INSTEAD = "give the prompts as text or token ids"
_MAY_BE_REWRITTEN = ("assistant", "tool")  # templates drop old reasoning, and quote tools' answers


def apply_template(case: Case, chats: Mapping[int, Chat], now: datetime | None = None) -> list[list[int]]:
    """Tokenize each chat, keyed by prompt number, with the model's template. It reads `now` as the date."""
    if now:
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = now
            return apply_template(case, chats)
    tokenizer = _tokenizer(case)
    if not getattr(tokenizer, "chat_template", None):
        raise UsageError(
            f"prompt {min(chats)} is a chat, but {case.model} has no chat template; "
            f"use its instruct version, or {_INSTEAD}"
        )
    encoded = []
    for number, chat in chats.items():
        heartbeat()
        try:
            lost = _first_left_out(tokenizer, chat)
            # The template writes the special tokens itself, and this call adds no others.
            encoded.append(list(_apply(tokenizer, chat, tokenize=True)))
        except Exception as error:  # a template may raise anything
            raise UsageError(
                f"the chat template of {case.model} refuses prompt {number} ({first_line(error)}); correct it"
            ) from None
        if lost is not None:
            raise UsageError(
                f"the chat template of {case.model} leaves out message {lost + 1} of prompt {number}, "
                f"whose role is {chat.messages[lost]['role']!r}; give it a role that the template knows"
            )
    return encoded


def _tokenizer(case: Case) -> Any:
    if is_seeded(case.model):
        return None
    if is_factory(case.model):  # only calling it gives its tokenizer
        return load_model(case.model, case.dtype, torch.device("cpu"), case.trust_remote_code)[1]
    try:
        base = base_of_adapter(case.model)
        own = base and tokenizer_of(case.model, case.trust_remote_code)
        return own or load_tokenizer(base or case.model, case.trust_remote_code)
    except Unavailable:
        raise
    except CouldNotRun as failure:
        raise UsageError(
            f"a chat needs a tokenizer, and {failure}; name a hub id or folder, or {_INSTEAD}"
        ) from None


def _apply(tokenizer: Any, chat: Chat, *, tokenize: bool) -> Any:
    given = chat.chat_template_kwargs
    options = {"add_generation_prompt": not given.get("continue_final_message"), **given}
    return tokenizer.apply_chat_template(list(chat.messages), tokenize=tokenize, return_dict=False, **options)


def _first_left_out(tokenizer: Any, chat: Chat) -> int | None:
    """The index of the first message that the template ignores, as many do with an unknown role."""
    text = _apply(tokenizer, chat, tokenize=False)
    for place, message in enumerate(chat.messages):
        if message["role"] not in _MAY_BE_REWRITTEN and message["content"]:
            other = message | {"content": f"x{message['content']}x"}
            messages = (*chat.messages[:place], other, *chat.messages[place + 1 :])
            if _apply(tokenizer, Chat(messages, chat.chat_template_kwargs), tokenize=False) == text:
                return place
    return None
