"""Where the parts of op checks that need torch live, as dotted strings."""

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
    "interpret_triton": "graphparity_modes.triton_kernels.launches",
}
