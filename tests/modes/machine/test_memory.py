import json
import resource
import subprocess
import sys

import pytest
import torch
import transformers

from graphparity.base.registry import PRELOAD
from graphparity_modes.machine.memory import free_host_bytes

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 8 * GIB),
        ("0::/", {"memory.max": 3 * GIB, "memory.stat": f"file 7\nanon {GIB}"}, 2 * GIB),
        ("0::/jobs/7", {"jobs/7/memory.max": "max", "jobs/memory.max": GIB}, GIB),
        ("5:cpu:/\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 4 * GIB}, 4 * GIB),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_any_cgroup_leave(membership, files, free, tmp_path):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    files |= {"proc/meminfo": f"MemAvailable:   {8 * 2**20} kB", "proc/self/cgroup": membership}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_host_bytes(tmp_path) == free


@pytest.mark.long
def test_a_model_whose_float32_copy_breaks_a_memory_cap_is_checked_against_a_float32_oracle(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=8
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    weights = model.num_parameters()
    del model
    imports = f"import {', '.join(PRELOAD)}, psutil; print(psutil.Process().memory_info().data)"
    floor = int(subprocess.run([sys.executable, "-c", imports], capture_output=True, check=True).stdout)
    cap = floor + int(3.5 * weights)  # bfloat16 takes 2 bytes a weight, and float32 takes 4

    def check_under_cap(dtype):
        command = ["check", "model", "--mode", "graph(sizes=[1])", "--prompt-json", "[[5, 9, 2]]"]
        subprocess.run(
            [sys.executable, "-m", "graphparity", *command, "--steps=3", "--dtype", dtype, "--json=out.json"],
            cwd=tmp_path,
            check=False,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
        )
        (found,) = json.loads((tmp_path / "out.json").read_text())["checks"]
        return found

    half = check_under_cap("bfloat16")
    assert half["verdict"] == "pass", half["reasons"]
    assert "float32 oracle" in half["noise"]["source"]
    assert "twin (it would not fit" in half["coverage"]["missed"][0]
    whole = check_under_cap("float32")
    assert whole["verdict"] == "unverified"
    assert "memory" in whole["reasons"][0]
