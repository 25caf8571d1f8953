"""Reads a checkpoint from the hub or a folder: a causal LM, a vision-language model, or a LoRA on either."""

import ctypes
import json
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from json import JSONDecodeError
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from transformers import core_model_loading
from transformers.models.auto import modeling_auto

from graphparity.base.dotted import import_failure
from graphparity.errors import Unavailable, UsageError, first_line
from graphparity_modes.models.hub import load_tokenizer, use_cache_if_offline

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MODEL_FORMS = "give a hub id, a folder, tiny:ARCH, mini:MODEL or package.module:factory"
_NO_WEIGHTS = re.compile(r"(no|not appear to have a) file named \S*model\.safetensors")
_NETWORK_ERRORS = ("ConnectError", "ConnectTimeout", "ReadTimeout", "ConnectionError", "ProxyError")

_READER = "_materialize_copy"  # private to transformers; without it, each rank casts the whole on the host


@contextmanager
def reading(name: str) -> Iterator[None]:
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"unknown model {name!r}: there is no such folder; {_MODEL_FORMS}")
    use_cache_if_offline(name)
    try:
        yield
    except ImportError as error:
        raise import_failure(name, error) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise _load_failure(name, error) from None
    except (StrictDataclassError, ZeroDivisionError) as error:
        raise UsageError(f"the config of {name} is invalid ({first_line(error)[:200]}); correct it") from None


def load_config(name: str, trust_remote_code: bool) -> Any:
    """The config of the model, or of an adapter's base."""
    name = base_of_adapter(name) or name
    with reading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if getattr(config, "is_encoder_decoder", False):
        raise UsageError(f"{name} is an encoder-decoder, and only decoders are checked; choose a causal LM")
    return config


def auto_class(config: Any) -> Any:
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not is_causal and config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_checkpoint(
    name: str, dtype: torch.dtype, trust_remote_code: bool, mapped: bool = False
) -> tuple[Any, Any | None]:
    """The model, on the host and with no hub kernels, and its tokenizer. See `load_mapped` for `mapped`."""
    base = base_of_adapter(name)
    config, source = load_config(name, trust_remote_code), base or name
    options = {"trust_remote_code": trust_remote_code, "use_safetensors": True, "use_kernels": False}
    load = partial(
        auto_class(config).from_pretrained, source, dtype=dtype, output_loading_info=True, **options
    )
    # A quantizer's loader computes in the dtype, and an adapter takes its base's.
    mapped &= not (base or getattr(config, "quantization_config", None))
    with reading(source):
        model, report = load_mapped(load, dtype) if mapped else load()
    if missing := sorted(report["missing_keys"]):
        raise UsageError(
            f"{source} lacks weights for {missing[0]}, which would be random; use a whole checkpoint"
        )
    if base:
        _load_adapter(model, name, base, dtype)
    tokenizer = tokenizer_of(name, trust_remote_code)
    return model, tokenizer_of(base, trust_remote_code) if base and tokenizer is None else tokenizer


def base_of_adapter(name: str) -> str | None:
    """None unless `name` is a folder that holds an adapter alone."""
    file = Path(name, ADAPTER_CONFIG)
    if not file.is_file() or Path(name, "config.json").exists():
        return None
    with reading(name):
        settings = json.loads(file.read_bytes())
    base = settings.get("base_model_name_or_path") if isinstance(settings, dict) else None
    if not (base and isinstance(base, str)):
        raise UsageError(f"{file} names no base model; set its base_model_name_or_path")
    if base.startswith((".", "/", "~")) and not Path(base).is_dir():
        raise UsageError(
            f"{file} names the base {base}, which is not here; correct its base_model_name_or_path"
        )
    return base


def _load_adapter(model: Any, name: str, base: str, dtype: torch.dtype) -> None:
    if not Path(name, ADAPTER_WEIGHTS).is_file():
        raise UsageError(f"{name} has no {ADAPTER_WEIGHTS}, and pickles are never loaded; add or convert it")
    if find_spec("peft") is None:
        raise Unavailable(f"{name} is an adapter, which needs peft; install graphparity's `lora` extra")
    try:
        report = model.load_adapter(name, dtype=dtype)
    except SafetensorError as error:
        raise _load_failure(name, error) from None
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{name} does not fit {base} ({first_line(error)[:160]}); name its own base"
        ) from None
    if strays := sorted([*report.missing_keys, *report.unexpected_keys]):
        raise UsageError(f"{name} does not fit {base}, at {strays[0]}; name its own base")


def tokenizer_of(source: str, trust_remote_code: bool) -> Any:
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


def load_mapped(load: Callable[[], tuple[Any, Any]], dtype: torch.dtype) -> tuple[Any, Any]:
    """Call `from_pretrained` with its casts of matrices to `dtype` put off. It maps what it need not cast."""
    if (read := getattr(core_model_loading, _READER, None)) is None:
        return load()
    wanted, settled = dtype, set[int]()

    def read_as_stored(tensor: Any, device: Any = None, dtype: Any = None) -> Any:
        stored = read(tensor, device, None)
        if stored.ndim > 1 and dtype is wanted:
            return stored
        settled.add((cast := stored.to(dtype or stored.dtype)).data_ptr())
        return cast

    with mock.patch.object(core_model_loading, _READER, read_as_stored):
        model, report = load()
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight.data_ptr() not in settled:
            weight.put_off_dtype = wanted
    return model, report


def taken(weight: Tensor, share: Tensor, device: torch.device) -> Tensor:
    """This share of a weight, or all of it, on its device and in its dtype. The weight is then spent."""
    dtype = getattr(weight, "put_off_dtype", None)
    own = share.to(device, dtype or share.dtype, copy=share is not weight)
    if dtype and own is not weight and weight.is_contiguous():
        _give_back_pages(weight)
    return own


def _give_back_pages(weight: Tensor) -> None:
    """A file's pages count as this process's memory for as long as any of it is mapped."""
    first = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    if (size := (weight.data_ptr() + weight.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
