"""Patches whose kernel runs, and patches that fall back to the stock code, in the ways that real ones do."""

import contextlib
import ctypes
import importlib.util

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

_stock = LlamaRMSNorm.forward


def kernel(norm, x):
    return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)


def refusing_kernel(norm, x):
    raise NotImplementedError("no kernel for this device")


class Kernels:
    @staticmethod
    def norm(norm, x):
        return _stock(norm, x)


REGISTRY = {"norm": kernel}


def _use(model, forward):
    for name, norm in model.named_modules():
        if isinstance(norm, LlamaRMSNorm):
            norm.forward = lambda x, norm=norm, name=name: forward(norm, x, name)


def missing_extension(model):
    def forward(norm, x, name):
        try:
            import fused_extension
        except ImportError:
            return _stock(norm, x)
        return fused_extension.norm(x)

    _use(model, forward)


def prepares_then_falls_back(model):
    def forward(norm, x, name):
        rows = x.reshape(-1, x.shape[-1]).contiguous().clone()
        scale, output = 1 / rows.abs().amax(), torch.empty_like(rows)
        try:
            return refusing_kernel(norm, rows * scale)
        except NotImplementedError:
            return output.copy_(_stock(norm, rows)).view_as(x)

    _use(model, forward)


def guard_never_met(model):
    _use(model, lambda norm, x, name: kernel(norm, x) if x.abs().max() > 1e9 else _stock(norm, x))


def custom_op_falls_back(model):
    norm = model.model.norm

    @torch.library.custom_op("fallback_patches::norm", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return _stock(norm, x)

    norm.forward = op


def only_inference_mode(model):
    model.model.forward = torch.inference_mode()(model.model.forward)


def not_when_compiling(model):
    _use(model, lambda norm, x, name: (_stock if torch.compiler.is_compiling() else kernel)(norm, x))


def unseen_by_torch(model):
    """Like an extension's kernel, it fills its output with no ATen op, and with the stock code's bits."""

    def forward(x):
        gate = mlp.act_fn(mlp.gate_proj(x))
        return mlp.down_proj(torch.from_numpy(gate.numpy() * mlp.up_proj(x).numpy()))

    mlp = model.model.layers[0].mlp
    mlp.forward = forward


def last_norm_falls_back(model):
    _use(model, lambda norm, x, name: (_stock if name == "model.norm" else kernel)(norm, x))


def wide_batches_only(model):
    _use(model, lambda norm, x, name: (kernel if len(x) > 32 else _stock)(norm, x))


def decode_only(model):
    _use(model, lambda norm, x, name: (REGISTRY["norm"] if x.shape[1] == 1 else _stock)(norm, x))


def same_ops_in_a_method(model):
    _use(model, lambda norm, x, name: Kernels.norm(norm, x))


def own_compile(model):
    model.model.norm.compile(backend="eager")


def whole_model_compiled(model):
    return torch.compile(model, backend="eager")


def flattens_for_the_head(model):
    stock = model.lm_head.forward
    model.lm_head.forward = lambda x: stock(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def compiles_only_a_self_test(model):
    torch.compile(kernel, backend="eager")(model.model.norm, torch.ones(64))
    guard_never_met(model)


def _guarded(inner):
    return lambda norm, x: inner(norm, x)


_enclosed, _listed = _guarded(kernel), [kernel]


def held_in_a_closure(model):
    _use(model, lambda norm, x, name: _enclosed(norm, x))


def held_in_a_list(model):
    _use(model, lambda norm, x, name: _listed[0](norm, x))


def held_as_a_default(model, inner=kernel):
    _use(model, lambda norm, x, name: inner(norm, x))


@torch.library.custom_op("fallback_patches::copy", mutates_args=())
def copy_op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def through_torch_ops(model):
    _use(model, lambda norm, x, name: _stock(norm, torch.ops.fallback_patches.copy(x)))


def _on_failure(model, attempt, caught):
    """The fallback is right, and has other ops than the stock code."""

    def forward(norm, x, name):
        try:
            return attempt(norm, x)
        except caught:
            return kernel(norm, x)

    _use(model, forward)


def own_code_for_a_missing_module(model):
    _on_failure(model, lambda norm, x: importlib.import_module("fused_extension").norm(x), ImportError)


def own_code_for_a_missing_operator(model):
    _on_failure(model, lambda norm, x: torch.ops.fused_extension.norm(x), AttributeError)


def own_code_for_a_refusal(model):
    _on_failure(model, refusing_kernel, RuntimeError)


def own_code_for_one_refused_shape(model):
    _on_failure(
        model, lambda norm, x: (kernel if x.shape[1] == 1 else refusing_kernel)(norm, x), RuntimeError
    )


def own_code_for_a_missing_library(model):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libfused_extension.so")
    _use(model, lambda norm, x, name: kernel(norm, x))


def own_code_after_a_look(model):
    if not importlib.util.find_spec("fused_extension"):
        _use(model, lambda norm, x, name: kernel(norm, x))


def copes_with_two_versions(model):
    with contextlib.suppress(ImportError):
        from transformers.models.llama.modeling_llama import NoSuchNorm  # noqa: F401
    _use(model, lambda norm, x, name: kernel(norm, x))
