"""What a real `llama-server` cannot be made to do on demand."""

from types import SimpleNamespace

import pytest

from graphparity_modes.engines.driving import Ask
from graphparity_modes.engines.servers.dialect import Served
from graphparity_modes.engines.servers.llamacpp import LlamaCppDialect


class Forgetful:
    """A server that ends its text at once, and keeps no prompt in its cache."""

    def json(self, path, body=None):
        if path != "/completion":
            return {"tokens": [1]}
        entry = {"id": 0, "logprob": -0.1, "top_logprobs": [{"id": 2, "logprob": -3.0}]}
        timings = {"prompt_n": len(body["prompt"])}
        return {"tokens": [0], "completion_probabilities": [entry], "timings": timings, "id_slot": 0}

    def optional(self, path):
        return None

    def metrics(self):
        return None

    def together(self, function, items):
        return list(map(function, items))


def dialect(command=(), log=""):
    card = {"meta": {"size": 4, "n_params": 1}}
    return LlamaCppDialect(
        Served(SimpleNamespace(variant=None, role="reference"), Forgetful(), card, command, lambda: log)
    )


def test_steps_that_ran_as_prefills_do_not_prove_decode():
    server = dialect()
    assert len(server.complete([Ask((5, 6), 4)], 2)[0].tokens) == 4
    assert server.account().doubts == ["3 decode steps ran as prefills: its cache kept no prompt"]


def test_flash_attention_that_was_asked_for_and_left_off_is_a_doubt():
    command = ("llama-server", "-fa", "on")
    assert not dialect(command, "llama_context: flash_attn    = enabled").account().doubts
    assert (
        "says that it is off"
        in dialect(command, "llama_context: flash_attn    = disabled").account().doubts[0]
    )


@pytest.mark.parametrize(
    ("line", "is_on"),
    [
        ("Flash Attention was auto, set to enabled", True),
        ("resolve_fused_ops: Flash Attention enabled", True),
        ("resolve_fused_ops: Flash Attention not supported, set to disabled", False),
        ("nothing of attention", None),
    ],
)
def test_automatic_flash_attention_is_read_in_each_wording_and_the_layers_apart_from_it(line, is_on):
    log = f"offloaded 31/31 layers to GPU\nn_ctx = 512\nflash_attn    = auto\n{line}\n"
    features = dialect(log=log).account().features
    assert (features.get("flash attention"), features["layers on the GPU"]) == (is_on, "31/31")
