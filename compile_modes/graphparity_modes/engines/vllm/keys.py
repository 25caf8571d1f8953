"""Keys that vLLM would drop without a word. A typo there would run the default, and pass."""

import dataclasses
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from graphparity.errors import Unavailable, unknown

# `LLM` builds these from a dict, keeping only the keys that it knows.
_FILTERED = {
    "compilation_config": "CompilationConfig",
    "attention_config": "AttentionConfig",
    "structured_outputs_config": "StructuredOutputsConfig",
    "profiler_config": "ProfilerConfig",
}


def require_known_keys(options: Mapping[str, Any]) -> None:
    """vLLM takes many seconds to import, so that is done only if there is a dict to check."""
    if find_spec("vllm") is None:
        raise Unavailable(f"vLLM is not installed for {sys.executable}; install graphparity beside it")
    for key, class_name in _FILTERED.items():
        if not (isinstance(given := options.get(key), Mapping) and given):
            continue
        if kind := getattr(import_module("vllm.config"), class_name, None):
            known = [field.name for field in dataclasses.fields(kind) if field.init]
            for name in given:
                if name not in known:
                    raise unknown(f"{key} key", name, known)
