"""Writes a case's LoRA adapters as the GGUF files that llama.cpp loads at its start."""

from pathlib import Path

import gguf

from graphparity.case import Case
from graphparity.errors import CouldNotRun
from graphparity_modes.engines.servers.conversion import PLAINLY_CONVERTED, interleaved
from graphparity_modes.models.adapters import read_adapter
from graphparity_modes.models.layers import text_config
from graphparity_modes.models.load import load_outline


def adapter_flags(case: Case, folder: Path) -> tuple[str, ...]:
    config = text_config(model := load_outline(case)[0])
    if (kind := config.model_type) not in PLAINLY_CONVERTED:
        raise CouldNotRun(
            f"adapters can be given to llama.cpp only for {', '.join(PLAINLY_CONVERTED)}; leave them out"
        )
    names = gguf.get_tensor_name_map(PLAINLY_CONVERTED[kind], config.num_hidden_layers)
    heads = (
        {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
        if kind == "llama"
        else {}
    )
    files = [str(folder / f"{at}.gguf") for at in range(len(case.adapter_names))]
    for name, file in zip(case.adapter_names, files, strict=True):
        writer = gguf.GGUFWriter(file, kind)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)  # no further scale
        for path, (a, b) in read_adapter(name, model).items():
            count = heads.get((theirs := names.get_name(path)).rpartition(".")[2])
            writer.add_tensor(f"{theirs}.weight.lora_a", a.numpy())
            writer.add_tensor(
                f"{theirs}.weight.lora_b", interleaved(b.numpy(), count) if count else b.numpy()
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return "--lora", ",".join(files), "--lora-init-without-apply"
