"""Which feature shows each option, flag and variable of vLLM, SGLang and llama.cpp to have taken effect."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphparity.base.serving import CHUNKED_PREFILL, PREFIX_CACHE
from graphparity.engine import Setting, Settings, variable_settings
from graphparity.environment import Variables

_GRAPHS = (
    "graph replay",
    "graph replay in decode",
    "graph replay in prefill",
    "full graph replay",
    "piecewise graph replay",
)
_COMPILING = r"\.(mode|level|backend|use_inductor|use_cudagraph|full_cuda_graph|compile_sizes|cache_dir)"
# By key: a name in lower case, with _ for - and no leading dashes. The first that matches counts.
_SHOWN_BY = {
    **{
        rf"disable_{phase}_cuda_graph|cuda_graph\w*[_.]{phase}(\..+)?": (f"graph replay in {phase}",)
        for phase in ("prefill", "decode")
    },
    r"((compilation_config|cc)\.)?(max_|disable_)?cuda_?graph(_mode|\w*_sizes?|\w*_bs)?": _GRAPHS,
    # Compiling shows none of the config's other keys, such as a fusion pass or a custom op.
    rf"enforce_eager|o\d?|optimization_level|(compilation_config|cc)({_COMPILING})?": (
        "compilation",
        *_GRAPHS,
    ),
    r"(spec|speculative|draft)([_.].+)?|md|model_draft|ngld|num_speculative_tokens": ("speculation",),
    r"tp(_size)?|tensor_parallel_size": ("tensor parallelism", "workers"),
    r"pp(_size)?|pipeline_parallel_size": ("workers",),
    r"attention_backend|attention_config\.backend": ("attention",),
    r"kv_cache_dtype|ct[kv]|cache_type_[kv]": ("KV cache",),
    r"fa|flash_attn": ("flash attention",),
    r"ngl|(n_)?gpu_layers": ("layers on the GPU",),
    r"graph_reuse_disable": ("graph reuse",),
    r"chunked_prefill_size|(no_)?enable_chunked_prefill|u?b|u?batch_size": (CHUNKED_PREFILL,),
    r"disable_radix_cache|(no_)?enable_prefix_caching|prefix_cache": (PREFIX_CACHE,),
    r"(cpu_)?offload_\w+": ("weight offloading",),
}
# These choose no fast path: which model, where it listens, what it logs, and how much room it has.
_PLAIN = re.compile(
    r"m|model|model_path|hf|hf_repo|hf_file|revision|tokenizer\w*|skip_tokenizer_init|trust_remote_code|dtype"
    r"|served_model_name|a|alias|download_dir|seed|chat_template\w*|generation_config|(no_)?jinja"
    r"|(\w+_)?(host|port|timeout)|(no_)?(slots|props|webui|warmup|mmap)|mlock|skip_server_warmup"
    r"|(\w+_)?(log|logging|metrics)(_(?!softmax|sum|sigmoid|probs?)\w+)?|v|lv|verbose|verbosity|max_logprobs|return_tokens_as_token_ids"
    r"|gpu_memory_utilization|kv_cache_memory_bytes|swap_space|mem_fraction_static|max_total_tokens"
    r"|max_model_len|context_length|c|ctx_size|max_num_seqs|max_num_batched_tokens|max_running_requests"
    r"|num_gpu_blocks_override|sleep_on_idle|np|parallel|t|tb|threads\w*|base_gpu_id"
)
_FLAG = re.compile(r"--?[A-Za-z]")
_VARIABLE_PREFIX = re.compile(r"\$(VLLM|SGLANG|LLAMA_ARG|LLAMA)_")
_NEGATIVE = re.compile(r"enforce_eager|disable|^no_")
_OFF = ("0", "-1", "false", "none", "off", "disabled")


def option_settings(options: Mapping[str, Any], within: str = "") -> Settings:
    """Each option, and each key inside one that is a table."""
    settings: Settings = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            settings |= option_settings(value, f"{within}{name}.")
        else:
            key = f"{within}{name}".lstrip("-").lower().replace("-", "_")
            settings[key] = _classified(key, Setting(f"{within}{name}", str(value)))
    return settings


def split_command(words: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The words that name the program and the model, and each flag's words in order. A repeat is numbered."""
    start = 1
    while Path(words[0]).name.startswith("python") and "".join(words[start : start + 1]).startswith("-"):
        start += 1  # the interpreter's own
    flags: dict[str, list[str]] = {}
    current = program = list(words[:start])
    for word in words[start:]:
        if _FLAG.match(word):
            name = word.partition("=")[0]
            again = sum(each.partition(" ")[0] == name for each in flags)
            flags[name + f" ({again + 1})" * bool(again)] = current = []
        current.append(word)
    return program, flags


def flag_value(written: Sequence[str]) -> str:
    """The values in one flag's words."""
    values = (word.partition("=")[2] if _FLAG.match(word) else word for word in written)
    return " ".join(filter(None, values))


def command_settings(words: Sequence[str]) -> Settings:
    program, flags = split_command(words)
    merged: dict[str, list[str]] = {}
    for flag, written in flags.items():
        merged.setdefault(flag.partition(" ")[0], []).extend(written)
    settings = option_settings({flag: _parsed(flag_value(written)) for flag, written in merged.items()})
    return settings | {"": Setting("the program", " ".join(program), needs_proof=False)}


def engine_variables(variables: Variables) -> Settings:
    """An engine's own variables stand for its flags, as VLLM_ATTENTION_BACKEND does."""
    return {
        key: _classified(key[prefix.end() :].lower(), setting)
        if (prefix := _VARIABLE_PREFIX.match(key))
        else setting
        for key, setting in variable_settings(variables).items()
    }


def _classified(key: str, setting: Setting) -> Setting:
    return replace(
        setting,
        shown_by=next((shown for pattern, shown in _SHOWN_BY.items() if re.fullmatch(pattern, key)), ()),
        turns_off=bool(_NEGATIVE.search(key)) != (str(setting.value).lower() in _OFF),
        needs_proof=setting.needs_proof and not _PLAIN.fullmatch(key),
    )


def _parsed(value: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return value or True
