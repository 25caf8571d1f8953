"""The extension that counts inside vLLM's workers."""

import sys
from collections import Counter
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch

from graphparity_modes.engines.vllm import probe


class Theirs:
    def their_method(self):
        return "theirs"


@pytest.fixture
def worker(monkeypatch):
    counters = make_dataclass("Counters", ["num_models_seen", "num_aot_compiles"])(1, 1)
    monkeypatch.setitem(
        sys.modules, "vllm.compilation.counter", SimpleNamespace(compilation_counter=counters)
    )
    monkeypatch.setattr(probe, "_calls", Counter())
    made, model = probe.Probe(), torch.nn.Identity()
    model.aot_compiled_fn = lambda: "output"
    made.device, made.get_model = torch.device("cpu"), lambda: model
    return made


def test_it_finds_cudas_graph_class():
    assert torch.cuda.CUDAGraph in probe.graph_classes(torch.cuda)


def test_it_counts_the_replays_of_a_plugins_graph_that_was_captured_earlier(worker, monkeypatch):
    kind = type("PluginGraph", (), {"replay": lambda self: "replayed"})
    monkeypatch.setattr(torch.cpu, "PluginGraph", kind, raising=False)
    graph = kind()
    graph.replay()  # warm-up
    worker.graphparity_watch()
    assert [graph.replay(), graph.replay()] == ["replayed"] * 2
    assert worker.graphparity_report()["calls"]["replays"] == 2


def test_compiled_code_is_evidence_only_once_it_is_called(worker):
    worker.graphparity_watch()
    assert not worker.graphparity_report()["compiled"]
    assert worker.get_model().aot_compiled_fn() == "output"
    assert worker.graphparity_report()["compiled"]


def test_the_users_own_extension_is_kept(monkeypatch):
    monkeypatch.setitem(sys.modules, "their_module", SimpleNamespace(Theirs=Theirs))
    monkeypatch.setenv(probe.THEIRS, "their_module.Theirs")
    both = probe.ProbeAndTheirs()
    assert isinstance(both, probe.Probe)
    assert both.their_method() == "theirs"


def test_a_worker_with_no_device_and_no_model_reports_that_it_sees_nothing(worker):
    worker.device = None
    del worker.get_model
    worker.graphparity_watch()
    assert worker.graphparity_report().items() >= {"device": "", "calls": {}, "attention": ""}.items()


def test_a_plugins_own_torch_compile_counts_once_it_is_called(worker, monkeypatch):
    monkeypatch.setattr(sys.modules["vllm.compilation.counter"].compilation_counter, "num_aot_compiles", 0)
    model = torch.nn.Sequential(torch.compile(torch.nn.ReLU(), backend="eager"))
    worker.get_model = lambda: model
    worker.graphparity_watch()
    assert not worker.graphparity_report()["compiled"]
    model(torch.ones(1))
    assert worker.graphparity_report()["compiled"]


def test_a_breakable_graphs_replay_is_counted_as_the_mode_that_is_running(worker, monkeypatch):
    graph, breakable = (
        type(name, (), {"replay": lambda self: None}) for name in ("PluginGraph", "Breakable")
    )
    context = SimpleNamespace(cudagraph_runtime_mode=SimpleNamespace(name="PIECEWISE"))
    running = SimpleNamespace(is_forward_context_available=lambda: True, get_forward_context=lambda: context)
    monkeypatch.setattr(torch.cpu, "PluginGraph", graph, raising=False)
    monkeypatch.setitem(
        sys.modules,
        "vllm.compilation.breakable_cudagraph",
        SimpleNamespace(BreakableCUDAGraphCapture=breakable),
    )
    worker.graphparity_watch()
    graph().replay()
    monkeypatch.setitem(sys.modules, "vllm.forward_context", running)
    breakable().replay()
    assert worker.graphparity_report()["calls"].items() >= {"full_replays": 1, "piecewise_replays": 1}.items()


def test_the_calls_of_a_plugins_proof_are_counted(worker, monkeypatch):
    runtime = type("Runtime", (), {"step": lambda self: "stepped"})
    monkeypatch.setitem(sys.modules, "their_module", SimpleNamespace(Runtime=runtime))
    worker.graphparity_watch(["their_module:Runtime.step"])
    assert runtime().step() == "stepped"
    assert worker.graphparity_report()["calls"]["their_module:Runtime.step"] == 1


@pytest.mark.parametrize(("held", "name"), [([], ""), (["a layer"], "SimpleNamespace")])
def test_an_offloader_counts_only_if_it_holds_weights(worker, monkeypatch, held, name):
    module = SimpleNamespace(get_offloader=lambda: SimpleNamespace(module_offloaders=held))
    monkeypatch.setitem(sys.modules, "vllm.model_executor.offloader.base", module)
    assert worker.graphparity_report()["offloader"] == name
