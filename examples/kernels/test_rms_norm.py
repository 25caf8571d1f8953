from rms_norm import fused_rms_norm, rms_norm

from graphparity.ops import assert_op, dtypes, sizes, tensors


def test_the_kernel_is_its_reference():
    rows, width, dtype = sizes(0, 5), sizes(1, 200, block=64), dtypes()
    x, weight = tensors(rows, width, dtype=dtype), tensors(width, dtype=dtype)
    assert_op(rms_norm, fused_rms_norm, (x, weight, 1e-6))
