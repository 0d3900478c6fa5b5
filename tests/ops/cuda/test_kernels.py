"""Every kernel on its op's own samples: interpreted, compiled and, given a GPU, run."""

import dataclasses
import re
from unittest import mock

import numpy as np
import pytest

from opwright.ops.builtin.tensor_split.cuda import _copy_piece
from opwright.ops.cuda import Buffer
from opwright.ops.cuda.compilation import compile_for
from opwright.ops.cuda.context import Launch
from opwright.ops.record import Sample
from tests.ops.cuda.backends import Interpreter, check, each_op, leaves, runner, samples_of

# The least that a block may use on a card of each generation.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def widths(variant):
    return sum(value for _, value in variant.constants if type(value) is int)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@each_op
def test_interpreted_and_compiled(op, did):
    backend, samples = Interpreter(), list(samples_of(op))
    for sample in samples:
        check(op, sample, runner(backend))
    did(f"interpreted {op.name} on {len(samples)} samples")

    # Of the variants that differ only in sizes and modes, the one with the widest tiles.
    chosen = {}
    for variant in sorted(backend.variants, key=widths):
        pointers = [kind for kind in leaves(variant.types) if kind.startswith("*")]
        chosen[variant.kernel, *pointers] = variant
    assert chosen
    for variant in chosen.values():
        for capability in SHARED_BYTES:
            compiled = compile_for(variant, capability)
            assert compiled.asm["cubin"].startswith(b"\x7fELF")
            assert compiled.metadata.shared <= SHARED_BYTES[capability]
            if op.name == "MaskedAttention":
                uses_tensor_cores = bool(re.search(r"mma\.|wgmma", compiled.asm["ptx"]))
                assert uses_tensor_cores == (next(leaves(variant.types)) != "*fp32")
    did(f"compiled {len(chosen)} variants of {op.name} for sm_80 and sm_90")


def test_offsets_beyond_32_bits(tmp_path):
    stride = 2**31 + 5
    x = np.memmap(tmp_path / "mostly_holes", np.uint8, "w+", shape=3 * stride)
    x[7::stride], out = [1, 2, 3], np.zeros(3, np.uint8)
    buffers = [Buffer(each.ctypes.data, each.shape, each.dtype) for each in (out, x)]
    tile = {"HEIGHT": 2, "WIDTH": 1}
    Interpreter().launch(Launch(_copy_piece, 2, (*buffers, 7, stride, 3, 1), tile, 4))
    assert out.tolist() == [1, 2, 3]


@pytest.mark.parametrize("form", ["sum", "bias", "additive"])
def test_masked_tiles_are_skipped(form, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    from opwright.ops.builtin.masked_attention.cuda import masked_attention
    from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION

    op = dataclasses.replace(MASKED_ATTENTION, cuda=masked_attention)
    dot = mock.Mock(wraps=interpreter_builder.create_dot)
    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    query, key = np.ones((1, 1, 4, 8), np.float16), np.ones((1, 1, 256, 8), np.float16)
    inputs, mask = (query, key, key, np.float32(1), np.float32(-1e9)), np.arange(256) < 200
    if form == "additive":
        sample = Sample(*inputs, None, mask * inputs[-1])
    else:
        sample = Sample(*inputs, mask, fills=form)
    check(op, sample, runner(Interpreter()))
    assert dot.call_count == 2  # scores and values, for one tile in four
