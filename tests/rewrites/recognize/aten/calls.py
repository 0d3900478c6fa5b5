"""Calls of every ATen operator that has an entry. Each is tried on each overload that takes it."""

import torch

INDEX, OFFSETS = torch.tensor([2, 0, 1, 2]), torch.tensor([0, 1, 1, 4])
MASK = torch.tensor([True, False, False, True])
CPU, DOUBLE = torch.device("cpu"), torch.float64


def call(*arguments, **keywords):
    return arguments, keywords


def _quantized(x):
    return torch.quantize_per_tensor(x, 0.1, 3, torch.qint8)


def _scalar(y):
    return torch.tensor(2).to(y.dtype)


def _row(y):
    return torch.tensor([1, 3, 2, 5]).to(y.dtype)


def _attention(x, y):
    # PyTorch's own attention kernels disagree with each other on inputs that are not finite.
    q, k = (each.nan_to_num(0, 50, -50)[None, None] for each in (x, y))
    return [
        call(q, k, k),
        call(q, k, k, is_causal=True, scale=0.3),
        call(q, k, k, MASK[: len(y)][None]),
        call(q, k, k, MASK[: len(x), None]),
        call(q.repeat(1, 2, 1, 1), k, k, enable_gqa=True),
    ]


def _bags(x, y):
    return [
        call(x, INDEX, OFFSETS),
        call(x, INDEX, OFFSETS, mode=1, include_last_offset=True),
        call(x, INDEX, OFFSETS, mode=2),
        call(x, INDEX, OFFSETS, False, 0, False, _row(y), False, None),
        call(x, INDEX, OFFSETS, False, 1, False, None, False, 2),
    ]


