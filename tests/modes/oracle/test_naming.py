"""Each slip is written into a model in the way that a port would make it, and must then be named."""

from pathlib import Path

import numpy as np
import pytest
import torch

from graphparity.base.workload import Batch, Request, Workload
from graphparity.case import Case
from graphparity.mode import Mode
from graphparity.runner import RunSpec
from graphparity.trace import Guide
from graphparity.workers.worker import Worker
from graphparity_modes.oracle.naming import nearest_slip

TOKENS = list(b"The ferry left the island at six")


@pytest.mark.parametrize(
    "name", ["norm epsilon", "RoPE layout", "head grouping", "activation", "missing bias", "window"]
)
def test_a_slip_is_named_and_leaves_only_rounding(name, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    from ports import SLIPS, saved

    architecture, edit, size, words = SLIPS[name]
    ported = AutoModelForCausalLM.from_pretrained(saved(tmp_path, architecture, 0, edit, size))
    with torch.no_grad():
        top = ported(torch.tensor([TOKENS])).logits[0, 3:].log_softmax(-1).topk(5)
    workload = Workload((Batch((Request(tuple(TOKENS[:4]), len(top.values)),)),))
    guide = Guide(np.array([0, len(top.values)]), np.array([*TOKENS[4:], 0]), top.indices.numpy())
    spec = RunSpec(Case.build(model=f"tiny:{architecture}", modes=[]), Mode(), role="oracle")
    with Worker("the oracle", timeout=600) as worker:
        found = worker.call(nearest_slip, spec, workload, guide, top.values.double().numpy(), 2e-5)
    assert words in f"{found.words};" and found.left < 2e-5 < found.before, found
