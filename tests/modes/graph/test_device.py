"""A device's recorder, with doubles for its calls. tests/gpu meets CUDA's real ones."""

import gc
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from graphparity.errors import Unavailable
from graphparity_modes.graph.recorders import DeviceRecorder, recorder_for
from graphparity_modes.graph.tape import HostRead


@pytest.fixture
def cuda():
    names = ("Stream", "stream", "current_stream", "CUDAGraph", "get_sync_debug_mode", "set_sync_debug_mode")
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(names, mock.DEFAULT)) as doubles:
        with mock.patch.object(torch.cuda, "graph", autospec=True) as doubles["graph"]:
            doubles["graph"].return_value.__exit__.return_value = False
            doubles["get_sync_debug_mode"].return_value = 0
            yield doubles
        assert doubles["set_sync_debug_mode"].call_args == mock.call(0) and gc.isenabled()


def raising(message):
    return mock.Mock(side_effect=RuntimeError(message))


def test_graphs_are_warmed_up_and_captured_on_one_stream_and_share_a_pool(cuda):
    recorder, graph, stream = (
        DeviceRecorder("cuda"),
        cuda["CUDAGraph"].return_value,
        cuda["Stream"].return_value,
    )
    for _ in range(2):
        recorder.warm_up(lambda: None)
        assert recorder.capture(gc.isenabled) == (False, graph.replay)
    assert cuda["Stream"].call_count == 1
    assert [call.args[1:] for call in cuda["graph"].call_args_list] == [
        (None, stream),
        (graph.pool(), stream),
    ]


def test_waiting_for_the_device_is_a_read_on_the_host(cuda):
    with pytest.raises(HostRead, match=r"as \.item\(\) does"):
        DeviceRecorder("cuda").capture(raising("called a synchronizing CUDA operation"))


def test_a_spoilt_capture_is_reported_by_its_first_error(cuda):
    @contextmanager
    def spoilt(*args, **kwargs):
        try:
            yield
        finally:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    cuda["graph"].side_effect = spoilt
    with pytest.raises(RuntimeError, match="not permitted"):
        DeviceRecorder("cuda").capture(
            raising("CUDA error: operation not permitted when stream is capturing")
        )


@pytest.mark.skipif(not hasattr(torch.xpu, "graph"), reason="this torch has no XPU graphs")
def test_another_accelerator_is_captured_by_its_own_class():
    doubles = dict.fromkeys(("Stream", "stream", "current_stream", "XPUGraph"), mock.DEFAULT)
    with mock.patch.multiple(torch.xpu, **doubles), mock.patch.object(torch.xpu, "graph", autospec=True):
        recorder = recorder_for("xpu:0")
        assert recorder.capture(lambda: 7) == (7, torch.xpu.XPUGraph.return_value.replay)
    assert recorder.name == "torch.xpu.XPUGraph"


def test_a_device_with_no_graph_class_is_unavailable():
    with pytest.raises(Unavailable, match="no graph recorder for mps"):
        recorder_for("mps")