# `x` and `y` have four columns, and three rows or none.
_GROUPS = {
    """abs alias bitwise_not ceil clone contiguous cos detach dim erf exp floor isinf isnan
    lift_fresh log logical_not mT neg numel numpy_T reciprocal relu relu6 resolve_conj resolve_neg
    round rsqrt sigmoid silu sin sqrt square t tanh""": lambda x, y: [call(x)],
    """__and__ __iand__ __ior__ __ixor__ __or__ __xor__ bitwise_and bitwise_or bitwise_xor clamp_max
    clamp_min eq floor_divide ge gt le lt mul multiply ne remainder true_divide""": lambda x, y: [
        *(call(x, y), call(x, 3), call(x, -0.75), call(3, y), call(_scalar(y), 2.5)),
    ],
    "expand_as logical_and logical_or logical_xor maximum minimum": lambda x, y: [call(x, y)],
    "reshape_as view_as": lambda x, y: [call(x, y.t())],
    "type_as": lambda x, y: [call(x, y.double()), call(x, y > 0)],
    "add sub rsub": lambda x, y: [
        call(x, y),
        call(x, y, alpha=2),
        call(x, 0.5),
        call(x, 3, alpha=2),
    ],
    "div divide": lambda x, y: [
        call(x, other, **options)
        for other in (y, 3)
        for options in ({}, *({"rounding_mode": mode} for mode in (None, "floor", "trunc")))
    ],
    "floordiv": lambda x, y: [call(-7, 2)],
    "__not__": lambda x, y: [call(True)],
    "pow": lambda x, y: [
        call(x, y),
        call(x, 3),
        call(x, 0),
        call(x, 0.5),
        call(x, -0.5),
        call(2.0, y),
    ],
    "outer dot": lambda x, y: [call(x.flatten(), y.flatten())],
    "clamp clip": lambda x, y: [
        call(x, 1),
        call(x, max=0.5),
        call(x, 3, 1),
        call(x, y),
        call(x, max=y),
    ],
    "hardtanh": lambda x, y: [call(x), call(x, max_val=3), call(x, 0.5, 2.5)],
    "where": lambda x, y: [call(MASK, a, b) for a in (x, 1.5) for b in (y, 2)],
    "masked_fill fill": lambda x, y: [
        call(x, *mask, value) for mask in ([MASK], []) for value in (3, -0.5, _scalar(y))
    ],
    "leaky_relu": lambda x, y: [call(x), call(x, 2.5)],
    "gelu": lambda x, y: [call(x), call(x, approximate="tanh")],
    "softplus": lambda x, y: [call(x), call(x, -2), call(x, 2, 1), call(x, threshold=1000)],
    "elu": lambda x, y: [call(x), call(x, 0.5, 2, 3), call(x, input_scale=-2)],
    "alpha_dropout dropout feature_dropout": lambda x, y: [call(x, 0.5, False), call(x, 0.0, True)],
    "to": lambda x, y: [
        *(call(x), call(x, DOUBLE), call(x, y > 0), call(x, CPU), call(x, CPU, DOUBLE, copy=True)),
        call(x, dtype=DOUBLE, layout=torch.strided),
    ],
    "glu size unbind": lambda x, y: [call(x), call(x, 1), call(x, -1)],
    "len": lambda x, y: [call(x), call([x, y])],
    "__getitem__": lambda x, y: [call([x, y], -1)],
    "append": lambda x, y: [call([x], y)],
    "_unsafe_view reshape view": lambda x, y: [call(x, [-1]), call(x, [2, -1, 2])],
    "flatten": lambda x, y: [call(x), call(x[None], 1), call(x[None], end_dim=1)],
    "unflatten": lambda x, y: [call(x, 1, [2, 2]), call(x, -1, [-1, 1])],
    "unsqueeze": lambda x, y: [call(x, 0), call(x, -1)],
    "squeeze": lambda x, y: [
        call(x[None, :, None], *dim) for dim in ([], [0], [1], [[0, -2]], [[]])
    ],
    "permute flip": lambda x, y: [call(x, [-1, 0]), call(x, [1]), call(x, [])],
    "transpose swapaxes swapdims movedim moveaxis": lambda x, y: [
        *(call(x[None], 0, -1), call(x[None], [0, 1], [2, 0])),
    ],
    "broadcast_to expand": lambda x, y: [call(x, [2, -1, 4]), call(x[:, :1], [-1, 0])],
    "repeat": lambda x, y: [call(x, [2, 1, 2]), call(x, [1, 0])],
    "repeat_interleave": lambda x, y: [call(x, 2), call(x, 3, dim=1), call(x, torch.tensor(2), 0)],
    "roll": lambda x, y: [call(x, [5]), call(x, [1, -1], [0, 1])],
    "pad": lambda x, y: [
        *(call(x, [1, -1, 2, 0]), call(x, [1, 0], value=2.0)),
        *(call(x, [2, 1], "reflect"), call(x, [2, 1], "replicate")),
    ],
    "slice": lambda x, y: [
        *(call(x), call(x, 1, -3), call(x, end=2), call(x, 1, 1, 9, 2), call([4, 5, 6], 1)),
    ],
    "narrow": lambda x, y: [call(x, 1, -3, 2), call(x, 1, torch.tensor(1), 0)],
    "select": lambda x, y: [call(x, 1, -1)],
    "index_select": lambda x, y: [call(x, 1, INDEX), call(x, -1, INDEX[0])],
    "gather": lambda x, y: [call(x, 1, (y > 0).long()), call(x, 0, INDEX[None, :2])],
    "index": lambda x, y: [call(x, [INDEX]), call(x, [INDEX, INDEX[:, None]]), call(x, [y > 0])],
    "tril triu": lambda x, y: [call(x), call(x, -1), call(x, diagonal=2)],
    "zeros ones": lambda x, y: [call([2, 0]), call([], dtype=x.dtype), call([2], device=CPU)],
    "zeros_like ones_like": lambda x, y: [call(x), call(x, dtype=DOUBLE)],
    "new_zeros new_ones": lambda x, y: [call(x, [2]), call(x, [2], dtype=DOUBLE)],
    "full": lambda x, y: [
        call([2], 3),
        call([2], 0.1),
        call([2], True),
        call([2], 3, dtype=x.dtype),
    ],
    "full_like": lambda x, y: [call(x, 2.5), call(x, 0.1, dtype=DOUBLE)],
    "new_full": lambda x, y: [call(x, [2], 2.5), call(x, [2], 0.1, dtype=DOUBLE)],
    "arange": lambda x, y: [
        *(call(4), call(2.5), call(1, 5, dtype=x.dtype), call(5, 0, -2), call(0, 1, step=0.3)),
    ],
    "sum mean": lambda x, y: [
        *(call(x), call(x, dtype=DOUBLE), call(x, [0]), call(x, []), call(x, None, True)),
        call(x, [-1], keepdim=True, dtype=DOUBLE),
    ],
    "all any amax amin argmax argmin": lambda x, y: [
        *(call(x), call(x, 0), call(x, -1, True), call(x, [0, 1]), call(x, [])),
        *(call(x, keepdim=True), call(_scalar(y), 0)),
    ],
    "max min": lambda x, y: [call(x), call(x, y), call(x, 1), call(x, 0, keepdim=True)],
    "std var": lambda x, y: [
        *(call(x), call(x, False), call(x, [1]), call(x, [0], False, True), call(x, correction=0)),
        *(call(x, [1], correction=2, keepdim=True), call(x, [0], correction=5)),
    ],
    "cumsum log_softmax softmax": lambda x, y: [
        *(call(x, 0), call(x, -1), call(x, 1, dtype=DOUBLE), call(_scalar(y), 0)),
    ],
    "linalg_vector_norm": lambda x, y: [
        call(x),
        call(x, 1, [0], True),
        call(x, dim=[1], dtype=DOUBLE),
    ],
    "matmul mm": lambda x, y: [call(x, y.t()), call(x.t(), y), call(x, _row(y))],
    "bmm": lambda x, y: [call(x[None], y.t()[None])],
    "mv": lambda x, y: [call(x, _row(y))],
    "linear": lambda x, y: [call(x, y), call(x, y, y[:, 0])],
    "addmm": lambda x, y: [call(y[:, 0], x, y.t(), **k) for k in ({}, {"beta": 0}, {"alpha": 3})],
    "baddbmm": lambda x, y: [call(y[:, 0], x[None], y.t()[None], **k) for k in ({}, {"beta": 2})],
    "einsum": lambda x, y: [call("ik, jk -> ij", [x, y]), call("ij->j", [x])],
    "layer_norm": lambda x, y: [
        call(x, [4]),
        call(x, [4], _row(y), _row(y)),
        call(x, [4], eps=0.5),
    ],
    "rms_norm": lambda x, y: [call(x, [4]), call(x, [4], _row(y), 0.5)],
    "batch_norm": lambda x, y: [
        call(x, affine, affine, _row(y), _row(y), False, 0.1, 0.5, True)
        for affine in (None, _row(y))
    ],
    "scaled_dot_product_attention": _attention,
    "embedding": lambda x, y: [call(x, INDEX), call(x, INDEX[None].int(), padding_idx=2)],
    "embedding_bag": _bags,
    "cat concat concatenate stack": lambda x, y: [call([x, y]), call([x, y.double()], dim=-1)],
    "hstack vstack": lambda x, y: [call([x, y]), call([_row(x), _row(y)])],
    "chunk unsafe_chunk split unsafe_split split_with_sizes unsafe_split_with_sizes": lambda x, y: [
        *(call(x, 2), call(x, 3, 1), call(x, [1, 2]), call(x, [1, 0, 3], dim=-1)),
    ],
    "tensor_split": lambda x, y: [call(x, 2), call(x, [3, 1], dim=1), call(x, torch.tensor(3), 1)],
    "hsplit vsplit dsplit": lambda x, y: [
        call(torch.stack([x, y], 2).transpose(0, 1)[:, :2], cuts) for cuts in (2, [1, -1])
    ],
    "quantize_per_tensor": lambda x, y: [
        call(x, 0.1, 3, torch.qint8),
        call(x, torch.tensor(0.1), torch.tensor(3), torch.quint8),
    ],
    "_make_per_tensor_quantized_tensor": lambda x, y: [call((x > 0).to(torch.uint8), 0.5, 3)],
    "dequantize int_repr": lambda x, y: [call(_quantized(x))] if x.dtype == torch.float32 else [],
}
CALLS = {name: make for names, make in _GROUPS.items() for name in names.split()}
