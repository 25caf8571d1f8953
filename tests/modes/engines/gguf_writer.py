"""Writes a Llama-architecture checkpoint with a byte-level BPE tokenizer, such as SmolLM2, as an f32 GGUF."""

import json
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def write_gguf(model: str, target: Path) -> Path:
    config = json.loads(_file(model, "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, model, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weight in _weights(_file(model, "model.safetensors")):
        if count := heads.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other; llama.cpp, neighbouring pairs.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def write_shallow(model: str, layers: int, folder: Path) -> Path:
    """The checkpoint with its first layers alone."""
    from safetensors.torch import load_file, save_file

    weights = load_file(_file(model, "model.safetensors"))
    kept = {n: x for n, x in weights.items() if ".layers." not in n or int(n.split(".")[2]) < layers}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(_file(model, "config.json").read_text()) | {"num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(_file(model, name), folder)
    return folder


def _file(model, name):
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def _add_tokenizer(writer, model, config):
    tokenizer = json.loads(_file(model, "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _weights(path):
    """numpy has no bfloat16, which is the upper half of a float32; this spares the tests importing torch."""
    raw = np.memmap(path, mode="r")
    start = 8 + int(raw[:8].view("<u8")[0])
    for name, entry in json.loads(bytes(raw[8:start])).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            halves = raw[start:][slice(*entry["data_offsets"])].view("<u2")
            yield name, (np.array(halves, dtype=np.uint32) << 16).view(np.float32).reshape(entry["shape"])


if __name__ == "__main__":
    write_gguf(sys.argv[1], Path(sys.argv[2]))
