"""What the manual means by a reader's own kernels."""

from user_code import fused_norm as install

__all__ = ["install"]
