"""The bugs of docs/bugs.md, in plain transformers and PEFT: `python examples/bugs.py [NAME...]`.

Each gives its largest error in a log-probability, beside that of a control in which the trigger is absent.
"""

import sys
import tempfile

import torch
import transformers

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "eos_token_id": None, "pad_token_id": 0}
PROMPT = [5 + 7 * place % 11 for place in range(29)]


def build(model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():  # with the usual small weights, attention would barely matter
        if weight.ndim > 1:
            weight.data = torch.randn_like(weight) / weight.shape[-1] ** 0.5
    return model


def generate(model, prompt, steps=8, **options):
    """The output, and how far it is from plain forward passes with no cache."""
    options |= {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    plain = model(output.sequences[:, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
    return output, float((torch.cat(output.logits).log_softmax(-1) - plain.log_softmax(-1)).abs().max())


def on_used_cache(model, reset=False, **options):
    first, control = generate(model, PROMPT[:5], **options)
    keyword = next(name for name in ("cache", "past_key_values", "cache_params") if name in first)
    if reset:
        first[keyword].reset()
    prompt = PROMPT[::-1] if reset else first.sequences[0].tolist() + PROMPT
    return control, generate(model, prompt, **{keyword: first[keyword]}, **options)[1]


def with_option(model, steps=8, **options):
    return generate(model, PROMPT, steps)[1], generate(model, PROMPT, steps, **options)[1]


def past_window():
    model = build("moshi", sliding_window=32, ffn_dim=128)
    return generate(model, PROMPT, 2)[1], generate(model, PROMPT, 12)[1]


def positions_from_zero():
    model = build("roberta", is_decoder=True)
    own = torch.arange(1, len(PROMPT) + 1)[None]
    return generate(model, PROMPT, 1, position_ids=own)[1], generate(model, PROMPT, 1)[1]


def penalised_padding():
    model, prompt = build("llama"), PROMPT[:4]
    padding = int(model(torch.tensor([prompt])).logits[0, -1].argmax())

    def scores(count):
        ids, mask = torch.tensor([[padding] * count + prompt]), torch.tensor([[0] * count + [1] * 4])
        options = {"repetition_penalty": 1.5, "output_scores": True, "return_dict_in_generate": True}
        return model.generate(ids, attention_mask=mask, max_new_tokens=1, **options).scores[0]

    return 0.0, float((scores(2) - scores(0)).abs().max())


def second_adapter():
    import peft

    def model():
        sizes = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1}
        return build("deepseek_v3", first_k_dense_replace=1, topk_group=1, **sizes)

    names = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")] + ["o_proj"]
    trained = peft.get_peft_model(model(), peft.LoraConfig(target_modules=names, init_lora_weights=False))
    ids = torch.tensor([PROMPT])
    with tempfile.TemporaryDirectory() as folder:
        trained.save_pretrained(folder)
        loaded = peft.PeftModel.from_pretrained(model(), folder, "first").eval()
        loaded.load_adapter(folder, "second")
    errors = (loaded(ids, adapter_names=[name]).logits - trained(ids).logits for name in ("first", "second"))
    return [float(error.abs().max()) for error in errors]


NEO = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "num_heads": 4, "window_size": 32}
BUGS = {
    "speculation": lambda: on_used_cache(build("llama"), prompt_lookup_num_tokens=3),
    "mamba-state": lambda: on_used_cache(build("mamba")),
    "mamba-lookup": lambda: with_option(build("mamba"), 32, prompt_lookup_num_tokens=3),
    "neo-static": lambda: with_option(
        build("gpt_neo", **NEO), cache_implementation="static", disable_compile=True
    ),
    "minimax-reset": lambda: on_used_cache(build("minimax", head_dim=16, block_size=16), reset=True),
    "moshi-window": past_window,
    "roberta-positions": positions_from_zero,
    "second-adapter": second_adapter,
    "chunked-turn": lambda: on_used_cache(build("llama"), prefill_chunk_size=8),
    "reset": lambda: on_used_cache(build("llama"), reset=True),
    "penalised-padding": penalised_padding,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    for name in sys.argv[1:] or BUGS:
        control, error = BUGS[name]()
        state = "WRONG" if control < 1e-3 < error else "right" if max(control, error) < 1e-3 else "unclear"
        print(f"{state:<8}{name}: {error:.2g}, and {control:.2g} in the control")
