"""The only place where the core names a mode or a runner, and only as dotted strings."""

from functools import cache
from importlib.metadata import entry_points

ENTRY_POINT_GROUP = "graphparity.modes"

PLAIN = "eager"  # the mode with no parts
DEFAULT_MODE = "compile"
IN_PROCESS_ENGINE = "transformers"
INJECT = "inject"  # the part through which an audit makes its changes

PARTS = {
    "compile": "graphparity_modes.parts.compile:Compile",
    "graph": "graphparity_modes.parts.graph:Graph",
    "patch": "graphparity_modes.parts.patch:Patch",
    INJECT: "graphparity_modes.parts.inject:Inject",
    "export": "graphparity_modes.parts.export:Export",
    "ngram": "graphparity_modes.parts.ngram:Ngram",
    "draft": "graphparity_modes.parts.draft:Draft",
    "tp": "graphparity_modes.parts.tp:TensorParallel",
    "generate": "graphparity_modes.parts.generate:Generate",
    "vllm": "graphparity_modes.parts.vllm:Vllm",
    "server": "graphparity_modes.parts.server:Server",
    "llamacpp": "graphparity_modes.parts.llamacpp:LlamaCpp",
}

MODEL_RUNNER = "graphparity_modes.runner:ModelRunner"
ORACLE_RUNNER = "graphparity_modes.oracle:OracleRunner"
PAUSING_RUNNER = "graphparity_modes.pausing:PausingRunner"
FAULT_CATALOGUE = "graphparity_modes.faults.library:catalogue"
OBSERVING_RUNNER = "graphparity_modes.explain.runner:ObservingRunner"
COMPILER_STAGES = "graphparity_modes.explain.stages:compiler_stages"
COMPILER_BISECTOR = "graphparity_modes.explain.bisector:bisect_inductor"
WEIGHTS_DIGEST = "graphparity_modes.models.digest:digest_weights"
CHAT_TEMPLATE = "graphparity_modes.models.chat:apply_template"
SCORER_RUNNER = "graphparity_modes.speculation.scorer_runner:ScorerRunner"
DOCTOR = "graphparity_modes.doctor:examine"
PREFLIGHT = "graphparity_modes.preflight:preflight"
MODE_DEMAND = "graphparity_modes.demand:demand_of"
GPU_COUNT = "graphparity_modes.demand:count_gpus"
DEVICE_TRIAL = "graphparity_modes.preflight:try_device"

OP_FLOW = "graphparity_modes.ops.flow:run_op_case"
OP_RECORD = "graphparity_modes.ops.golden:record_op"
OP_REPLAY = "graphparity_modes.ops.golden:replay_op"

# What `graphparity.ops` exports.
OP_NAMES = {
    "check_op": "graphparity.ops.api",
    "assert_op": "graphparity.ops.api",
    "dtypes": "graphparity_modes.ops.strategies",
    "sizes": "graphparity_modes.ops.strategies",
    "tensors": "graphparity_modes.ops.strategies",
    "load_inputs": "graphparity_modes.ops.saved",
    "save_inputs": "graphparity_modes.ops.saved",
}

# By engine: turns `compare_logprobs`'s runner_kwargs into the options of a case.
KWARGS_TRANSLATORS = {
    IN_PROCESS_ENGINE: "graphparity_modes.spellings:translate_runner_kwargs",
    "vllm": "graphparity_modes.engines.vllm.spellings:translate_runner_kwargs",
}

# Imported once, before workers are forked.
PRELOAD = ("graphparity_modes.preload",)


@cache
def known_parts() -> dict[str, str]:
    """Ours and third parties'. A third party cannot take over one of our names."""
    added = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    return PARTS | {name: target for name, target in added.items() if name not in (*PARTS, PLAIN)}
