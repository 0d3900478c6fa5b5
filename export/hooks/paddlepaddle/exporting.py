"""Running `paddle.jit.save` with the hooks in place, and then paddle2onnx."""

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir.passes.common as passes
import paddle
from paddle.static import InputSpec

from opwright.export.hooks.export import Export
from opwright.export.hooks.paddlepaddle.hooks import hooked
from opwright.models import dtypes, loading
from opwright.models.dtypes import Array
from opwright.models.errors import IllegalModelError, InputError, RunError

# For a dynamic axis that has no example. Many counts of pieces and of heads divide it.
_EXAMPLE_SIZE = 12
# paddle2onnx's optimisers would install packages of their own accord.
_DEFAULT_OPTIONS = {"opset_version": 17, "optimize_tool": None}
_CONVERT = (
    "import json, sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:4], **json.loads(sys.argv[4]))"
)


@contextlib.contextmanager
def exported(
    layer: Any, args: Any, input_spec: Sequence[Any] | None, path: Path, options: Mapping[str, Any]
) -> Iterator[Export]:
    """Export to `path`. The layer is in evaluation mode for as long as the block lasts."""
    if not isinstance(layer, paddle.nn.Layer):
        raise InputError(f"export_paddle needs a paddle.nn.Layer, not a {type(layer).__name__}")
    args = args if isinstance(args, tuple | list) else [args]
    specs = [_spec(given, index) for index, given in enumerate(input_spec or args)]
    if len(specs) != len(args):
        raise InputError(f"there are {len(args)} arguments, but input_spec has {len(specs)}")
    example = {spec.name: _example(given) for spec, given in zip(specs, args, strict=True)}

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        try:
            with paddle.no_grad():
                outputs = layer(*(paddle.to_tensor(feeds[spec.name]) for spec in specs))
        except Exception as error:  # the user's code may raise anything
            raise RunError(f"{type(error).__name__}: {error}") from error
        return [_to_array(each) for each in paddle.utils.flatten(outputs) if each is not None]

    modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
    layer.eval()
    try:
        try:
            run(example)
        except RunError as error:
            raise InputError(f"the layer fails on the example: {error}") from error
        _save(layer, specs, path)
        _convert(path, options)
        model = loading.load(path)
        passes.IdentityEliminationPass()(model)
        passes.RemoveUnusedNodesPass()(model)
        yield Export("Paddle", model, example, run)
    finally:
        for part, training in modes:
            part.training = training


def _spec(given: Any, index: int) -> InputSpec:
    if not isinstance(given, InputSpec | paddle.Tensor):
        raise InputError(f"argument {index} is a {type(given).__name__}, not a Tensor or InputSpec")
    name = given.name if isinstance(given, InputSpec) else None
    return InputSpec(given.shape, given.dtype, name or f"input_{index}")


def _example(given: Any) -> Array:
    if isinstance(given, paddle.Tensor):
        return _to_array(given)
    shape = [_EXAMPLE_SIZE if size < 0 else size for size in given.shape]
    dtype = _to_array(paddle.zeros([], given.dtype)).dtype
    random = np.random.default_rng(0)
    data = random.standard_normal(shape) if dtypes.is_float(dtype) else random.integers(0, 2, shape)
    return np.asarray(data).astype(dtype)


def _to_array(tensor: Any) -> Array:
    array = np.array(tensor)
    return array.view(dtypes.BFLOAT16) if array.dtype == dtypes.UINT16 else array


def _save(layer: Any, specs: Sequence[InputSpec], path: Path) -> None:
    # Saving leaves a static `forward` on each layer, which would hide Paddle's own results.
    forwards = [(part, vars(part).get("forward")) for part in layer.sublayers(include_self=True)]
    try:
        with hooked():
            paddle.jit.save(layer, str(path.with_suffix("")), list(specs))
    except Exception as error:  # Paddle passes on whatever the user's code raises
        raise IllegalModelError(f"paddle.jit.save failed: {error}") from error
    finally:
        for part, forward in forwards:
            vars(part).pop("forward", None)
            if forward is not None:
                part.forward = forward


def _convert(path: Path, options: Mapping[str, Any]) -> None:
    """In a process of its own, because paddle2onnx aborts on what it cannot translate."""
    files = [path.with_suffix(suffix) for suffix in (".json", ".pdiparams", ".onnx")]
    command = [sys.executable, "-u", "-W", "ignore", "-c", _CONVERT, *map(str, files)]
    command.append(json.dumps(_DEFAULT_OPTIONS | dict(options)))
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", cwd=path.parent
    )
    if done.returncode or not path.is_file() or not path.stat().st_size:
        # An abort prints a C++ backtrace under a ruled line.
        texts = (text.partition("\n-----")[0].strip() for text in (done.stdout, done.stderr))
        output = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(texts))
        # It does not always say which op it lacks.
        ops = sorted(set(re.findall(r'"#": ?"1\.(\w+)"', files[0].read_text(encoding="utf-8"))))
        raise IllegalModelError(f"paddle2onnx failed on the ops {', '.join(ops)}:\n{output}")
