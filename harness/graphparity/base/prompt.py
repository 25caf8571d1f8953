"""Parses a prompt (text, token ids or a chat) from the plain data that users write."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

from graphparity.base.sizes import LARGEST_TOKEN_ID, MAX_PROMPT_LENGTH, require_shallow
from graphparity.errors import UsageError

ID_FIELDS = ("prompt_token_ids", "input_ids")
FIELDS = ("prompt", "text", *ID_FIELDS, "messages")
MASK = "attention_mask"
VARIABLES = "chat_template_kwargs"
TEMPLATE_FIELDS = ("tools", "documents", "add_generation_prompt", "continue_final_message")

# `apply_chat_template` takes these for itself, and they would cut, pad or replace the prompt.
_RESERVED = ("chat_template", "conversation", "max_length", "padding", "truncation", "tokeniz", "return_")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_LISTED = 40


@dataclass(frozen=True)
class Chat:
    messages: tuple[dict[str, Any], ...]
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.messages:
            raise UsageError("the chat has no messages; write one, or remove it")
        for name in self.chat_template_kwargs:
            if name.startswith(_RESERVED):
                raise UsageError(f"{VARIABLES} is for the template's variables; remove {name!r}")
        object.__setattr__(self, "messages", tuple(map(_message, self.messages)))

    def to_data(self) -> dict[str, Any]:
        variables = {VARIABLES: self.chat_template_kwargs} if self.chat_template_kwargs else {}
        return {"messages": list(self.messages), **variables}


Prompt = str | tuple[int, ...] | Chat


def as_prompt(item: Any, where: str) -> Prompt:
    require_shallow(item, where)
    try:
        prompt = _from_object(item) if isinstance(item, Mapping) else _from_value(item, {})
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    require_prompt_length(prompt, where)
    return prompt


def require_prompt_length(prompt: Prompt, where: str) -> None:
    texts = [m["content"] or "" for m in prompt.messages] if isinstance(prompt, Chat) else [prompt]
    if sum(map(len, texts)) > MAX_PROMPT_LENGTH:
        raise UsageError(
            f"{where} is over the limit of {MAX_PROMPT_LENGTH:,} characters or token ids; shorten it"
        )


def is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and "role" in (keys := names_of(item)) and keys.isdisjoint(FIELDS)


def names_of(keys: Iterable[Any]) -> set[str]:
    return {str(key).strip().lower() for key in keys}


def field_hint(item: Any) -> str:
    """The end of a refusal: the fields that an item has, and how to choose among them."""
    if not isinstance(item, Mapping):
        return f"{reprlib.repr(item)} has no fields, so remove --prompt-field"
    return f"it has {listing(_paths(item))} (for a file, choose with --prompt-field)"


def listing(names: Iterable[str]) -> str:
    first = list(islice(names, _MOST_LISTED + 1))
    shown = [repr(name[:60]) for name in first[:_MOST_LISTED]]
    return ", ".join(shown + ["..."] * (len(first) > _MOST_LISTED)) or "none"


def _paths(item: Mapping[Any, Any]) -> Iterator[str]:
    yield from map(str, item)
    for key, value in item.items():
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in value)


def _from_object(item: Mapping[Any, Any]) -> Prompt:
    # Tables that were saved as JSON fill the columns that a row does not use with null.
    given = [(str(key).strip().lower(), value) for key, value in item.items() if value is not None]
    if any(key in FIELDS and key != "messages" for key, _ in given):  # datasets keep the chat beside its text
        given = [(key, value) for key, value in given if key != "messages"]
    found, fields = [key for key, _ in given if key in FIELDS], dict(given)
    if len(found) == 1:
        return _from_value(fields[found[0]], fields)
    if found:
        raise UsageError(f"both {found[0]!r} and {found[1]!r} could be the prompt; {field_hint(item)}")
    if isinstance(fields.get("body"), Mapping):  # a line of an OpenAI batch file
        return _from_object(fields["body"])
    if is_message(item):
        raise UsageError("this is one message; put each chat's messages in a list of their own")
    raise UsageError(f"give one of the fields {', '.join(FIELDS)}; {field_hint(item)}")


def _from_value(value: Any, fields: Mapping[str, Any]) -> Prompt:
    if isinstance(value, str | list | tuple) and not value:
        raise UsageError("the prompt is empty; give it at least one token, or remove it")
    if isinstance(value, list | tuple) and isinstance(value[0], Mapping):
        return _chat(value, fields)
    if "messages" in fields:
        raise UsageError(f"messages must be a list of roles and contents, not {reprlib.repr(value)}")
    if isinstance(value, str):
        return _whole_text(value)
    if not isinstance(value, list | tuple):
        raise UsageError(f"a prompt is text, or a list of token ids or messages, not {reprlib.repr(value)}")
    for token in value:
        if type(token) is not int or not 0 <= token <= LARGEST_TOKEN_ID:
            raise UsageError(f"{reprlib.repr(token)} is no token id; those are whole numbers, 0 or more")
    return _unpadded(value, fields[MASK]) if MASK in fields else tuple(value)


def _unpadded(ids: Sequence[int], mask: Any) -> tuple[int, ...]:
    if not isinstance(mask, list | tuple) or len(mask) != len(ids) or any(bit not in (0, 1) for bit in mask):
        raise UsageError(
            f"{MASK} must be a 0 or a 1 for each of the {len(ids)} ids, not {reprlib.repr(mask)}"
        )
    if not any(mask):
        raise UsageError(f"{MASK} hides every token, so the prompt is empty; remove it")
    return tuple(compress(ids, mask))


def _chat(messages: Any, fields: Mapping[str, Any]) -> Chat:
    if fields.get("system"):
        raise UsageError("'system' stands beside the messages, where no template reads it; make it the first")
    if not isinstance(variables := fields.get(VARIABLES, {}), Mapping):
        raise UsageError(f"{VARIABLES} must be a table, not {reprlib.repr(variables)}")
    variables = {**variables, **{name: fields[name] for name in TEMPLATE_FIELDS if name in fields}}
    try:  # results and golden files must give back the same chat
        text = json.dumps([messages, variables], allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"a chat may hold only what JSON can ({error})") from None
    return Chat(*json.loads(_whole_text(text)))


def _message(given: Any) -> dict[str, Any]:
    message = {}
    for key, value in given.items() if isinstance(given, Mapping) else ():
        name = known if (known := key.strip().lower()) in ("role", "content") else key
        if name in message:
            raise UsageError(f"a message has {name!r} twice; keep one")
        message[name] = value
    role, content = message.get("role"), message.get("content")
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))  # as vLLM joins them
    calls_a_tool = content is None and message.get("tool_calls")
    if not (isinstance(role, str) and (isinstance(content, str) or calls_a_tool)):
        fix = "; for a ShareGPT file, name its field with --prompt-field" * ("from" in message)
        raise UsageError(
            f"a message needs a 'role' and a 'content', both text, not {reprlib.repr(given)}{fix}"
        )
    usual = role.strip().lower()
    return message | {"role": usual if usual in _ROLES else role, "content": content}


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise UsageError(f"only text can be checked, and a message holds {reprlib.repr(part)}; remove it")


def _whole_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{text[error.start]!a} is half of a character; complete it, or remove it") from None
    return text
