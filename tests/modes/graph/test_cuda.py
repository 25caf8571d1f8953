"""How the CUDA recorder ends a capture, with doubles for CUDA's calls. tests/gpu meets the real ones."""

import gc
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from graphparity_modes.graph.cuda import CudaRecorder
from graphparity_modes.graph.host_reads import HostRead


@pytest.fixture(autouse=True)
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
    recorder, graph, stream = CudaRecorder(), cuda["CUDAGraph"].return_value, cuda["Stream"].return_value
    for _ in range(2):
        recorder.warm_up(lambda: None)
        assert recorder.capture(gc.isenabled) == (False, graph.replay)
    assert cuda["Stream"].call_count == 1
    assert [call.args[1:] for call in cuda["graph"].call_args_list] == [
        (None, stream),
        (graph.pool(), stream),
    ]


def test_waiting_for_the_device_is_a_read_on_the_host():
    with pytest.raises(HostRead, match=r"as \.item\(\) does"):
        CudaRecorder().capture(raising("called a synchronizing CUDA operation"))


def test_a_spoilt_capture_is_reported_by_its_first_error(cuda):
    @contextmanager
    def spoilt(*args, **kwargs):
        try:
            yield
        finally:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    cuda["graph"].side_effect = spoilt
    with pytest.raises(RuntimeError, match="not permitted"):
        CudaRecorder().capture(raising("CUDA error: operation not permitted when stream is capturing"))
