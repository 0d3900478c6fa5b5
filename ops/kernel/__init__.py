"""What CPU kernels are written with. Importing this imports Numba."""

from opwright.ops.kernel import failure as _failure  # noqa: F401 (teaches Numba `require`)
from opwright.ops.kernel import simd
from opwright.ops.kernel.native import jit
from opwright.ops.kernel.parallel import parallel_for
from opwright.ops.kernel.scope import Context, scratch
from opwright.ops.kernel.tensors import Tensor, output
from opwright.ops.shapes import positive_axis, require

jit(positive_axis)

__all__ = [
    "Context",
    "Tensor",
    "jit",
    "output",
    "parallel_for",
    "positive_axis",
    "require",
    "scratch",
    "simd",
]
