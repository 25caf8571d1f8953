"""What the in-process runner and the oracle share: a loaded model, and what it says about itself."""

import platform
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
import transformers

from graphparity.case import Case
from graphparity.flow.own_code import has_loaded_own_code, names_own_code
from graphparity.judges.tokens import SHOWN_TOKENS
from graphparity.mode import Mode, Part, Stage
from graphparity.runner import Facts, RunSpec
from graphparity.trace import Step
from graphparity.workers.serve import progress
from graphparity_modes.inprocess.cache import layer_kinds
from graphparity_modes.machine import private
from graphparity_modes.machine.devices import hardware_name, make_current, runtime_version
from graphparity_modes.machine.group import own_device
from graphparity_modes.machine.memory import free_bytes
from graphparity_modes.machine.precision import precision_now, settle_precision
from graphparity_modes.models.image_forms import image_forms
from graphparity_modes.models.layers import (
    drop_hub_kernels,
    kernel_provenance,
    make_eager_mask_capturable,
    own_decoder,
    text_config,
)
from graphparity_modes.models.load import is_factory, read_model
from graphparity_modes.models.placement import place
from graphparity_modes.models.seeded import change_weights
from graphparity_modes.quantization import quantize, require_scheme

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length")
_UNBOUNDED_CONTEXT = 2**20  # for ALiBi and state-space models that name none

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
# Llama 4 scales its queries, sparse attention begins to drop keys, and a scan starts its second chunk.
_LANDMARKS = ("floor_scale", "index_topk", "indexer_budget", "chunk_size", "mamba_chunk_size")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class ModelHost(AbstractContextManager["ModelHost"]):
    exact = False  # no switch may trade precision for speed

    def __init__(self, spec: RunSpec) -> None:
        self.spec, case = spec, spec.case
        self._scheme = scheme = require_scheme(case.quantization, case.device) if case.quantization else None
        # Rounded activations are as coarse as half precision, whatever the dtype.
        coarser = "float16" if scheme and scheme.dynamic and case.dtype == "float32" else None
        self.device = self.choose_device(coarser or case.dtype)
        _settle_torch(self.device, case.seed)
        self._for_life = ExitStack()
        if spec.mode.parts and (
            case.cache is False or names_own_code(case, spec.mode) or has_loaded_own_code()
        ):
            self._for_life.enter_context(private.uncached_compilers())
        free_memory = free_bytes(self.device)
        progress(f"loading {case.model} in {case.dtype}")
        self.model, self.tokenizer, self.quantized = self.load()
        config, decoder = text_config(self.model), own_decoder(self.model)
        self.facts = Facts(
            vocabulary=config.vocab_size,
            context=context_of(self.model),
            windows=windows(config),
            landmarks=landmarks(config),
            table_switch=table_switch(config),
            weight_count=sum(weight.numel() for weight in self.model.parameters()),
            free_memory=free_memory,
            reloads_weights=True,
            has_vision=hasattr(whole := getattr(self.model, "config", None), "vision_config"),
            image_forms=image_forms(whole, getattr(self.tokenizer, "get_added_vocab", dict)),
            own_cache=decoder is not None,
            ragged=bool(getattr(decoder, "ragged", True)),
            precision=coarser,
            provenance=_provenance(self.model, self.device, case.dtype)
            | ({"quantization": scheme.name, "torchao": version("torchao")} if scheme else {}),
        )

    def choose_device(self, precision: str) -> torch.device:
        return own_device(self.spec.case.device)

    def load(self, updated: bool = False) -> tuple[Any, Any, dict[str, Any]]:
        """A fresh model, its tokenizer, and what was quantized in it. `updated` gives it other weights."""
        case = self.spec.case
        sharded = shards_as_it_loads(self.spec)
        on_host = self.device.type == "cpu"
        mapped = not updated and (sharded or not (on_host or self._scheme))
        model, tokenizer = read_model(
            case.model, case.dtype, case.trust_remote_code, case.round_all_weights, mapped
        )
        if self.exact or not on_host:  # only now, since a model's own code may set them
            settle_precision(self.exact)
        if drops_soft_cap(model) and not is_factory(case.model):  # transformers 5.17 chooses so by default
            model.set_attn_implementation("eager")
        if self.spec.role != "candidate":
            drop_hub_kernels(model)
        if updated:
            change_weights(model, case.seed)
        quantized = quantize(model, self._scheme) if self._scheme else {}  # first, since it may then fit
        return model if sharded else place(model, self.device), tokenizer, quantized

    def __exit__(self, *exception: object) -> None:
        """Does nothing: the process ends with the runner, and that frees everything."""

    def describe(self) -> Facts:
        """The model's facts, with its precision and kernels read again: a patch may have changed them."""
        current = _gpu_provenance(self.device) | kernel_provenance(self.model)
        current |= {"attention": text_config(self.model)._attn_implementation}
        return replace(self.facts, provenance=self.facts.provenance | current)

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return [list(self.tokenizer.encode(prompt)) for prompt in prompts]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.tokenizer.decode(list(tokens)) for tokens in sequences]

    def texts(self, requests: Sequence[Sequence[Step]]) -> dict[int, str]:
        """The text of each token that a report may show."""
        shown = {
            int(t) for steps in requests for step in steps for t in (step.token, *step.top_ids[:SHOWN_TOKENS])
        }
        return {token: self.tokenizer.decode([token]) for token in shown}


