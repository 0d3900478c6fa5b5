"""Small models of MatMulNBits nodes."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import parse


class Weights:
    """Writes MatMulNBits nodes in ONNX's text syntax, and keeps their random weights."""

    def __init__(self, bits=4, block=32, level=4, zeros=None, dtype=np.float32):
        self.bits, self.block, self.level, self.zeros, self.dtype = bits, block, level, zeros, dtype
        self.random, self.tensors = np.random.default_rng(0), {}

    def add(self, array):
        name = f"w{len(self.tensors)}"
        self.tensors[name] = array
        return name

    def normal(self, *shape, scale=1):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def vector(self, size):
        return self.add(self.normal(size))

    def product(self, x, depth, columns, bias=False):
        bits, blocks = self.bits, -(-depth // self.block)
        codes = self.random.integers(0, 256, (columns, blocks, self.block * bits // 8), np.uint8)
        scales = self.normal(columns, blocks, scale=2 ** (2 - bits) / depth**0.5)
        inputs = [x, self.add(codes), self.add(scales), '""', '""']
        if self.zeros == "packed":
            shape = columns, -(-blocks * bits // 8)
            inputs[3] = self.add(self.random.integers(0, 256, shape, np.uint8))
        elif self.zeros == "float":
            inputs[3] = self.add(self.normal(columns, blocks) + 8)
        inputs += [self.vector(columns)] if bias else []
        while inputs[-1] == '""':
            inputs.pop()
        sizes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {self.block}"
        attributes = f"{sizes}, accuracy_level = {self.level}"
        return f"com.microsoft.MatMulNBits<{attributes}>({', '.join(inputs)})"

    def model(self, text):
        kind = onnx.TensorProto.DataType.Name(
            onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        )
        model = parse(text.replace("T[", f"{kind.lower()}["), 21, domains=["com.microsoft"])
        tensors = (numpy_helper.from_array(array, name) for name, array in self.tensors.items())
        model.graph.initializer.extend(tensors)
        return model
