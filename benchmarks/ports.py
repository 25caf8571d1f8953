"""Slips and healthy checks in real runtimes. It needs litgpt too, and is run from this folder.

    python ports.py slips       each kind of slip in float32: is it caught, and is it named?
    python ports.py smallest    the smallest of each size of slip that is caught in bfloat16 and int8
    python ports.py healthy --seeds 200

A slip is written into a copy of the checkpoint, which the runtime then converts.
What is in the log is not run again.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

import torch

from graphparity import SHORT_PROMPTS, check
from graphparity.base.words import silent
from graphparity.explain.slip import name_slip
from graphparity_modes.models.hub import as_transformers
from graphparity_modes.models.tiny import build_tiny

RUNTIMES = {  # the factory, the check's dtype, and the precision that the port declares
    "ONNX Runtime": ("onnxruntime", "float32", None),
    "CTranslate2": ("ctranslate2", "float32", None),
    "litgpt": ("litgpt", "float32", None),
    "litgpt bfloat16": ("litgpt", "bfloat16", None),
    "CTranslate2 int8": ("ctranslate2_int8", "float32", "int8"),
}


def change(model, ending, edit):
    for name, weight in model.named_parameters():
        if any(part in name for part in ending.split()):
            weight.data = edit(weight.data)


def scaled(ending):
    return lambda model, factor: change(model, ending, lambda weight: weight * factor)


def rope(**changed):
    return lambda model, x: model.config.rope_parameters.update(
        {k: v(model.config.rope_parameters, x) for k, v in changed.items()}
    )


def pairs_for_halves(model, _):
    size = model.config.hidden_size // model.config.num_attention_heads
    change(
        model,
        "q_proj k_proj",
        lambda weight: weight.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2),
    )


def tiled_heads(model, _):
    config = model.config
    heads = torch.arange(config.hidden_size).view(
        -1, config.num_key_value_heads, config.hidden_size // config.num_attention_heads
    )
    order = heads.transpose(0, 1).flatten()
    change(model, "q_proj", lambda weight: weight[order])
    change(model, "o_proj", lambda weight: weight[:, order])


def setting(name, value):
    return lambda model, x: setattr(model.config, name, value(getattr(model.config, name), x))


# Each one's architecture, its edit, its size if it has one, and words that its name must hold.
SLIPS = {
    "RoPE base": ("llama", rope(rope_theta=lambda own, x: own["rope_theta"] * x), 0.9, "rope_theta=9000;"),
    "RoPE scaling": (
        "llama",
        rope(rope_type=lambda *_: "linear", factor=lambda _, x: x),
        2.0,
        "positions divided by 2;",
    ),
    "norm epsilon": ("llama", setting("rms_norm_eps", lambda own, x: own * x), 100.0, "norm epsilon of"),
    "attention scale": ("llama", scaled("q_proj"), 1.1, "attention scale multiplied by 1.1;"),
    "embedding scale": ("llama", scaled("embed_tokens"), 1.1, "embeddings multiplied by 1.1;"),
    "logits' scale": ("llama", scaled("lm_head"), 1.1, "logits multiplied by 1.1;"),
    "RoPE layout": ("llama", pairs_for_halves, None, "RoPE on neighbouring pairs"),
    "norm offset": (
        "llama",
        lambda model, _: change(model, "norm", lambda weight: weight + 1),
        None,
        "+1 added",
    ),
    "activation": (
        "llama",
        setting("hidden_act", lambda *_: "gelu_pytorch_tanh"),
        None,
        "activation gelu_pytorch_tanh",
    ),
    "head grouping": ("llama", tiled_heads, None, "heads tiled"),
    "tied embeddings": (
        "llama",
        lambda model, _: change(model, "lm_head", lambda _: model.model.embed_tokens.weight.data.clone()),
        None,
        "head tied",
    ),
    "missing bias": ("qwen2", lambda model, _: change(model, "bias", torch.zeros_like), None, "no bias in"),
    "window": ("mistral", setting("sliding_window", lambda *_: 8), None, "window of 8;"),
}
SIZES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0, 1000.0)


def saved(folder, architecture, seed, edit=None, size=None):
    model = build_tiny(f"tiny:{architecture},seed={seed}")
    if edit:
        edit(model, size)
    model.save_pretrained(folder)
    # Qwen2's tokenizer class adds an end of text as it loads.
    as_transformers(model.config.vocab_size - (architecture == "qwen2")).save_pretrained(folder)
    return str(folder)


def checked(runtime, model, ported, **options):
    factory, dtype, precision = RUNTIMES[runtime]
    mode = f"port('port_runtimes:{factory}', precision={precision!r}, env={ {'PORTED_DIR': ported}!r})"
    return check(model, mode, dtype=dtype, twin=False, **options or {"effort": "quick"}).checks[0]


def slips(folder, arguments):
    def trial(runtime, name):
        architecture, edit, size, words = SLIPS[name]
        model, ported = (
            saved(folder / architecture, architecture, 0),
            saved(folder / name, architecture, 0, edit, size),
        )
        if not (found := checked(runtime, model, ported)).findings:
            is_seeded = checked(
                runtime, ported, ported
            ).ok  # or else the runtime's converter drops the setting, or fails
            return f"{'missed' if found.ok else 'unverified'}" if is_seeded else "it could not be seeded"
        return "named" if words in (said := name_slip(found, found.case, silent)) else f"caught, and {said}"

    return {(runtime, name): trial for runtime in list(RUNTIMES)[:3] for name in SLIPS}


def smallest(folder, arguments):
    def trial(runtime, name):
        architecture, edit, _, _ = SLIPS[name]
        model, low, high = saved(folder / architecture, architecture, 0), -1, len(SIZES)
        while high - low > 1:
            middle = (low + high) // 2
            ported = saved(folder / name, architecture, 0, edit, 1 + SIZES[middle])
            low, high = (low, middle) if checked(runtime, model, ported).findings else (middle, high)
        return f"{SIZES[high]:.1%}" if high < len(SIZES) else "none"

    return {(runtime, name): trial for runtime in list(RUNTIMES)[3:] for name in SLIPS if SLIPS[name][2]}


def healthy(folder, arguments):
    def trial(runtime, seed):
        draw = random.Random(seed)
        model = saved(folder / "model", draw.choice(["llama", "qwen2"]), seed)
        own = {"prompts": draw.sample(SHORT_PROMPTS, draw.randint(2, 8)), "steps": draw.choice([3, 8, 16])}
        found = checked(
            runtime, model, model, seed=seed, **own if draw.random() < 0.75 else {"effort": "quick"}
        )
        return [str(found.verdict), found.tally.margin]

    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    return {(list(RUNTIMES)[seed % len(RUNTIMES)], seed): trial for seed in seeds}


def main():
    sweeps = {sweep.__name__: sweep for sweep in (slips, smallest, healthy)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", choices=sweeps)
    parser.add_argument("--first-seed", type=int, default=8000)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--log", type=Path, default=Path("ports.jsonl"))
    arguments = parser.parse_args()
    lines = map(json.loads, arguments.log.read_text().splitlines() if arguments.log.exists() else ())
    done = {(runtime, key): outcome for sweep, runtime, key, outcome in lines if sweep == arguments.sweep}
    with tempfile.TemporaryDirectory() as folder:
        for key, trial in sweeps[arguments.sweep](Path(folder), arguments).items():
            if key not in done:
                done[key] = trial(*key)
                with arguments.log.open("a") as log:
                    print(json.dumps([arguments.sweep, *key, done[key]]), file=log)
    for runtime in dict.fromkeys(runtime for runtime, _ in done):
        own = {key: outcome for (name, key), outcome in done.items() if name == runtime}
        if arguments.sweep == "healthy":
            verdicts, margins = zip(*own.values(), strict=True)
            own = dict(Counter(verdicts), worst_margin=round(max(margins), 2))
        print(runtime, *(f"  {key}: {outcome}" for key, outcome in own.items()), sep="\n")


if __name__ == "__main__":
    main()
