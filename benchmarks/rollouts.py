"""`score` on rollouts from transformers' own `generate`: right ones, and a wrong RoPE base on each side.

    python benchmarks/rollouts.py [--model MODEL] [--scale]

`--scale` also scores 16 right rollouts and then 160, and gives the ratios of time and memory.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from stopwatch import measure

from graphparity import score
from graphparity.workloads.text import PASSAGES
from graphparity_modes.models.load import load_model
from graphparity_modes.oracle.alterations import with_error

TIMES_A_LIKELY_ERROR = 8  # each raises the base by 5%


def rollouts(
    name: str, dtype: str, wrong: str = "", rows: int = 8, steps: int = 96, **sampling
) -> list[dict]:
    """Lines of a NeMo-RL dump. The side named `wrong` has a RoPE base that is half as large again."""
    model, tokenizer = load_model(name, dtype, torch.device("cpu"), False)
    prompts = torch.tensor([tokenizer.encode(PASSAGES[row % 8])[row // 8 :][:24] for row in range(rows)])

    def as_side(side, run):
        with torch.no_grad(), ExitStack() as errors:
            for _ in range(TIMES_A_LIKELY_ERROR * (side == wrong)):
                errors.enter_context(with_error(model, "RoPE base", torch.float32))
            return run()

    options = {"do_sample": True, "top_k": 0, "max_new_tokens": steps, "eos_token_id": [], "pad_token_id": 0}
    options |= {"output_scores": True, "return_dict_in_generate": True, **sampling}
    output = as_side(
        "sampler", lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    )
    tokens, new = output.sequences, output.sequences[:, prompts.shape[1] :, None]
    sampler = torch.stack(output.scores, 1).log_softmax(-1).gather(2, new)[..., 0]
    logits = as_side("trainer", lambda: model(tokens).logits[:, prompts.shape[1] - 1 : -1])
    trainer = logits.float().log_softmax(-1).gather(2, new)[..., 0]
    before, padding = [0] * prompts.shape[1], [0] * 3
    return [
        {
            "content": [["a prompt", "its answer"]],
            "input_lengths": [tokens.shape[1]],
            "token_ids": [tokens[row].tolist() + padding],
            "token_loss_mask": [before + [1] * steps + padding],
            "sample_loss_mask": [1.0],
            "generation_logprobs": [before + sampler[row].tolist() + padding],
            "prev_logprobs": [before + trainer[row].tolist() + padding],
            "idx": row,
        }
        for row in range(rows)
    ]


def write(path: Path, lines: list[dict]) -> Path:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--scale", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for wrong in ("sampler", "trainer", ""):
            lines = rollouts(arguments.model, "bfloat16", wrong)
            print(
                f"wrong: {wrong or 'neither'}\n{score(arguments.model, write(Path(folder, 'one'), lines))}\n",
                flush=True,
            )
        if arguments.scale:
            command = [sys.executable, "-m", "graphparity", "score", arguments.model]
            lines = rollouts(arguments.model, "bfloat16", rows=160)
            files = write(Path(folder, "one"), lines[:16]), write(Path(folder, "ten"), lines)
            one, ten = (measure([*command, file], Path(folder), memory=True) for file in files)
            print(f"time {ten.seconds / one.seconds:.1f}x ({ten.seconds:.0f} s against {one.seconds:.0f} s)")
            print(f"memory {ten.peak_bytes / one.peak_bytes:.2f}x ({ten.peak_bytes / 2**20:.0f} MiB)")


if __name__ == "__main__":
    main()
