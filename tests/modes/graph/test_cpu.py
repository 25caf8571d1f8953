import pytest
import torch

import op_kernels
from graphparity_modes.graph.recorders import CpuRecorder
from graphparity_modes.graph.tape import CaptureError


def capture(call, host=()):
    recorder = CpuRecorder(host)
    recorder.warm_up(call)
    return recorder.capture(call)


def test_a_replay_follows_the_buffers_and_runs_no_python():
    x, calls = torch.ones(3), []
    output, replay = capture(lambda: calls.append(1) or torch.tensor(1.0).add_(x.sum()) * len(calls))
    x.fill_(5)
    replay()
    replay()
    assert (output.item(), len(calls)) == (32, 2)


def test_a_triton_launch_is_replayed_between_the_calls_around_it():
    x = torch.ones(20)
    output, replay = capture(lambda: op_kernels.scaling()(x + 1, 3.0) + 1)
    x.fill_(5)
    replay()
    assert output.tolist() == [19] * 20


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), lambda x: x.numpy().item()])
def test_reading_a_value_is_an_error_unless_it_is_on_the_host_where_it_is_frozen(read):
    x, length = torch.ones(3), torch.tensor(2)
    with pytest.raises(CaptureError, match="on the host"):
        capture(lambda: x * read(length + 1))
    output, replay = capture(lambda: x * read(length + 1), host=[length])
    x.fill_(5), length.fill_(0)
    replay()
    assert output.tolist() == [15] * 3


def test_a_library_op_that_launches_nothing_is_one_kernel():
    @torch.library.custom_op("graphparity_tests::in_numpy", mutates_args=())
    def in_numpy(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2) + 0

    x = torch.ones(2)
    output, replay = capture(lambda: in_numpy(x + 1) + 1)
    x.fill_(5)
    replay()
    assert output.tolist() == [13, 13]
