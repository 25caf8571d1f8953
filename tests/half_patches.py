"""Patches that only half precision shows to be wrong, and right ones that move work between modules."""

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama import modeling_llama


def _middle(model):
    return model.model.layers[len(model.model.layers) // 2]


def _change_output(module, change):
    module.register_forward_hook(lambda module, inputs, output: change(output))


def _fuse(mlp, change=lambda output: output):
    merged, down = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight

    def forward(hidden):
        gate, up = functional.linear(hidden, merged).chunk(2, -1)
        return change(functional.linear(gate * gate.sigmoid() * up, down))

    mlp.forward = forward


# Faults


def attention_scale(model):
    _middle(model).self_attn.scaling *= 1.02


def mlp_too_large(model):
    _change_output(_middle(model).mlp, lambda output: output * 1.02)


def attention_too_small(model):
    _change_output(_middle(model).self_attn, lambda output: (output[0] * 0.98, *output[1:]))


def fused_mlp_a_little_large(model):
    _fuse(_middle(model).mlp, lambda output: output * 1.01)


def wrong_in_decode(model):
    _change_output(_middle(model).mlp.up_proj, lambda output: output * (1.02 if output.shape[1] == 1 else 1))


def wrong_at_one_token(model):
    def change(output):
        output[-1, 2:3] *= 1.05
        return output

    _change_output(_middle(model).mlp.down_proj, change)


def wrong_in_one_column(model):
    _middle(model).mlp.up_proj.weight[-1] *= 1.04


def wrong_in_one_head(model):
    attention = _middle(model).self_attn
    attention.q_proj.weight[: attention.head_dim] *= 1.03


def wrong_with_many_keys(model):
    def attend(module, query, key, value, mask, scaling=None, **_):
        scale = scaling * (1.1 if key.shape[2] > 512 else 1)
        output = functional.scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None

    _use_attention(model, attend)


def every_norm_too_large(model):
    """Changes the class, so a copy of the model in the same process would be wrong too."""
    stock = modeling_llama.LlamaRMSNorm.forward
    modeling_llama.LlamaRMSNorm.forward = lambda norm, hidden: stock(norm, hidden) * 1.01


def rotary_frequencies_rounded(model):
    """The frequencies are rounded to the model's dtype, so error grows with position (sglang-jax#1472)."""
    rotary = model.model.rotary_emb

    def forward(x, position_ids):
        half = position_ids[..., None].float() * rotary.inv_freq.to(x.dtype).float()
        angles = torch.cat([half, half], -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    rotary.forward = forward


def norm_drops_a_column(model):
    """One norm's half-precision kernel leaves its last column out of the sum."""
    norm = model.model.layers[1].post_attention_layernorm

    def forward(x):
        wide = x.float()
        summed = wide if x.dtype is torch.float32 else wide[..., :-1]
        mean = summed.square().sum(-1, keepdim=True) / x.shape[-1]
        return (norm.weight.float() * wide / (mean + norm.variance_epsilon).sqrt()).to(x.dtype)

    norm.forward = forward


def many_experts_model():
    """A factory: 8 of 64 experts, with a float32 routing bias near 7."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "moe_intermediate_size": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
    heads |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
    experts = {"n_routed_experts": 64, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    config = AutoConfig.for_model("deepseek_v3", first_k_dense_replace=0, **sizes, **heads, **experts)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=1.3 * weight.shape[-1] ** -0.5)
    for router in _routers(model):
        bias = router.e_score_correction_bias.uniform_(6.817, 7.063)
        router.register_buffer("e_score_correction_bias", bias, persistent=False)  # so that no cast rounds it
    return model


def routing_bias_rounded(model):
    """The bias is rounded to the model's dtype, so other experts are chosen (sglang#37133)."""
    _route(model, lambda x, weight: x.float() @ weight.float().T, lambda bias, x: bias.to(x.dtype))


def _routers(model):
    return [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]


def _route(model, score, cast):
    for router in _routers(model):

        def forward(x, router=router):
            scores = score(x.flatten(0, -2), router.weight)
            chosen = (scores.sigmoid() + cast(router.e_score_correction_bias, x)).topk(8).indices
            share = scores.sigmoid().gather(1, chosen)
            return scores, share / share.sum(-1, keepdim=True) * router.routed_scaling_factor, chosen

        router.forward = forward


def folds_norms_and_breaks_an_mlp(model):
    norms_folded(model)
    _middle(model).mlp.down_proj.weight.mul_(1.02)


def cannot_be_watched(model):
    """Right, but it refuses to run under a hook."""
    mlp = _middle(model).mlp
    _fuse(mlp)
    fused = mlp.forward

    def forward(hidden):
        if any(hook.__module__.endswith("boundary") for hook in mlp._forward_pre_hooks.values()):
            raise RuntimeError("hooks are not supported")
        return fused(hidden)

    mlp.forward = forward


# Right rewrites


def _use_attention(model, attend):
    AttentionInterface.register("half", attend)
    AttentionMaskInterface.register("half", eager_mask)
    model.set_attn_implementation("half")


def router_in_half_precision(model):
    """Near-tied experts swap."""
    _route(model, lambda x, weight: (x @ weight.to(x).T).float(), lambda bias, x: bias)


def mlps_fused(model):
    for layer in model.model.layers:
        _fuse(layer.mlp)


def scale_folded(model):
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.mul_(0.3)
        layer.self_attn.scaling /= 0.3


def small_scale_moved(model):
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.mul_(1.02)
        layer.self_attn.o_proj.weight.div_(1.02)


def norms_folded(model):
    def fold(norm, *linears):
        for linear in linears:
            linear.weight = torch.nn.Parameter(linear.weight * norm.weight, requires_grad=False)
        norm.weight.fill_(1)

    for layer in model.model.layers:
        fold(layer.input_layernorm, layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj)
        fold(layer.post_attention_layernorm, layer.mlp.gate_proj, layer.mlp.up_proj)
    fold(model.model.norm, model.lm_head)


def rotary_interleaved(model):
    size = model.model.layers[0].self_attn.head_dim
    order = torch.arange(size).view(2, -1).T.flatten()
    for layer in model.model.layers:
        for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            linear.weight.copy_(linear.weight.unflatten(0, (-1, size))[:, order].flatten(0, 1))
    _change_output(model.model.rotary_emb, lambda tables: tuple(table[..., order] for table in tables))
    modeling_llama.rotate_half = lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def add_and_norm_fused(model):
    """Each layer hands on its branch and its residual apart, and the next norm adds them in place."""

    def add_first(norm):
        stock = norm.forward

        def forward(hidden, residual=None):
            residual = hidden.clone() if residual is None else residual.add_(hidden)
            return stock(residual), residual

        norm.forward = forward

    for layer in model.model.layers:

        def forward(carried, layer=layer, **others):
            hidden, residual = layer.input_layernorm(*(carried if type(carried) is tuple else (carried,)))
            hidden, residual = layer.post_attention_layernorm(layer.self_attn(hidden, **others)[0], residual)
            return layer.mlp(hidden), residual

        add_first(layer.input_layernorm)
        add_first(layer.post_attention_layernorm)
        layer.forward = forward
    last = model.model.norm.forward
    model.model.norm.forward = lambda carried: last(carried[0] + carried[1])


def activation_in_place(model):
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.SiLU(inplace=True)
        _change_output(layer.mlp.act_fn, lambda output: output.mul_(2))
        layer.mlp.up_proj.weight.mul_(0.5)


def logits_shifted(model):
    """No later module undoes this, yet it changes no probability."""
    _change_output(model.lm_head, lambda logits: logits.float() - logits.float().amax(-1, keepdim=True))


def key_bias_dropped(model):
    """For OPT. A softmax ignores what is added to every key."""
    for layer in model.model.decoder.layers:
        layer.self_attn.k_proj.bias = None


class _Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.config = inner, getattr(inner, "config", None)

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def all_wrapped(model):
    mlps_fused(model)
    model.model.layers = torch.nn.ModuleList(map(_Wrapper, model.model.layers))
    return _Wrapper(model)
