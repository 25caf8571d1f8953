"""The only place where the core names a mode or a runner, and only as dotted strings."""

from functools import cache
from importlib.metadata import entry_points

from graphparity.base.dotted import Named

ENTRY_POINT_GROUP = "graphparity.modes"

TINY_PREFIX, MINI_PREFIX = SEEDED_PREFIXES = "tiny:", "mini:"
PLAIN = "eager"  # the mode with no parts
DEFAULT_MODE = "compile"
CHEAP_MODE = "graph(sizes=[3])"  # for tests that need any mode as a reference
IN_PROCESS_ENGINE = "transformers"
INJECT = "inject"  # the part through which an audit makes its changes
ATTENTION, PORT = "attention", "port"  # the first is a key of a provenance too
SCHEDULER = "serve"  # the part that runs requests as a server does
SELF_CHECKED = ("graph", SCHEDULER)  # `doctor` tries the first that the device can run

PARTS = {
    "compile": "graphparity_modes.compile.part:Compile",
    "graph": "graphparity_modes.graph.part:Graph",
    "patch": "graphparity_modes.patch.part:Patch",
    INJECT: "graphparity_modes.faults.part:Inject",
    "export": "graphparity_modes.export.part:Export",
    "ngram": "graphparity_modes.speculation.part:Ngram",
    "draft": "graphparity_modes.speculation.part:Draft",
    "tp": "graphparity_modes.parallel.part:TensorParallel",
    SCHEDULER: "graphparity_modes.serve.part:Serve",
    ATTENTION: "graphparity_modes.attention:Attention",
    PORT: "graphparity_modes.port.part:Port",
    "generate_batch": "graphparity_modes.engines.generate_batch.part:GenerateBatch",
    "generate": "graphparity_modes.engines.generate.part:Generate",
    "vllm": "graphparity_modes.engines.vllm.part:Vllm",
    "server": "graphparity_modes.engines.servers.part:Server",
    "sglang": "graphparity_modes.engines.servers.part:Sglang",
    "llamacpp": "graphparity_modes.engines.servers.part:LlamaCpp",
}

MODEL_RUNNER = "graphparity_modes.inprocess.runner:ModelRunner"
RANKED_RUNNER = "graphparity_modes.parallel.runner:RankedRunner"
SCORER_RUNNER = "graphparity_modes.speculation.scorer_runner:ScorerRunner"

# Each is given its type where it is used.
ORACLE_RUNNER = Named("graphparity_modes.oracle.runner:OracleRunner")
ROLLOUT_SCORER = Named("graphparity_modes.oracle.rollouts:RolloutScorer")
SLIP_SEARCH = Named("graphparity_modes.oracle.naming:nearest_slip")
PORT_LAYERS = Named("graphparity_modes.port.layers:layer_departures")
FAULT_CATALOGUE = Named("graphparity_modes.faults.library:catalogue")
MODULE_RECORDER = Named("graphparity_modes.watch.crossings:record_modules")
MODULE_EXAMINER = Named("graphparity_modes.modules.examine:examine_modules")
OP_WATCHING_RUNNER = Named("graphparity_modes.watch.digests:OpWatchingRunner")
OBSERVING_RUNNER = Named("graphparity_modes.watch.activations:ObservingRunner")
PARTLY_COMPILED_RUNNER = Named("graphparity_modes.compile.bisector:PartlyCompiledRunner")
COMPILER_STAGES = Named("graphparity_modes.compile.part:compiler_stages")
COMPILER_BISECTOR = Named("graphparity_modes.compile.bisector:bisect_inductor")
WEIGHTS_DIGEST = Named("graphparity_modes.models.digest:digest_weights")
FINGERPRINT = Named("graphparity_modes.models.digest:fingerprint")
CHAT_TEMPLATE = Named("graphparity_modes.models.chat:apply_template")
MODEL_SOURCE = Named("graphparity_modes.models.source:model_source")
TINY_MODELS = Named("graphparity_modes.models.source:tiny_models")
MINI_SAVER = Named("graphparity_modes.models.mini:save_mini")
DOCTOR = Named("graphparity_modes.preflight:examine")
PREFLIGHT = Named("graphparity_modes.preflight:preflight")
MODE_DEMAND = Named("graphparity_modes.engines.demand:demand_of")
GPU_COUNT = Named("graphparity_modes.machine.devices:count_gpus")
ACCELERATOR = Named("graphparity_modes.machine.devices:accelerator")
PLANNER = Named("graphparity_modes.planning:plan")
DEVICE_TRIAL = Named("graphparity_modes.machine.devices:try_device")

OP_FLOW = Named("graphparity_modes.ops.flow:run_op_case")
OP_RECORD = Named("graphparity_modes.ops.golden:record_op")
OP_REPLAY = Named("graphparity_modes.ops.golden:replay_op")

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
    IN_PROCESS_ENGINE: "graphparity_modes.compat:in_process_options",
    "vllm": "graphparity_modes.compat:vllm_options",
}

# Imported once, before workers are forked, so that each starts at once. None may compute anything.
PRELOAD = (
    "graphparity_modes.inprocess.runner",
    "graphparity_modes.oracle.runner",
    "graphparity_modes.compile.function",
    "graphparity_modes.patch.difference",
    "graphparity_modes.modules.examine",
    "graphparity_modes.preflight",
    "graphparity_modes.patch.named_kernel",
    "graphparity_modes.watch.crossings",
    "graphparity_modes.planning",
    "transformers.models.llama.modeling_llama",  # the first model of any kind costs most of this
    "transformers.tokenization_python",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


@cache
def known_parts() -> dict[str, str]:
    """Built-in and third-party parts, by name. A third party cannot take over a built-in name.

    The two common words are exceptions, or its own kernel would be replaced by ours in silence, and pass.
    """
    added = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    reserved = {*PARTS, PLAIN} - {ATTENTION, PORT}
    return PARTS | {name: target for name, target in added.items() if name not in reserved}
