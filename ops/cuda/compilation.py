"""From a launch to machine code and its parameters. This needs no GPU."""

import functools
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.ops.cuda.context import Buffer, Launch

WARP_SIZE = 32
# Triton loads whole vectors only where it knows addresses and sizes to be multiples of this.
_ALIGNMENT = 16

# An argument's position, then its position in each tuple on the way down.
Path = tuple[int, ...]


class Variant(NamedTuple):
    """All that is settled when a kernel is compiled."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[Path, ...]
    warps: int


def _type_name(dtype: DType) -> str:
    if dtype == dtypes.BFLOAT16:
        return "bf16"
    # A bool takes a byte.
    prefix = {"f": "fp", "i": "i", "u": "u", "b": "u"}[dtype.kind]
    return f"{prefix}{8 * dtype.itemsize}"


def specialize(launch: Launch) -> tuple[Variant, list[np.generic]]:
    """The variant that a launch needs, and the parameters to run it with."""
    constants: list[tuple[Path, Any]] = []
    aligned: list[Path] = []
    parameters: list[np.generic] = []

    def describe(path: Path, given: Any) -> Any:
        if given is None or isinstance(given, bool):
            constants.append((path, given))
            return "constexpr"
        if isinstance(given, tuple):
            items = [describe((*path, index), item) for index, item in enumerate(given)]
            return getattr(given, "_make", tuple)(items)
        number = _parameter(given)
        parameters.append(number)
        if number.dtype == np.int64 and int(number) % _ALIGNMENT == 0:
            aligned.append(path)
        return "*" * isinstance(given, Buffer) + _type_name(getattr(given, "dtype", number.dtype))

    types = [describe((index,), given) for index, given in enumerate(launch.arguments)]
    names = launch.kernel.arg_names
    if set(names[len(types) :]) != set(launch.constants) or len(types) > len(names):
        raise TypeError(f"{launch.kernel.__name__} takes ({', '.join(names)})")
    for index in range(len(types), len(names)):
        constants.append(((index,), launch.constants[names[index]]))
        types.append("constexpr")
    variant = Variant(launch.kernel, tuple(types), tuple(constants), tuple(aligned), launch.warps)
    return variant, parameters


def _parameter(given: Any) -> Any:
    if isinstance(given, np.generic):
        return given
    if isinstance(given, Buffer):
        return np.int64(given.address)
    if isinstance(given, int | float):
        return np.int64(given) if isinstance(given, int) else np.float32(given)
    raise TypeError(f"cannot pass a {type(given).__name__} to a Triton kernel")


@functools.cache
def compile_for(variant: Variant, capability: int) -> Any:
    """Triton's compiled kernel for a compute capability such as 80."""
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
        dict(variant.constants),
        {path: [["tt.divisibility", _ALIGNMENT]] for path in variant.aligned},
    )
    # A fused multiply-add would keep a logit from cancelling against its own rounded value.
    options = {"num_warps": variant.warps, "enable_fp_fusion": False}
    compiled = triton.compile(source, GPUTarget("cuda", capability, WARP_SIZE), options)
    if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
        raise ValueError(f"{source.name} needs Triton's own scratch memory, which is not supported")
    return compiled
