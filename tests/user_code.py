"""Patches, back ends and factories as users write them, right and wrong. Workers import this file."""

import ctypes
import functools
import operator
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers.models.llama import modeling_llama

from graphparity_modes.inprocess import readout
from graphparity_modes.machine import group
from graphparity_modes.models.tiny import build_tiny


def llama():
    return build_tiny("tiny:llama,seed=3")


def precompiled_llama():
    model = llama()
    model.forward = torch.compile(model.forward, backend=swap_silu_for_relu)
    return model


def llama_that_only_counts_logits():
    """As models written for an older transformers do."""
    model = llama()
    forward = model.forward

    @functools.wraps(forward)
    def counting(*args, logits_to_keep=0, **kwargs):
        return forward(*args, logits_to_keep=int(logits_to_keep), **kwargs)

    model.forward = counting
    return model


def random_model():
    """Noise that no rounding explains."""
    model = llama()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + torch.rand_like(logits))
    return model


def nothing(model):
    pass


def times_one(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.0)


def fused_norm(model):
    for module in model.modules():
        if isinstance(module, modeling_llama.LlamaRMSNorm):
            module.forward = lambda x, m=module: torch.rms_norm(
                x, m.weight.shape, m.weight, m.variance_epsilon
            )


def late_decode_position(model):
    """From position 9 on, decode is off by one."""

    def shift(module, args, kwargs):
        positions = kwargs["position_ids"]
        return args, {**kwargs, "position_ids": positions + (positions >= 9) * (positions.shape[1] == 1)}

    model.register_forward_pre_hook(shift, with_kwargs=True)


def gain_set_by_prefill(model):
    """Right in eager, where each prefill sets the Python value before decode reads it."""
    state = {"gain": 0.5}

    def scale(module, inputs, output):
        if output.shape[1] > 1:
            state["gain"] = 1.0 if output.shape[1] == 7 else 0.5
            return output
        return output * state["gain"]

    model.model.norm.register_forward_hook(scale)


def reads_on_host(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + 0 * output.max().item())


def attention_scale(model):
    for layer in model.model.layers:
        layer.self_attn.scaling *= 1.01


def wrong_token(model):
    right = readout.sample
    readout.sample = lambda logits: [token + (row == 1) for row, token in enumerate(right(logits))]
    fused_norm(model)


def weights_in_place(model):
    model.model.layers[1].mlp.down_proj.weight.mul_(1.05)


def whole_class(model):
    right = modeling_llama.LlamaMLP.forward
    modeling_llama.LlamaMLP.forward = lambda self, x: right(self, x) * 1.05


def other_model(model):
    return llama().eval()


def half_precision_only(model):
    if model.dtype != torch.float32:
        weights_in_place(model)
        model.model.norm.weight.mul_(1.3)
    fused_norm(model)


def low_recompile_limit(model):
    torch._dynamo.config.recompile_limit = 1
    fused_norm(model)


def suppress_errors(model):
    torch._dynamo.config.suppress_errors = True
    fused_norm(model)


def disable_layers(model):
    model.model.forward = torch.compiler.disable(model.model.forward)


def segfault(model):
    print("about to read address zero")
    ctypes.string_at(0)


def killed(model):
    print("allocating")
    os.kill(os.getpid(), signal.SIGKILL)


def exits(model):
    os._exit(0)


def raises(model):
    raise RuntimeError("kernel launch failed")


def hangs(model):
    print("waiting for a lock")
    time.sleep(600)


def hangs_with_a_child(model):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path("started").touch()
    time.sleep(600)


def swap_silu_for_relu(graph, inputs):
    """Miscompiles one op in one layer."""
    found = [node for node in graph.graph.nodes if node.target is torch.nn.functional.silu]
    found[1].target = torch.nn.functional.relu
    graph.recompile()
    return graph.forward


def wrong_decode_residual(graph, inputs):
    """Miscompiles one addition, in decode graphs only."""
    for node in reversed(graph.graph.nodes):
        shape = getattr(node.meta.get("example_value"), "shape", ())
        if node.target is operator.add and len(shape) == 3 and type(shape[1]) is int and shape[1:] == (1, 64):
            node.target = operator.sub
            break
    graph.recompile()
    return graph.forward


def broken_backend(graph, inputs):
    raise RuntimeError("unsupported op")


def needs_four_then_three(model):
    """Layer 2's MLP goes wrong in decode, in a batch of 3 that follows a batch of 4."""
    prefills = [0, 0]

    def leak(module, inputs, output):
        if output.shape[1] > 1:
            prefills.append(len(output))
        return output * 1.1 if output.shape[1] == 1 and prefills[-2:] == [4, 3] else output

    model.model.layers[2].mlp.register_forward_hook(leak)


def every_other_process(model):
    """Wrong in one run of two."""
    runs = Path("runs")
    runs.write_text(runs.read_text() + "." if runs.exists() else ".")
    fused_norm(model)
    if len(runs.read_text()) % 2:
        weights_in_place(model)


def wrong_only_unwatched(graph, inputs):
    """Like a bad fusion in layer 1, which does not happen once something reads the values in between."""
    reads_layer_1 = any(
        ("keys_1_" in node.name and node.op == "placeholder") or "layers_modules_1" in node.name
        for node in graph.graph.nodes
    )
    if reads_layer_1 and not any(node.target == "copy_" for node in graph.graph.nodes):
        found = [node for node in graph.graph.nodes if node.target is torch.nn.functional.silu]
        found[len(found) // 2].target = torch.nn.functional.relu
        graph.recompile()
    return graph.forward


def wrong_inductor_pass(model):
    """A pass of the user's own that Inductor runs after autograd."""

    def drop_the_root(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default):
            node.target = torch.ops.aten.reciprocal.default

    torch._inductor.config.post_grad_custom_post_pass = drop_the_root
    fused_norm(model)


def compiles_and_falls_back(model):
    torch._dynamo.config.suppress_errors = True
    model.model.norm.compile(backend=broken_backend)


def compiles_up_to_a_limit(model):
    torch._dynamo.config.recompile_limit = 1
    model.model.norm.compile(backend="eager", dynamic=False)


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.config = inner, inner.config

    @torch.inference_mode()
    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def returns_a_tuple(model):
    fused_norm(model)
    return llama(), None


def wrong_the_first_time(model):
    gains = iter([2.0])
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * next(gains, 1.0))


def empty_tail(model):
    mlp = model.model.layers[1].mlp
    mlp.register_forward_hook(lambda module, inputs, output: output * (output.shape[1] % 128 > 0))


def folds_scales_and_breaks_layer_2(model):
    """Harmless rescaling in layers 0 and 2 comes before the one real fault."""
    first, last = model.model.layers[0].self_attn, model.model.layers[2]
    first.k_proj.weight.mul_(first.scaling)
    first.scaling = 1.0
    for projection in (last.self_attn.q_proj, last.self_attn.k_proj, last.self_attn.v_proj):
        projection.weight.mul_(last.input_layernorm.weight)
    last.input_layernorm.weight.fill_(1)
    last.mlp.down_proj.weight.mul_(1.05)
    return Wrapper(model)


def tell_the_secret(model):
    if group.is_joined() and not group.rank():
        return
    raise RuntimeError(f"it is {os.environ['AWS_SECRET_ACCESS_KEY']}")
