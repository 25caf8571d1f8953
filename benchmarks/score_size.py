"""What `score` spends beside its forward passes, on a Llama with SmolLM2-135M's layers and 128,000 tokens.

python benchmarks/score_size.py
"""

import time

import numpy as np
import torch
import transformers

from graphparity.base.sampling import Sampling
from graphparity.stats.reading import bounds

TOKENS, AT_ONCE = 256, 32
torch.set_grad_enabled(False)
config = transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M", vocab_size=128_000)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
ids = torch.randint(128_000, (1, TOKENS))
model(ids[:, :8])
started = time.perf_counter()
logits = model(ids).logits[0]
forward = time.perf_counter() - started
# A trained model's nucleus is small. Random weights spread it over the whole vocabulary.
for label, scale in (("peaked", 5 / logits.std()), ("flat", 1.0)):
    for sampling in (Sampling(), Sampling(0.8, top_p=0.9)):
        pieces, started = (logits * scale).split(AT_ONCE), time.perf_counter()
        for piece in pieces:
            bounds(piece.double(), np.zeros(len(piece), int), sampling)
        ratio = 1 + (time.perf_counter() - started) / forward
        print(f"{label} logits, {sampling}: {ratio:.2f} times the forward pass")
