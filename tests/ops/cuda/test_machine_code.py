"""What the compiled kernels look like, which needs no GPU."""

import itertools
import re
from unittest import mock

import numpy as np
import pytest

from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.cuda import compilation
from opwright.ops.cuda.compilation import compile_for, spilled_bytes
from opwright.ops.record import Sample
from opwright.tools.gpu.direct import DirectNode
from opwright.tools.gpu.memories import GuardedMemory

ONE, MASK = np.float32(1), np.eye(3, dtype=bool)
WIDE = r"(?:v4\.[bfu]32|v2\.[bu]64)"


def streaming(dtype):
    x = np.ones((3, 3), dtype)
    yield MASKED_FILL, Sample(x, MASK, dtype(1))
    yield TENSOR_SPLIT, Sample(x, 2, num_outputs=2)


def masked(dtype, mask, bias):
    x = np.ones((1, 1, 3, 3), dtype)
    yield MASKED_SOFTMAX, Sample(x, ONE, ONE, mask, bias)
    yield MASKED_ATTENTION, Sample(x, x, x, ONE, ONE, mask, bias)


def every_other_node():
    yield SPARSE_FILL_EMPTY_ROWS, Sample([[2], [0]], np.float32([1, 2]), [4], ONE)
    for dtype in (np.uint8, np.float32, np.int64):
        yield from streaming(dtype)
    for choice in itertools.product((np.float16, np.float32), (None, MASK), (None, MASK * ONE)):
        yield from masked(*choice)


# The stand-in takes its place, and it calls itself when a kernel spills.
_REALLY_COMPILING = mock.patch.object(compilation, "compile_for", compile_for)


def faults(variant, card):
    cubin, name = compile_for(variant, card), variant.kernel.__name__
    constants = {variant.kernel.arg_names[path[0]]: value for path, value in variant.constants}
    if spilled := spilled_bytes(cubin.code):
        yield f"spills {spilled} bytes"
    by_vectors = constants.get("LANES", 1) > 1 or constants.get("BY_VECTORS") or "vectors" in name
    if by_vectors and not re.search(rf"st\.global\S*\.{WIDE}", cubin.ptx):
        yield "has no 128-bit store"
    if by_vectors and not re.search(rf"ld\.global\S*\.{WIDE}|cp\.async\.cg", cubin.ptx):
        yield "has no 128-bit load"
    if "sparse" not in variant.kernel.__module__ and re.search(r"(div|rem)\.[su]64", cubin.ptx):
        yield "divides in 64 bits"
    if name == "attend" and by_vectors and "mma" not in cubin.ptx:
        yield "uses no tensor cores"


def check_code(driver, nodes, card):
    for op, sample in nodes:
        DirectNode(op, sample, GuardedMemory())
    variants = dict.fromkeys(variant for (variant,) in driver.compiled)
    assert variants
    with _REALLY_COMPILING:
        found = [
            (variant.kernel.__name__, [value for _, value in variant.constants], fault)
            for variant in variants
            for fault in faults(variant, card)
        ]
    assert not found, "\n".join(map(str, found))
    return len(variants)


@pytest.mark.parametrize("card", [80, 90])
def test_float16_with_a_mask(card, fresh_driver, did):
    nodes = [*streaming(np.float16), *masked(np.float16, MASK, None)]
    did(f"compiled {check_code(fresh_driver, nodes, card)} kernels for sm_{card}")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("card", [80, 90])
def test_every_type_and_input(card, fresh_driver, did):
    count = check_code(fresh_driver, every_other_node(), card)
    did(f"compiled {count} kernels for sm_{card}")
