"""Ways to run a CUDA kernel outside a session, and the samples to run it on."""

import ctypes
import functools
from unittest import mock

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime import interpreter

from opwright.ops import catalog
from opwright.ops.cuda import Buffer, Context
from opwright.ops.cuda.compilation import specialize
from opwright.ops.cuda.context import host_inputs, run_kernel
from opwright.ops.record import DOMAIN, NUM_OUTPUTS
from opwright.verification.difference import TOLERANCES
from tests.ops.cuda.hard_cases import HARD_CASES
from tests.support import assert_same

OPS = [op for op in catalog.all_ops() if op.cuda and op.domain == DOMAIN]
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def samples_of(op):
    random = np.random.default_rng(0)
    for binding in filter(op.runs_in_session, op.bindings()):
        yield from op.samples(random, *binding.values())
    if op.name in HARD_CASES:
        yield from HARD_CASES[op.name](random)


def leaves(types):
    for kind in types:
        yield from leaves(kind) if isinstance(kind, tuple) else [kind]


def keywords_of(op, sample):
    return op.keywords(sample.attributes, sample.attributes.get(NUM_OUTPUTS, len(op.outputs)))


def check(op, sample, run):
    if sample.raises:
        with pytest.raises(Exception) as caught:
            run(op, sample)
        assert sample.raises in str(caught.value)
        return
    with np.errstate(all="ignore"):
        expected = op.evaluate(sample.inputs, keywords_of(op, sample))
    actual = run(op, sample)
    assert_same(actual, expected, 0 if op.moves_bits else TOLERANCES.get(expected[0].dtype, 0) / 4)
    if op.moves_bits:
        assert [each.tobytes() for each in actual] == [each.tobytes() for each in expected]


@functools.cache
def _as_python(function):
    return interpreter.InterpretedFunction(function).rewrite()


def interpret(variant, parameters, programs):
    """Run a variant on exactly the types and parameters that its machine code would get.

    TRITON_INTERPRET would rule out compiling in the same process, so this drives the interpreter.
    """
    constants, remaining = dict(variant.constants), iter(parameters)

    def argument(path, kind):
        if isinstance(kind, tuple):
            items = [argument((*path, index), item) for index, item in enumerate(kind)]
            return getattr(kind, "_make", tuple)(items)
        if kind == "constexpr":
            return constants[path]
        data, element = np.array([next(remaining)]), tl.str_to_ty(kind, None)
        data = data.view(np.uint64) if element.is_ptr() else data
        return tl.tensor(interpreter.TensorHandle(data, element), element)

    def call(function, *arguments, **keywords):
        return _as_python(function.fn)(*arguments, **keywords)

    arguments = [argument((index,), kind) for index, kind in enumerate(variant.types)]
    scopes = [interpreter._patch_lang(each.fn) for each in (tl.sum, variant.kernel)]
    try:
        with mock.patch.object(triton.JITFunction, "__call__", call), np.errstate(all="ignore"):
            interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
            for index in range(programs):
                interpreter.interpreter_builder.set_grid_idx(index, 0, 0)
                variant.kernel(*arguments)
    finally:
        for scope in reversed(scopes):
            scope.restore()


class Interpreter:
    def __init__(self):
        self.variants = []

    def launch(self, launch):
        self.variants.append(specialize(launch)[0])
        interpret(*specialize(launch), launch.programs)

    def read(self, buffer):
        data = ctypes.string_at(buffer.address, buffer.size * buffer.dtype.itemsize)
        return np.frombuffer(data, buffer.dtype).reshape(buffer.shape)


class GuardedContext(Context):
    """Buffers start as rubbish, and have margins that show a stray write."""

    MARGIN, RUBBISH = 256, 0xA5

    def __init__(self, backend, to_device, output_types):
        super().__init__(backend)
        self.to_device, self.output_types = to_device, output_types
        self.outputs, self.blocks = {}, []

    def upload(self, array):
        data = np.pad(
            np.frombuffer(array.tobytes(), "u1"), self.MARGIN, constant_values=self.RUBBISH
        )
        block, address = self.to_device(data)
        self.blocks.append(block)
        return Buffer(address + self.MARGIN, array.shape, array.dtype)

    def scratch(self, count, dtype):
        return self.upload(np.full(count * dtype.itemsize, self.RUBBISH, "u1").view(dtype))

    def output(self, index, shape):
        flat = self.scratch(int(np.prod(shape)), self.output_types[index])
        self.outputs[index] = Buffer(flat.address, tuple(map(int, shape)), flat.dtype)
        return self.outputs[index]

    def results(self):
        for block in self.blocks:
            assert (block[: self.MARGIN] == self.RUBBISH).all()
            assert (block[-self.MARGIN :] == self.RUBBISH).all()
        return [self.read(self.outputs[index]) for index in range(len(self.output_types))]


def _run(backend, to_device, op, sample):
    inputs, keywords = op.padded(sample.inputs), keywords_of(op, sample)
    binding = op.bind([None if data is None else data.dtype for data in inputs])
    types = op.output_types(binding, keywords.get(NUM_OUTPUTS, len(op.outputs)))
    ctx = GuardedContext(backend, to_device, types)
    placed = [
        data if data is None or operand.name in host_inputs(op) else ctx.upload(data)
        for operand, data in zip(op.inputs, inputs, strict=True)
    ]
    run_kernel(op, ctx, placed, keywords)
    return ctx.results()


def runner(backend, to_device=lambda data: (data, data.ctypes.data)):
    return functools.partial(_run, backend, to_device)
