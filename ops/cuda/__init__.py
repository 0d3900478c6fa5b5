"""What CUDA kernels are written with, and what runs them. Importing this imports Triton."""

from opwright.ops.cuda.device_memory import allows_tf32, device_scratch, output, read
from opwright.ops.cuda.hosts import compiled, reads_on_host
from opwright.ops.cuda.launching import Form, launcher
from opwright.ops.cuda.python_host import Buffer, Context

__all__ = [
    "Buffer",
    "Context",
    "Form",
    "allows_tf32",
    "compiled",
    "device_scratch",
    "launcher",
    "output",
    "read",
    "reads_on_host",
]
