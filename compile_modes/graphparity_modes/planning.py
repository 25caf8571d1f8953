"""Each side's memory and passes, worked out from the model's config. No weight is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from graphparity.base.inputs import ADAPTERS, CONVERSATIONS
from graphparity.base.precisions import FULL_PRECISION
from graphparity.base.workload import Workload
from graphparity.case import Case
from graphparity.errors import Unavailable, UsageError
from graphparity.flow.twin import TWIN, fits_twin, wants_twin
from graphparity.mode import Mode, Part, Stage
from graphparity.runner import Facts, RunSpec
from graphparity.stats.constants import DECLARED_RERUNS, RERUNS
from graphparity.workloads.build import build_workload
from graphparity.workloads.shapes import aim
from graphparity_modes.inprocess.host import (
    context_of,
    landmarks,
    needing_whole_model,
    needs_whole_weights,
    windows,
)
from graphparity_modes.machine.devices import HOST, require_device
from graphparity_modes.machine.memory import free_bytes, idle_neighbours
from graphparity_modes.models.digest import checkpoint_files
from graphparity_modes.models.layers import text_config
from graphparity_modes.models.load import is_factory, is_seeded, load_outline, load_skeleton
from graphparity_modes.models.placement import NEIGHBOUR_SHARE, WHOLE_SHARE, WORKING_SHARE
from graphparity_modes.oracle.alterations import MAKERS, widens_at_once
from graphparity_modes.oracle.passes import count_passes

_MOST_GROWTH = 8  # from a file of 4-bit weights to float32


@dataclass(frozen=True)
class Machine:
    devices: Sequence[float]  # free bytes; the first does the work
    host: float

    @property
    def rooms(self) -> list[float]:
        """For the weights of a model that is spread."""
        return [(NEIGHBOUR_SHARE if at else WORKING_SHARE) * free for at, free in enumerate(self.devices)]


def require_room(spec: RunSpec) -> None:
    case, device = spec.case, torch.device(spec.case.device)
    on_host = device.type == HOST.type
    if is_factory(case.model) or (on_host and is_seeded(case.model)) or not (free := free_bytes(device)):
        return
    files = [] if is_seeded(case.model) else checkpoint_files(case.model)
    if 0 < _MOST_GROWTH * sum(file.stat().st_size for file in files if file.is_file()) < free:
        return
    model = load_skeleton(case.model, case.trust_remote_code)
    if _weights(model, case) > WHOLE_SHARE * free and (
        reason := _refusal(model, case, spec.mode, _here(case))
    ):
        raise Unavailable(reason)


def plan(case: Case, devices: int | None, gibibytes: float | None) -> tuple[list[tuple[str, ...]], list[str]]:
    """A table of the sides, and why any mode cannot run. With `gibibytes`, it is for another machine."""
    if is_factory(case.model) or any(mode.at(Stage.ENGINE) for mode in case.modes):
        raise UsageError("a plan needs a model with a config and in-process modes; give a hub id or a folder")
    if gibibytes is None:
        require_device(case.device)
    machine = _here(case) if gibibytes is None else Machine([gibibytes * 2**30] * (devices or 1), math.inf)
    model, tokenizer = load_outline(case)
    config, count = text_config(model), sum(weight.numel() for weight in model.parameters())
    facts = Facts(config.vocab_size, context_of(model), windows(config), count, landmarks=landmarks(config))
    facts = replace(facts, scores_prompts=True, reloads_weights=True, abilities=(CONVERSATIONS, ADAPTERS))
    free, size = int((machine.devices or [machine.host])[0]), _weights(model, case)
    rows: list[tuple[str, ...]] = [("side", "weights", "KV cache", "where", "passes")]
    for mode in case.modes:
        work = build_workload(
            case, aim(mode.traits), facts, lambda texts: [tokenizer.encode(x) for x in texts]
        )
        cache = _cache(config, work, case)
        calls = f"about {sum(max(each.steps for each in batch.requests) for batch in work.batches)}"
        passes, tokens = count_passes(work)
        is_full = case.dtype == FULL_PRECISION and not mode.precision
        reruns = DECLARED_RERUNS if mode.precision else RERUNS
        wide, runs = (torch.float64, 1) if is_full else (torch.float32, reruns + 1 + len(MAKERS))
        at_once = widens_at_once(count, wide, int(free - size))
        how = f"in {str(wide).removeprefix('torch.')} {'all at once' if at_once else 'a layer at a time'}"
        ranks = f"{_text(size / mode.processes)} on each of {mode.processes} ranks"
        rows += [
            ("the reference", _text(size), _text(cache), _where(size, machine), calls),
            (
                "the oracle",
                _text(count * wide.itemsize if at_once else size),
                "none",
                how,
                f"{f'up to {runs} runs of ' * (runs > 1)}{passes}, over {tokens:,} tokens",
            ),
            (
                str(mode),
                _text(size),
                _text(cache),
                ranks if mode.processes > 1 else _where(size, machine),
                calls,
            ),
        ]
    if wants_twin(case) and case.twin:
        fits = fits_twin(replace(facts, free_memory=free))
        rows.append(
            (TWIN, _text(4 * count), "", "each side again" if fits else "left out, for lack of room", "")
        )
    return list(dict.fromkeys(rows)), [
        x for mode in case.modes if (x := _refusal(model, case, mode, machine))
    ]


def _here(case: Case) -> Machine:
    device, host = torch.device(case.device), free_bytes(HOST) or math.inf
    if device.type == HOST.type:
        return Machine((), host)
    if (free := free_bytes(device)) is None:
        raise Unavailable(f"{device} does not report its memory; give --device-memory")
    return Machine([free, *(free for _, free in idle_neighbours(device))], host)


def _weights(model: Any, case: Case) -> float:
    """In bytes. For a quantized model it is the least that they can take, so no refusal is wrong."""
    each = getattr(torch, case.dtype).itemsize
    each = 0.5 if getattr(model.config, "quantization_config", None) else 1 if case.quantization else each
    return float(each * sum(weight.numel() for weight in model.parameters()))


def _cache(config: Any, workload: Workload, case: Case) -> float:
    heads = getattr(config, "num_attention_heads", 0)
    width = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
    each = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width
    positions = max(len(b.rows) * max(r.positions for r in b.requests) for b in workload.batches)
    return float(each * positions * getattr(torch, case.dtype).itemsize)


def _where(size: float, machine: Machine) -> str:
    if not machine.devices or size <= WHOLE_SHARE * machine.devices[0]:
        return "on one device" if machine.devices else "on the host"
    for count in range(2, len(machine.devices) + 1):
        if size <= sum(machine.rooms[:count]):
            return f"over {count} devices"
    return f"{_text(size - sum(machine.rooms))} of it on the host"


def _fits(model: Any, case: Case, whole: Part | None, ranks: int, machine: Machine) -> bool:
    size = _weights(model, case)
    if machine.devices and whole and size / ranks > WHOLE_SHARE * machine.devices[0]:
        return False
    return size <= max(WHOLE_SHARE * max(machine.devices, default=0), sum(machine.rooms) + machine.host)


def _refusal(model: Any, case: Case, mode: Mode, machine: Machine) -> str | None:
    whole, can_shard = needing_whole_model(mode), not needs_whole_weights(case, mode)
    ranks = mode.processes if can_shard else 1
    if _fits(model, case, whole, ranks, machine):
        return None
    others = {"--dtype bfloat16": replace(case, dtype="bfloat16")}
    if ranks == 1 and _weights(model, case) <= machine.host:  # it is quantized there
        others["--quantization int8"] = replace(case, quantization="int8")
    fixes = [f"add {flag}" for flag, other in others.items() if _fits(model, other, whole, ranks, machine)]
    sizes = (2**power for power in range(1, len(machine.devices).bit_length()) if can_shard)
    if size := next((size for size in sizes if _fits(model, case, whole, size, machine)), None):
        fixes.append(f"{'use ' if mode.processes > 1 else 'add +'}tp(size={size})")
    fixes.append("check a smaller model" if is_seeded(case.model) else f"check mini:{case.model}")
    has = f"this machine has {_text(sum(machine.devices) + machine.host)} of free memory"
    if whole and machine.devices:
        has = f"{whole.name} needs them on a device that has {_text(machine.devices[0])} free"
    takes = f"{_text(_weights(model, case) / ranks)}{' on each rank' * (ranks > 1)}"
    return (
        f"the model does not fit: in {case.dtype} its weights take {takes}, and {has}; {', or '.join(fixes)}"
    )


def _text(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
