"""What LowBitLinear means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.activations import ACTIVATIONS, Name
from opwright.ops.builtin.low_bit_linear import packing
from opwright.ops.builtin.norm import definition as norm
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value


def check_input(rank: int, size: int, depth: int) -> None:
    """Shared with the kernel, like `check_up`."""
    require(rank > 0, "x needs at least one axis")
    require(size == depth, "x has depth {}, but the weights have {}", size, depth)


def check_up(has_weights: bool, has_scales: bool, has_more: bool, has_floats: bool) -> None:
    is_whole = has_weights == has_scales and (has_weights or not has_more)
    require(is_whole, "up and up_scales need each other, and the other inputs of up need both")
    require(not (has_weights and has_floats), "up cannot go with float_zero_points")


def _affine(rows: Array, matrix: tuple[Any, ...], columns: int, bits: int, block: int) -> Array:
    weights, scales, zero_points, float_zero_points, bias = matrix
    blocks = rows.shape[-1] // block
    sizes: Any = tuple(-1 if each is None else each.size for each in matrix)
    packing.check_sizes(columns, blocks, bits, block, sizes)
    zeros = np.float32(2 ** (bits - 1)) if float_zero_points is None else float_zero_points
    if zero_points is not None:
        zeros = packing.unpack(zero_points, bits, columns)[:, :blocks]
    codes = packing.unpack(weights, bits, columns * blocks).astype(np.float32)
    exact = (codes - zeros.reshape(-1, 1)) * scales.reshape(-1, 1)
    product: Array = rows @ exact.reshape(columns, -1).T
    return product if bias is None else product + bias.ravel()


def reference(
    x: Array,
    weights: Array,
    scales: Array,
    zero_points: Array | None = None,
    float_zero_points: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    norm_scale: Array | None = None,
    up: Array | None = None,
    up_scales: Array | None = None,
    up_zero_points: Array | None = None,
    up_bias: Array | None = None,
    *,
    depth: int,
    columns: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    activation: Name = "none",
    epsilon: float = 1e-5,
) -> Array:
    """[LinearLayer](linear_layer.md) on weights of 4 or 8 bits, after an optional RMS norm.

    The weights are stored as for onnxruntime's MatMulNBits: for each column, whole blocks of
    `block_size` unsigned codes, with the low bits of a byte first. A weight is
    `(code - zero point) * scale`, with a scale and a zero point for each block. `zero_points` are
    packed like the codes, with each column starting on a byte; without them or `float_zero_points`,
    they are `2 ** (bits - 1)`. With `norm_scale`, `x` first goes through [Norm](norm.md) with a
    `centre` of 0.

    At an `accuracy_level` of 4, and without `float_zero_points`, each block of a row is then
    rounded to multiples of 1/127 of its largest magnitude. Longer blocks are rounded in parts of
    256. onnxruntime's MatMulNBits, which is the decomposition, does the same if the weights are
    constants. At any other level the arithmetic is float32.
    """
    packing.check_format(depth, columns, bits, block_size)
    check_input(x.ndim, (1, *x.shape)[-1], depth)
    has_floats = float_zero_points is not None
    has_more = up_zero_points is not None or up_bias is not None
    check_up(up is not None, up_scales is not None, has_more, has_floats)
    rows = x if norm_scale is None else norm.reference(x, norm_scale, epsilon=epsilon, centre=0)
    rows = np.pad(rows, [*[(0, 0)] * (x.ndim - 1), (0, -depth % block_size)])
    if accuracy_level == packing.INT8_ACTIVATIONS and not has_floats:
        rows = packing.rounded(rows, block_size)
    matrix = weights, scales, zero_points, float_zero_points, bias
    result = _affine(rows, matrix, columns, bits, block_size)
    result = ACTIVATIONS[activation].reference(result).astype(np.float32)
    if up is not None:
        second = up, up_scales, up_zero_points, None, up_bias
        result = result * _affine(rows, second, columns, bits, block_size)
    if residual is not None:
        require(residual.shape == result.shape, "residual must have the shape of the result")
        result = result + residual
    return result


def shapes(x: Spec, *others: Spec | None, columns: int, **attributes: Any) -> list[Shape]:
    return [(*x.shape[:-1], columns)]


def decompose(
    g: Builder, x: Value, *others: Value | None, activation: Name, epsilon: float, **layout: int
) -> Value:
    """MatMulNBits itself, which onnxruntime prepacks, and which other targets have lowered."""
    from onnx_ir.convenience import convert_attributes

    weights, scales, zero_points, float_zero_points, bias, residual, norm_scale, *up = others
    depth, columns = layout.pop("depth"), layout.pop("columns")
    bits, block_size = layout["bits"], layout["block_size"]
    packing.check_format(depth, columns, bits, block_size)
    attributes, blocks = {"K": depth, "N": columns, **layout}, -(-depth // block_size)
    if norm_scale is not None:
        x = norm.decompose(g, x, norm_scale, None, None, epsilon=epsilon, centre=0)

    def shaped(value: Value | None, *shape: int) -> Value | None:
        """onnxruntime asks for these shapes, where the op only counts elements."""
        return value if value is None or g.shape(value) == shape else g.Reshape(value, list(shape))

    def affine(*matrix: Value | None) -> Value:
        codes, *grid, vector = matrix
        inputs = [
            x,
            shaped(codes, columns, blocks, block_size * bits // 8),
            *grid,
            None,
            shaped(vector, columns),
        ]
        return g.emit("com.microsoft", "MatMulNBits", inputs, convert_attributes(attributes), 1)[0]

    result = affine(weights, scales, zero_points or float_zero_points, bias)
    result = ACTIVATIONS[activation].decompose(g, result)
    result = result if up[0] is None else g.Mul(result, affine(*up))
    return result if residual is None else g.Add(result, residual)


def samples(random: np.random.Generator) -> Iterator[Sample]:
    def normal(*shape: int) -> Array:
        return random.standard_normal(shape, np.float32)

    def matrix(depth: int, columns: int, bits: int, block_size: int) -> list[Array]:
        """Weights, scales and zero points."""
        blocks = -(-depth // block_size)
        codes = random.integers(0, 2**bits, (columns, blocks, block_size + 1), np.uint8)
        scales = normal(columns, blocks) / np.float32(2**bits * depth**0.5)
        return [packing.pack(codes[..., 1:], bits), scales, packing.pack(codes[..., 0], bits)]

    # Each choice of present inputs is a kernel to compile, so there are few of them.
    given: dict[str, Any] = {"depth": 16, "columns": 3, "bits": 4, "block_size": 16}
    x, (weights, scales, _) = normal(2, 16), matrix(**given)
    yield Sample(x, weights, scales, **given)
    yield Sample(x[:0], weights, scales, **given)
    yield Sample(x[:, 1:], weights, scales, **given, raises="x has depth 15")
    yield Sample(x, weights[1:], scales, **given, raises="weights must have 24 bytes")
    yield Sample(x, weights, scales[1:], **given, raises="scales must have")
    yield Sample(x, weights, scales, **given | {"bits": 3}, raises="bits must be")
    yield Sample(x, weights, scales, **given | {"block_size": 24}, raises="block_size must be")
    for bits, block_size, level in ((4, 32, 4), (4, 128, 0), (8, 16, 4), (8, 512, 1)):
        given = {"depth": 600, "columns": 83, "bits": bits, "block_size": block_size}
        first, second, bias = matrix(**given), matrix(**given), normal(83)
        given["accuracy_level"] = level
        for rows in ((), (2, 7)):
            # Rounding leaves these as they are, for onnxruntime rounds only with constant weights.
            x = random.integers(-127, 128, (*rows, 600)).astype(np.float32) / 64
            x[..., :: packing.SMALLEST_BLOCK] = 127 / 64
            yield Sample(x, *first[:2], **given)
            scale = np.sign(normal(600)) / 2
            others = None, bias, normal(*rows, 83), scale, *second, -bias
            yield Sample(x, *first, *others, **given, activation="silu")


_MATRIX = {"scales": np.float32, "zero_points": np.uint8}
LOW_BIT_LINEAR = define_op(
    "LowBitLinear",
    inputs={
        **{"x": np.float32, "weights": np.uint8, **_MATRIX},
        **dict.fromkeys(("float_zero_points", "bias", "residual", "norm_scale"), np.float32),
        **{"up": np.uint8, **{f"up_{name}": each for name, each in _MATRIX.items()}},
        "up_bias": np.float32,
    },
    outputs={"y": np.float32},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.low_bit_linear.cpu:low_bit_linear",
    samples=samples,
    row_inputs=("x", "residual"),
)
