"""ONNX Runtime with its KV cache, as an engine: graphparity check MODEL --mode 'port("onnx_port:Engine")'"""

import io

import numpy as np
import onnxruntime
import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Step(torch.nn.Module):
    """One request's new tokens. Its cache is [layers, keys and values, 1, heads, positions, head size]."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, positions, mask, past):
        cache = DynamicCache()
        for number in range(self.model.config.num_hidden_layers):
            cache.update(past[number, 0], past[number, 1], number)
        logits = self.model(tokens, mask, positions, cache, logits_to_keep=1).logits
        return logits[0, -1], torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])


class Engine:
    def __init__(self, model, dtype, device):
        if (dtype, device) != ("float32", "cpu"):
            raise NotImplementedError("this example exports float32 for a CPU")
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        config, self.running = loaded.config, {}
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.empty = np.zeros(
            (config.num_hidden_layers, 2, 1, config.num_key_value_heads, 0, size), np.float32
        )
        self.window = getattr(config, "sliding_window", None) or config.max_position_embeddings
        example = self.inputs([1, 2, 3], np.zeros((*self.empty.shape[:4], 2, size), np.float32))
        varying = {"tokens": [1], "positions": [1], "mask": [2, 3], "past": [4]}
        torch.onnx.export(
            Step(loaded),
            tuple(map(torch.from_numpy, example.values())),
            exported := io.BytesIO(),
            input_names=list(example),
            dynamic_axes=varying,
            dynamo=False,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(exported.getvalue(), options)

    def inputs(self, tokens, past):
        keys = np.arange(past.shape[4] + len(tokens))
        behind = keys[-len(tokens) :, None] - keys
        mask = np.where((behind >= 0) & (behind < self.window), 0, -1e30).astype(np.float32)
        return {
            "tokens": np.array([tokens]),
            "positions": keys[None, -len(tokens) :],
            "mask": mask[None, None],
            "past": past,
        }

    def add(self, request):
        self.running[request.id] = {"next": request.prompt, "past": self.empty, "left": request.steps}

    def step(self):
        advanced = []
        for id_, state in list(self.running.items()):
            logits, state["past"] = self.session.run(None, self.inputs(state["next"], state["past"]))
            state["next"], state["left"] = [int(logits.argmax())], state["left"] - 1
            advanced.append((id_, state["next"][0], logits))
            if not state["left"]:
                del self.running[id_]
        return advanced

    def feed(self, id_, token):
        self.running[id_]["next"] = [token]
