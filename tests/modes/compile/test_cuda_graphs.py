"""What is made of warm-ups, recordings and replays. tests/gpu meets Inductor's real graphs."""

import pytest
import torch

import cuda_graph_doubles
from graphparity.errors import Unavailable
from graphparity_modes.compile.evidence import SKIPPED, asks_for_cuda_graphs
from graphparity_modes.compile.function import CompiledFunction
from graphparity_modes.compile.part import Compile
from graphparity_modes.inprocess.site import Site, StepTensors
from graphparity_modes.machine import private

WEIGHT = torch.nn.Parameter(torch.full((1,), 2.0))


@pytest.fixture(autouse=True)
def _pretend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", cuda_graph_doubles.Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    # A model's compilation takes its process for its own.
    monkeypatch.setattr(private, "raise_recompile_limit", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    with private.borrowed_dynamo(), torch.no_grad():
        yield


def step(x):
    return x * WEIGHT


def step_in_two_graphs(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * WEIGHT


def run(backend, sizes, function=step, weights=(WEIGHT,), device="cuda", **settings):
    """Calls with 1s, 2s and so on. Returns the site, which calls count as proof, and their outputs."""
    settings = settings or {"mode": "reduce-overhead"}
    part = Compile(backend=f"cuda_graph_doubles:{backend}", dynamic=True, **settings)
    site = Site(torch.device(device), tensors=StepTensors(weights=weights))
    compiled, proofs, outputs = CompiledFunction(part, function, site), [], []
    for value, size in enumerate(sizes, 1):
        with site.step() as marks:
            outputs.append(compiled(torch.full((size,), float(value))))
        assert len(marks.ran | marks.excused) == 1
        proofs.append(bool(marks.ran))
    site.log.close()
    return site, proofs, [output[0].item() for output in outputs]


def test_only_a_replay_is_proof_and_its_output_outlives_the_next():
    site, proofs, outputs = run("trees", [2, 2, 2, 3, 2])
    assert (proofs, outputs, site.log.doubts) == ([False, False, True, False, True], [2, 4, 6, 8, 10], [])
    counts = {"replayed": 2, "recorded": 1, "warmed_up": 2, "skipped": 0}
    assert site.log.counts["compile"]["cuda_graphs"] == counts


def test_graphs_that_were_only_warmed_up_and_recorded_are_doubted():
    site, proofs, _ = run("trees", [2, 2, 3, 3])
    assert not any(proofs) and "no CUDA graph was replayed" in site.log.doubts[0]


@pytest.mark.parametrize("backend", ["skipping", "skipping_weights"])
def test_a_graph_that_is_skipped_without_a_word_is_doubted(backend):
    site, proofs, _ = run(backend, [2, 2, 2], step_in_two_graphs)
    assert (any(proofs), site.log.doubts) == (False, [SKIPPED])


def test_sizes_that_the_options_leave_out_are_no_skip_and_no_proof():
    options = {"triton.cudagraphs": True, "triton.cudagraph_capture_sizes": [8]}
    site, proofs, _ = run("skipping", [2, 2, 2], options=options)
    assert not any(proofs) and SKIPPED not in site.log.doubts


def test_an_op_s_first_call_is_a_replay_with_other_values_than_were_recorded():
    assert run("trees", [2], weights=())[1:] == ([True], [2])
    assert run("freezing", [2], weights=())[1:] == ([True], [1.5])


def test_warming_an_op_up_leaves_its_arguments_as_they_were():
    assert run("skipping", [2], lambda x: x.add_(1), weights=())[2] == [2]


def test_these_graphs_cannot_stand_inside_another(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(Unavailable, match="check it without graph"):
        run("trees", [2])


def test_on_a_cpu_the_evidence_says_that_no_cuda_graph_was_checked():
    site, proofs, _ = run("skipping", [2], device="cpu")
    assert (proofs, site.log.doubts) == ([True], [])
    assert site.log.counts["compile"]["cuda_graphs"] == "not checked (there are none on cpu)"


def test_every_way_to_ask_for_cuda_graphs_is_known():
    asking = [{"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"options": {"triton.cudagraphs": True}}]
    for backend in ("inductor", "pkg:backend"):
        assert all(asks_for_cuda_graphs(Compile(backend, **settings)) for settings in asking)
        assert not asks_for_cuda_graphs(Compile(backend, mode="max-autotune-no-cudagraphs"))
    assert asks_for_cuda_graphs(Compile("cudagraphs")) and not asks_for_cuda_graphs(Compile())
