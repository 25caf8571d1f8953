from pathlib import Path

import pytest

from adopted_project import case, configure
from graphparity.config.project import read_project
from graphparity.gate.spread.schedule import Need, need_of
from spread_probes import probe


@pytest.mark.parametrize(
    ("table", "need"),
    [
        (case(modes=["tp(size=4)", "generate"]), Need()),
        (case() + "env = { OMP_NUM_THREADS = 4 }", Need(threads=4)),
        (case(device="cuda"), Need("cuda", 1)),
        (case(device="cuda", modes=["graph", "compile+tp(size=4)"]), Need("cuda", 4)),
        (case(device="cuda", reference="tp(size=2)"), Need("cuda", 2)),
        (case(device="npu"), Need("npu", 1)),
        (case(device="cuda:1"), Need("cuda", 1, pinned=True)),
        (case(device="cuda") + 'env = { CUDA_VISIBLE_DEVICES = "0" }', Need("cuda", 1, pinned=True)),
        (case(modes=['vllm(env={"CUDA_VISIBLE_DEVICES": "3"})']), Need("cuda", 1, True, pinned=True)),
        (case(modes=["vllm(tensor_parallel_size=2, pipeline_parallel_size=3)"]), Need("cuda", 6, True)),
        (case(modes=['server(launch="vllm serve m -tp 2 --data_parallel_size=2")']), Need("cuda", 4, True)),
        (case(modes=['server(url="http://127.0.0.1:1/v1")']), Need(servers=frozenset({"127.0.0.1:1"}))),
        (probe("op", device="cpu"), Need()),
        (probe("op", device=None), Need("cuda", 1, optional=True)),
        (probe("op", device="cpu", reference_device="cuda"), Need("cuda", 1)),
    ],
)
def test_a_case_needs_what_its_largest_mode_takes(run, table, need):
    configure(table)
    assert need_of(read_project(Path("graphparity.toml")).entries[0]) == need
