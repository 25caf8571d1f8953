"""Triton kernels where there is no GPU. Only `launches` and `log` may be imported without Triton."""
