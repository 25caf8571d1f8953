"""Triton kernels where there is no GPU. Only `launches` may be imported without Triton."""
