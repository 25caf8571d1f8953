"""All that decides a model's numbers here, beside the case: weights, config, code, packages and processor."""

import hashlib
import platform
import re
import sys
from pathlib import Path
from typing import Any

import transformers.integrations

import graphparity
import graphparity_modes
from graphparity.base.case import Case
from graphparity.base.runner import RunSpec
from graphparity.base.sources import is_installed, read_source, sources_under
from graphparity_modes.models.checkpoint import base_of_adapter
from graphparity_modes.models.digest import digest_weights
from graphparity_modes.models.load import is_factory, is_seeded, load_skeleton


def fingerprint(case: Case) -> dict[str, Any] | None:
    """None if its weights are unknown, or if it has code of its own and was not asked to be kept."""
    if (is_factory(case.model) or case.trust_remote_code) and not case.cache:
        return None
    # A seeded model's weights follow from its config and our own code.
    weights = case.model if is_seeded(case.model) else digest_weights(case)
    if weights is None:
        return None
    for part in case.reference.parts:
        part.preflight(RunSpec(case, case.reference, role="reference"))  # it imports its code
    model = None if Path(case.model).is_file() else load_skeleton(case.model, case.trust_remote_code)
    adapter = Path(case.model, "adapter_config.json").read_text() if base_of_adapter(case.model) else None
    return {
        "weights": weights,
        "config": [model and model.config.to_json_string(use_diff=False), adapter],
        "code": _code(),
        "packages": sorted({each.name for folder in sys.path for each in Path(folder).glob("*.*-info")}),
        "processor": _processor(),
    }


def _code() -> list[str]:
    """Digests of all loaded Python, and of packages that import late. Installed files get edited too."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    loaded = (file for file in files if isinstance(file, str))
    paths = {Path(file) for file in loaded if file.endswith(".py") or not is_installed(file)}
    for package in (graphparity, graphparity_modes, transformers.integrations):
        paths |= set(sources_under(Path(package.__path__[0])))
    return sorted(hashlib.sha256(read_source(path) or b"").hexdigest() for path in paths)


def _processor() -> str:
    named = re.search(r"model name.*", (read_source(Path("/proc/cpuinfo")) or b"").decode(errors="replace"))
    return f"{platform.machine()} {named[0] if named else platform.processor()}"
