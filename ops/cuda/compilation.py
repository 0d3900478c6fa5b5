"""From a Triton kernel and its types to machine code. This needs no GPU."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from opwright.models import dtypes
from opwright.models.dtypes import DType

# Triton loads whole vectors only where it knows addresses and sizes to be multiples of this.
ALIGNMENT = 16
# Triton ends each kernel's parameters with pointers to its own scratch memory.
HIDDEN_PARAMETERS = 2
# With more, each thread would get fewer registers.
_MOST_WARPS = 8
_WARP_SIZE, _MOST_REGISTERS, _REGISTERS_IN_ALL = 32, 255, 1 << 16
# Code for 8.0 has to run on 8.6 and 8.9 too, which have less than an A100.
_SHARED_BYTES, _LEAST_SHARED_BYTES = {90: 227 << 10, 100: 227 << 10}, 99 << 10

# An argument's position, then its position in each tuple on the way down.
Path = tuple[int, ...]


class Variant(NamedTuple):
    """All that is settled when a kernel is compiled."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[Path, ...]
    warps: int
    stages: int = 3
    registers: int | None = None


class Cubin(NamedTuple):
    capability: int
    code: bytes
    name: str
    threads: int
    shared_bytes: int
    ptx: str


def type_name(dtype: DType) -> str:
    if dtype == dtypes.BFLOAT16:
        return "bf16"
    # A bool takes a byte.
    prefix = {"f": "fp", "i": "i", "u": "u", "b": "u"}[dtype.kind]
    return f"{prefix}{8 * dtype.itemsize}"


def variant_of(
    kernel: Any,
    types: Sequence[Any],
    constants: Sequence[tuple[Path, Any]],
    keywords: Mapping[str, Any],
    aligned: Sequence[Path],
    warps: int,
) -> Variant:
    """`types` are those of the leading parameters, and `keywords` are the values of the rest."""
    names = kernel.arg_names
    if set(names[len(types) :]) != set(keywords) or len(types) > len(names):
        raise TypeError(f"{kernel.__name__} takes ({', '.join(names)})")
    rest = [((index,), keywords[names[index]]) for index in range(len(types), len(names))]
    all_types = (*types, *["constexpr"] * len(rest))
    return Variant(kernel, all_types, (*constants, *rest), tuple(aligned), warps)


@functools.cache
def compile_for(variant: Variant, capability: int) -> Cubin:
    """For a compute capability such as 80."""
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
        dict(variant.constants),
        {path: [["tt.divisibility", ALIGNMENT]] for path in variant.aligned},
    )
    # A fused multiply-add would keep a logit from cancelling against its own rounded value.
    options: dict[str, Any] = {
        "num_warps": variant.warps,
        "num_stages": variant.stages,
        "enable_fp_fusion": False,
    }
    options["maxnreg"] = variant.registers
    compiled = triton.compile(source, GPUTarget("cuda", capability, _WARP_SIZE), options)
    about = compiled.metadata
    if about.global_scratch_size or about.profile_scratch_size:
        raise ValueError(f"{source.name} needs Triton's own scratch memory, which is not supported")
    code, threads = compiled.asm["cubin"], about.num_warps * _WARP_SIZE
    spills, most = spilled_bytes(code) > 0, min(_MOST_REGISTERS, _REGISTERS_IN_ALL // threads)
    # ptxas would rather spill a little than run fewer threads at once.
    if spills and variant.registers != most:
        return compile_for(variant._replace(registers=most), capability)
    is_too_large = about.shared > _SHARED_BYTES.get(capability, _LEAST_SHARED_BYTES)
    if (spills or is_too_large) and variant.stages > 1:
        return compile_for(variant._replace(stages=variant.stages - 1), capability)
    if spills and variant.warps < _MOST_WARPS:
        return compile_for(variant._replace(warps=2 * variant.warps, stages=2), capability)
    return Cubin(capability, code, about.name, threads, about.shared, compiled.asm["ptx"])


def spilled_bytes(code: bytes) -> int:
    with tempfile.NamedTemporaryFile(prefix="opwright-", suffix=".cubin", buffering=0) as file:
        file.write(code)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return sum(map(int, re.findall(r"STACK:(\d+)", usage)))
