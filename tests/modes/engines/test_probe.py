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
