"""What passes between opwright and a runner: a line of JSON, then the bytes of its tensors.

A runner's environment may have nothing but NumPy and an older Python, so this imports no more.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import IO, Any, Callable, NamedTuple  # noqa: UP035

import numpy as np

STRING = 8
# By ONNX's codes.
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in zip(  # noqa: B905
        (1, 2, 3, 4, 5, 6, 7, STRING, 9, 10, 11, 12, 13, 14, 15),
        "f4 u1 i1 u2 i2 i4 i8 O ? f2 f8 u4 u8 c8 c16".split(),
    )
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Packed(NamedTuple):
    """A tensor of a type that NumPy lacks, as ONNX stores it."""

    code: int
    shape: list[int]
    data: bytes


class Port(NamedTuple):
    """An input or an output of a model."""

    name: str
    code: int
    """ONNX's, for the type of its elements. 0 if it is no tensor."""
    shape: list[int | str | None] | None


class Model(NamedTuple):
    path: str
    inputs: list[Port]
    outputs: list[Port]
    allows_cpu: bool = False
    """Whether a provider may leave nodes to the CPU, as it does with shape arithmetic."""


# From the inputs by name, in the model's order, to the outputs.
Run = Callable[[Mapping[str, Any]], list[Any]]


def send(stream: IO[bytes], message: Any) -> None:
    blobs: list[bytes] = []

    def encode(data: Any) -> Any:
        if isinstance(data, (np.ndarray, np.generic)):
            if data.dtype.kind in "OSU":
                texts = [each.decode() if isinstance(each, bytes) else each for each in data.flat]
                return {"code": STRING, "shape": data.shape, "texts": texts}
            data = Packed(_CODES[data.dtype], list(data.shape), data.tobytes())
        if isinstance(data, Packed):
            blobs.append(data.data)
            return {"code": data.code, "shape": data.shape, "bytes": len(data.data)}
        if isinstance(data, dict):
            return {"items": [[key, encode(each)] for key, each in data.items()]}
        return [encode(each) for each in data] if isinstance(data, (list, tuple)) else data

    stream.write(json.dumps(encode(message)).encode() + b"\n")
    stream.writelines(blobs)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError if the other side has gone."""

    def decode(entry: dict[str, Any]) -> Any:
        if "items" in entry:
            return dict(entry["items"])
        if "texts" in entry:
            return np.array(entry["texts"], object).reshape(entry["shape"])
        if len(data := stream.read(entry["bytes"])) < entry["bytes"]:
            raise EOFError
        if entry["code"] not in DTYPES:
            return Packed(entry["code"], entry["shape"], data)
        return np.frombuffer(data, DTYPES[entry["code"]]).reshape(entry["shape"]).copy()

    if not (line := stream.readline()).endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=decode)
