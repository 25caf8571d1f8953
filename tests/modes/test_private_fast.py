import inspect

import torch._inductor
import torch.distributed as dist


def test_torch_still_has_what_tp_and_export_use():
    assert callable(dist.ProcessGroup._get_sequence_number_for_group)
    assert "package_path" in inspect.signature(torch._inductor.aoti_compile_and_package).parameters
    assert callable(torch._inductor.aoti_load_package)
