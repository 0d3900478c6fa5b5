"""What CUDA kernels are written with, and what runs them."""

from opwright.ops.cuda.context import Buffer, Context, reads_on_host

__all__ = ["Buffer", "Context", "reads_on_host"]