def needs_whole_weights(case: Case, mode: Mode) -> bool:
    """A patch and a quantizer must see them before they are sharded."""
    return bool(mode.at(Stage.MODEL) or case.quantization)


def shards_as_it_loads(spec: RunSpec) -> bool:
    """Whether a rank takes only its share to its device."""
    return spec.mode.processes > 1 and not needs_whole_weights(spec.case, spec.mode)


def needing_whole_model(mode: Mode) -> Part | None:
    """The first part that cannot work on a model that is spread over devices."""
    return next(iter((*mode.at(Stage.LAUNCH), *mode.at(Stage.STEP), *mode.at(Stage.CAPTURE))), None)


def drops_soft_cap(model: Any) -> bool:
    config = text_config(model)
    return bool(getattr(config, "attn_logit_softcapping", None)) and config._attn_implementation == "sdpa"


def context_of(model: Any) -> int:
    config = text_config(model)
    contexts = [getattr(config, name, None) or 0 for name in _CONTEXT_FIELDS]
    return next((context for context in contexts if context > 0), _UNBOUNDED_CONTEXT) - first_position(model)


def _settle_torch(device: torch.device, seed: int) -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    make_current(device)
    if device.type != "cpu":
        make_eager_mask_capturable()


def _provenance(model: Any, device: torch.device, dtype: str) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "device": str(device),
        "hardware": hardware_name(device),
        "threads": torch.get_num_threads(),
        "attention": text_config(model)._attn_implementation,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }


def _gpu_provenance(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return {}
    precision = precision_now()
    return {**runtime_version(device), "tf32": precision["matmul_tf32"], "precision": precision}


def first_position(model: Any) -> int:
    """RoBERTa and its kin number their positions from just after the id of padding."""
    counting = (m for m in model.modules() if hasattr(m, "create_position_ids_from_input_ids"))
    return next((m.padding_idx + 1 for m in counting if hasattr(m, "position_embeddings")), 0)


def windows(config: Any) -> tuple[int, ...]:
    if getattr(config, "layer_types", None) and set(layer_kinds(config)) == {"full_attention"}:
        return ()
    return _positions(getattr(config, name, None) for name in _WINDOWS)


def landmarks(config: Any) -> tuple[int, ...]:
    originals = [_original_length(config, rope) for rope in _rope_settings(config)]
    rates = getattr(config, "compress_rates", None) or {}  # and there the budget counts groups of tokens
    grouped = (
        [*rates.values(), rates.get("compressed_sparse_attention", 0) * getattr(config, "index_topk", 0)]
        if rates
        else []
    )
    return _positions([*originals, *grouped, *(getattr(config, name, None) for name in _LANDMARKS)])


def table_switch(config: Any) -> int | None:
    """Where transformers' long-RoPE changes its table, which it does for all the rows of a call."""
    switching = (rope for rope in _rope_settings(config) if rope.get("rope_type") == "longrope")
    return min(_positions(_original_length(config, rope) for rope in switching), default=None)


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """The rotary settings: one table, or one for each kind of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [each for each in settings.values() if isinstance(each, dict)] or [settings]


def _original_length(config: Any, rope: dict[str, Any]) -> Any:
    return rope.get(_ORIGINAL_LENGTH) or getattr(config, _ORIGINAL_LENGTH, None)


def _positions(values: Iterable[Any]) -> tuple[int, ...]:
    return tuple(sorted({value for value in values if type(value) is int and value > 0}))
