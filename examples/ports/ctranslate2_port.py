"""CTranslate2 as a function: graphparity check MODEL --mode 'port("ctranslate2_port:load")'"""

import json
import os
import tempfile
from functools import partial
from pathlib import Path

# On an AMD CPU with AVX2 alone, its default int8 matmul is 20 times as far off as MKL's, and fails.
os.environ.setdefault("CT2_USE_MKL", "1")

import ctranslate2
import numpy as np


def load(model, dtype, device, quantization=None):
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        config = Path(folder, "config.json")  # it needs these three named, and a miniature has none
        named = {name: value for name, value in json.loads(config.read_text()).items() if value is not None}
        config.write_text(json.dumps(dict.fromkeys(("bos_token", "eos_token", "unk_token"), "a") | named))
        generator = ctranslate2.Generator(folder, device, compute_type=quantization or dtype)
    return lambda tokens: np.array(generator.forward_batch([tokens]).to_device(ctranslate2.Device.cpu))


int8 = partial(load, quantization="int8")  # check it with precision="int8"
