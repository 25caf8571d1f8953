"""Loads a model from a hub id, a folder, `tiny:ARCH` or `package.module:factory`."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from graphparity.base.dotted import import_failure, is_reference, resolve, resolve_function
from graphparity.base.errors import Unavailable, UsageError, first_line
from graphparity_modes.models.byte_tokenizer import ByteTokenizer
from graphparity_modes.models.hub import load_tokenizer, use_cache_if_offline
from graphparity_modes.models.kept import kept_in_float32
from graphparity_modes.models.tiny import TINY_PREFIX, build_tiny

_MODEL_FORMS = "give a hub id, a folder, tiny:ARCH or package.module:factory"
_NO_WEIGHTS = re.compile(r"(no|not appear to have a) file named \S*model\.safetensors")
_NETWORK_ERRORS = ("ConnectError", "ConnectTimeout", "ReadTimeout", "ConnectionError", "ProxyError")


def is_factory(name: str) -> bool:
    return not name.startswith(TINY_PREFIX) and is_reference(name) and not Path(name).exists()


def load_model(
    name: str, dtype_name: str, device: torch.device, trust_remote_code: bool, round_all_weights: bool = False
) -> tuple[Any, Any]:
    dtype = getattr(torch, dtype_name)
    if name.startswith(TINY_PREFIX):
        model, tokenizer = build_tiny(name), None
    elif is_factory(name):
        model, tokenizer = _from_factory(name)
    else:
        model, tokenizer = _pretrained(name, dtype, trust_remote_code)
        return model.to(device).eval().requires_grad_(False), tokenizer
    if round_all_weights or name.startswith(TINY_PREFIX):  # golden files hold a tiny model's rounded values
        _cast_weights(model, dtype)
    if not round_all_weights:
        _cast_weights(model, dtype, kept_in_float32(model, dtype))
    tokenizer = tokenizer or ByteTokenizer(model.config.get_text_config(decoder=True).vocab_size)
    return model.to(device).eval().requires_grad_(False), tokenizer


def load_skeleton(name: str, trust_remote_code: bool) -> Any | None:
    """The model's modules and config, with no checkpoint read. None for a factory: it may read one."""
    if name.startswith(TINY_PREFIX):
        return build_tiny(name)
    if is_factory(name):
        resolve(name)
        return None
    with _reading(name), torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)


def _cast_weights(model: Any, dtype: torch.dtype, kept: Container[str] = ()) -> None:
    """Cast only what a checkpoint stores. `model.to(dtype)` would also round the rotary frequencies."""
    stored = model.state_dict().keys()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in stored and tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if name in kept else dtype)


def _from_factory(name: str) -> tuple[Any, Any]:
    factory = resolve_function(name)
    torch.manual_seed(0)  # every side must get the same weights from a factory that draws them
    made = None if isinstance(factory, torch.nn.Module) else factory()
    model, tokenizer = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config")):
        raise UsageError(
            f"{name} must be a function that returns a transformers model, or (model, tokenizer)"
        )
    if tokenizer is None and (source := getattr(model.config, "name_or_path", "")):
        tokenizer = _tokenizer(source, trust_remote_code=False)
    return model, tokenizer


@contextmanager
def _reading(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"unknown model {name!r}: there is no such folder; {_MODEL_FORMS}")
    use_cache_if_offline(name)
    try:
        yield
    except ImportError as error:
        raise import_failure(name, error) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise _load_failure(name, error) from None


def _pretrained(name: str, dtype: torch.dtype, trust_remote_code: bool) -> tuple[Any, Any]:
    options = {"trust_remote_code": trust_remote_code}
    with _reading(name):
        transformers.AutoConfig.from_pretrained(name, **options)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{name} lacks weights for {missing[0]}, which would be random; use a whole checkpoint"
        )
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return model, _tokenizer(name, trust_remote_code) or ByteTokenizer(vocabulary)


def _tokenizer(source: str, trust_remote_code: bool) -> Any:
    """The tokenizer, or None for a folder of weights alone: any tokens test the numbers as well."""
    folder = Path(source)
    bare = folder.is_dir() and not any(folder.glob("*token*")) and not any(folder.glob("vocab*"))
    return None if bare else load_tokenizer(source, trust_remote_code)


def _load_failure(name: str, error: Exception) -> Exception:
    text = str(error).replace(name, "")  # a model's own name may hold any of these words
    if "trust_remote_code" in text:
        return UsageError(f"{name} comes with its own code; read it, then pass --trust-remote-code")
    if "Unrecognized configuration class" in text:
        return UsageError(f"{name} is not a causal language model; choose one that is")
    if _NO_WEIGHTS.search(text):
        return UsageError(
            f"{name} has no safetensors weights, and pickles are never loaded; add or convert them"
        )
    cause: BaseException | None = error
    while cause is not None:
        if type(cause).__name__ in _NETWORK_ERRORS:
            return Unavailable(
                f"{name} is not cached, and the hub cannot be reached; connect, or give a folder"
            )
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, SafetensorError | FileNotFoundError | JSONDecodeError):
        return UsageError(
            f"a file of {name} is missing, cut short or damaged ({first_line(error)[:200]}); "
            "download it again, or fetch it with `git lfs pull`"
        )
    return UsageError(f"unknown model {name!r} ({first_line(error)[:160]}); {_MODEL_FORMS}")
