"""Compares a GGUF file with the checkpoint that it was converted from: its header, tokens and tensors."""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open

from graphparity.base.judgement import Finding
from graphparity.base.precisions import QUANTIZED
from graphparity.base.words import first_few, plural
from graphparity.case import Case
from graphparity.stats.constants import FINEST_STORED_BITS, HEADER_ROUNDING, STORED_STEPS
from graphparity.workers.serve import heartbeat
from graphparity_modes.models.checkpoint import base_of_adapter, tokenizer_of
from graphparity_modes.models.digest import checkpoint_files
from graphparity_modes.models.layers import text_config
from graphparity_modes.models.load import load_skeleton

# The header's key, less its architecture, and the config's name for it.
_HEADER = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
}
# Their converters keep each tensor's values. Llama's also reorders the rows of queries and keys.
PLAINLY_CONVERTED = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
_SUFFIXES, _HEAD = (".weight", ".bias"), "output.weight"
_SHOWN = 3


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """gguf slices its file once for each token, and a memmap is slower at that than a plain array."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.asarray(value) if name == "data" else value)


class Conversion:
    def __init__(self, path: str) -> None:
        self._file = _Reader(path)
        self._architecture = self._value("general.architecture")
        self.notes: list[str] = []

    @property
    def precision(self) -> str:
        """That of its coarsest matrix. Even with float32 weights, llama.cpp's cache is float16."""
        kinds = {tensor.tensor_type for tensor in self._file.tensors if len(tensor.shape) > 1}
        if (bits := min(map(_bits, kinds))) < 16:
            return next(name for size in range(min(bits, 8), 9) if (name := f"int{size}-blocks") in QUANTIZED)
        return "bfloat16" if gguf.GGMLQuantizationType.BF16 in kinds else "float16"

    def differences(self, case: Case) -> tuple[Finding, ...]:
        config = text_config(load_skeleton(case.model, case.trust_remote_code))
        return (*self._header(config), *self._tokens(case), *self._tensors(case, config))

    def _value(self, key: str) -> Any:
        return field.contents() if (field := self._file.get_field(key)) else None

    def _header(self, config: Any) -> Iterator[Finding]:
        settings = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
        if "kv_lora_rank" in settings:  # latent attention is converted to one key-value head
            settings.pop("num_key_value_heads", None)
        for key, name in _HEADER.items():
            theirs, ours = self._value(key := f"{self._architecture}.{key}"), settings.get(name)
            # Other kinds of scaling are stored as tensors.
            if name == "factor" and self._architecture in PLAINLY_CONVERTED:
                theirs, ours = theirs or 1, ours if settings.get("rope_type") in ("linear", "yarn") else 1
            are_numbers = isinstance(theirs, int | float) and isinstance(ours, int | float)
            # Some converters count the layers for multi-token prediction too.
            if are_numbers and name == "num_hidden_layers":
                theirs -= self._value(f"{self._architecture}.nextn_predict_layers") or 0
            if are_numbers and not math.isclose(theirs, ours, rel_tol=HEADER_ROUNDING):
                message = f"{key} is {theirs:.7g}, and the checkpoint's {name} is {ours:.7g}"
                yield Finding("header", message, place="the GGUF's header")

    def _tokens(self, case: Case) -> Iterator[Finding]:
        tokenizer = tokenizer_of(case.model, case.trust_remote_code)
        theirs = self._value("tokenizer.ggml.tokens")
        if not (tokenizer and theirs) or self._value("tokenizer.ggml.model") not in ("gpt2", "llama"):
            return
        added = set(tokenizer.get_added_vocab().values())  # a converter respells these
        ours = {id_: text for text, id_ in tokenizer.get_vocab().items() if id_ not in added}
        if wrong := sorted(id_ for id_, text in ours.items() if theirs[id_ : id_ + 1] != [text]):
            first = f"token {wrong[0]} is {ours[wrong[0]]!r} in the checkpoint"
            message = f"{plural(len(wrong), 'token')} of its vocabulary differ; {first}"
            yield Finding("tokenizer", message, place="the GGUF's tokenizer")

    def _tensors(self, case: Case, config: Any) -> Iterator[Finding]:
        files, architecture = checkpoint_files(case.model), PLAINLY_CONVERTED.get(self._architecture)
        if (
            architecture is None
            or not files
            or hasattr(config, "quantization_config")
            or base_of_adapter(case.model)
        ):
            self.notes.append("its header was compared with the checkpoint, and its tensors could not be")
            return
        names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        stored, errors = {tensor.name: tensor for tensor in self._file.tensors}, {}
        heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
        for file in files:
            with safe_open(file, "pt") as checkpoint:
                for name in checkpoint.keys():  # noqa: SIM118 - it is no dict
                    theirs = (
                        names.get_name(name, try_suffixes=_SUFFIXES) if name.endswith(_SUFFIXES) else None
                    )
                    if (
                        theirs
                        and theirs not in stored
                        and not (theirs == _HEAD and config.tie_word_embeddings)
                    ):
                        yield Finding(
                            "weights", f"it lacks the checkpoint's {name}", place="the GGUF's tensors"
                        )
                    if tensor := stored.get(theirs or ""):
                        heartbeat()
                        ours = checkpoint.get_tensor(name).float().numpy()
                        if self._architecture == "llama" and (count := heads.get(tensor.name.split(".")[-2])):
                            ours = interleaved(ours, count)
                        errors[tensor.name] = _error(tensor, ours)
        self.notes.append(f"{len(errors)} of its {len(stored)} tensors were compared with the checkpoint's")
        if wrong := [name for name, (error, limit) in errors.items() if not error <= limit]:
            error, limit = errors[wrong[0]]
            message = f"further from the checkpoint than rounding explains: {first_few(wrong, _SHOWN)}"
            yield Finding("weights", message, place="the GGUF's tensors", error=error, limit=limit)


def interleaved(rows: Any, heads: int) -> Any:
    """The rows of a Llama's queries or keys, in the order that llama.cpp's RoPE takes."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _bits(kind: Any) -> int:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return int(8 * size // values)


def _error(tensor: Any, ours: Any) -> tuple[float, float]:
    """Its relative distance from the checkpoint's values, and the most that its type explains."""
    limit = STORED_STEPS * 2.0 ** (1 - min(_bits(tensor.tensor_type), FINEST_STORED_BITS))
    theirs = gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
    if theirs.size != ours.size:
        return 1.0, min(limit, 1 / 2)
    return float(np.linalg.norm(theirs - ours.ravel()) / (np.linalg.norm(ours) or 1)), limit
