"""A server that speaks only OpenAI's completions, with tokens as text."""

import pytest
import torch

from checking import reasons, small_check
from engine_toy import Toy, serving
from graphparity import SHORT_PROMPTS, UsageError

FEW = {"prompts": SHORT_PROMPTS[:4], "steps": 12}
END = ord("e")  # often written, so that answers end early


def ascii_llama(folder):
    """It mostly writes characters of one byte, whose text names their token."""
    from graphparity_modes.models.hub import as_transformers
    from graphparity_modes.models.tiny import build_tiny

    model = build_tiny("tiny:llama,layers=1")
    model.lm_head.weight.data[132:] = 0
    model.save_pretrained(folder)
    tokenizer = as_transformers(model.config.vocab_size)
    tokenizer.eos_token = chr(END)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


class PlainServer(Toy):
    def __init__(self, folder, decode_gain, most=100):
        super().__init__("someone")
        (self.model, self.tokenizer), self.gain = ascii_llama(folder), decode_gain
        self.most, self.card = most, {"id": str(folder), "owned_by": "someone"}

    def _generation(self, body):
        if (
            body.keys() != {"model", "prompt", "max_tokens", "temperature", "logprobs"}
            or body["logprobs"] > 5
        ):
            return 400, {"error": {"message": "that is not in the API"}}
        tokens, texts, tops = list(body["prompt"]), [], []
        while len(texts) < min(body["max_tokens"], self.most) and not (texts and tokens[-1] == END):
            with torch.no_grad():
                logits = self.model(torch.tensor([tokens])).logits[0, -1] * (self.gain if texts else 1)
            top = logits.log_softmax(-1).topk(body["logprobs"])
            names = [self.tokenizer.decode([token]) for token in top.indices.tolist()]
            tokens, texts = [*tokens, int(top.indices[0])], [*texts, names[0]]
            tops.append(dict(zip(names, top.values.tolist(), strict=True)))
        return 200, {
            "choices": [{"text": "".join(texts), "logprobs": {"tokens": texts, "top_logprobs": tops}}]
        }


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "pass"), (1.01, "mismatch")])
def test_texts_are_mapped_back_and_ambiguous_steps_are_left_out(gain, verdict, tmp_path):
    with serving(PlainServer(tmp_path, gain)) as server:
        result = small_check(f'server("{server.url}", precision="float32")', str(tmp_path), **FEW)
    (found,) = result.checks
    left_out = found.evidence["server"]["left_out"]
    assert (found.verdict, found.tally.steps + left_out) == (verdict, 48) and left_out, result


def test_a_server_that_does_not_show_its_precision_is_asked_for_that_and_not_for_a_number(tmp_path):
    with (
        serving(PlainServer(tmp_path, 1)) as server,
        pytest.raises(UsageError, match='add precision="bfloat16"'),
    ):
        small_check(f'server("{server.url}")', str(tmp_path), **FEW)


def test_a_server_that_ends_its_answers_for_no_reason_does_not_pass(tmp_path):
    with serving(PlainServer(tmp_path, 1, most=3)) as server:
        result = small_check(f'server("{server.url}", precision="float32")', str(tmp_path), **FEW)
    assert "where no end of text is likely" in reasons(result)
