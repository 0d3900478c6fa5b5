"""Running `torch.onnx.export` with the hooks in place."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from opwright.export.hooks.export import Export
from opwright.export.hooks.pytorch.capture import NUMPY_TYPES, Capture
from opwright.export.hooks.pytorch.dynamo import DynamoCapture
from opwright.export.hooks.pytorch.split_record import SplitRecord
from opwright.export.hooks.pytorch.torchscript import TorchScriptCapture
from opwright.models import loading
from opwright.models.dtypes import Array
from opwright.models.errors import IllegalModelError, InputError, OpwrightError, RunError

_TORCH_TYPES = {numpy_type: torch_type for torch_type, numpy_type in NUMPY_TYPES.items()}
_NUMBERS = (bool, int, float)


@contextlib.contextmanager
def exported(
    module: torch.nn.Module, args: Any, path: Path, options: Mapping[str, Any]
) -> Iterator[Export]:
    """Export to `path`. The module is in evaluation mode for as long as the block lasts."""
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"export_torch needs the eager torch.nn.Module, not a {type(module).__name__}, "
            "in which the calls that it captures are already translated"
        )
    options = dict(options)
    args, kwargs = args if isinstance(args, tuple) else (args,), options.pop("kwargs", None)
    if not kwargs and args and isinstance(args[-1], dict):  # as torch.onnx.export reads them
        args, kwargs = args[:-1], args[-1]
    try:
        inspect.signature(torch.onnx.export).bind(module, args, path, **options)
        call = inspect.signature(module.forward).bind(*args, **kwargs or {})
    except TypeError as error:
        raise InputError(f"the arguments do not fit: {error}") from error
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.inference_mode(False):  # inference mode would hide in-place writes
            yield _export(module, call, path, options)
    finally:
        for part, training in modes.items():
            part.training = training


def _export(
    module: torch.nn.Module, call: inspect.BoundArguments, path: Path, options: dict[str, Any]
) -> Export:
    try:
        _, splits = _run(module, (call.args, call.kwargs))
    except RunError as error:
        raise InputError(f"the module fails on the example: {error}") from error
    is_dynamo = options.get("dynamo", True)
    capture = DynamoCapture if is_dynamo else TorchScriptCapture
    with _hooked(module, functools.partial(capture, splits.writes_after_split)):
        write = _write_with_dynamo if is_dynamo else _write_with_torchscript
        example, names = write(module, call, path, options)
    leaves, layout = pytree.tree_flatten(example)

    def run(feeds: Mapping[str, Array]) -> list[Array]:
        given = [
            _like(leaf, feeds[names[index]]) if index in names else leaf
            for index, leaf in enumerate(leaves)
        ]
        outputs, other_splits = _run(module, pytree.tree_unflatten(given, layout))
        other_splits.require_counts_of(splits)
        return outputs

    feeds = {name: _to_array(leaves[index]) for index, name in names.items()}
    return Export("PyTorch", loading.load(path), feeds, run, _limits(options))


def _write_with_dynamo(
    module: torch.nn.Module, call: inspect.BoundArguments, path: Path, options: dict[str, Any]
) -> tuple[Any, dict[int, str]]:
    """Return the call's arguments, and the input's name for each leaf of them that is one."""
    options = {"external_data": False, "verbose": False} | options
    program = torch.onnx.export(module, (*call.args, dict(call.kwargs)), path, **options)
    kinds = torch.export.graph_signature
    positions = [
        index
        for index, spec in enumerate(
            spec
            for spec in program.exported_program.graph_signature.input_specs
            if spec.kind == kinds.InputKind.USER_INPUT
        )
        if not isinstance(spec.arg, kinds.ConstantArgument)
    ]
    names = [value.name for value in program.model.graph.inputs]
    return program.exported_program.example_inputs, dict(zip(positions, names, strict=False))


def _write_with_torchscript(
    module: torch.nn.Module, call: inspect.BoundArguments, path: Path, options: dict[str, Any]
) -> tuple[Any, dict[int, str]]:
    call.apply_defaults()
    example = (call.args, call.kwargs)
    positions = [index for index, leaf in enumerate(pytree.tree_leaves(example)) if _is_data(leaf)]
    # Unused inputs are dropped, so only names can tell which are left.
    names = list(options.get("input_names") or ())
    names += [f"input_{index}" for index in range(len(names), len(positions))]
    options = options | {"input_names": names}
    torch.onnx.export(module, (*call.args, dict(call.kwargs)), str(path), **options)
    return example, dict(zip(positions, names, strict=False))


@contextlib.contextmanager
def _hooked(module: torch.nn.Module, new_capture: Callable[[], Capture]) -> Iterator[None]:
    """Capture inside `forward` alone, so that the exporter's own calls are left as they are."""
    forward, own_forward = module.forward, vars(module).get("forward")
    refusals: list[OpwrightError] = []

    @functools.wraps(forward)
    def captured(*args: Any, **kwargs: Any) -> Any:
        if refusals:  # the exporter is trying again by another route
            raise refusals[0]
        capture = new_capture()
        try:
            with capture:
                outputs = forward(*args, **kwargs)
        except OpwrightError as refusal:
            refusals.append(refusal)
            raise
        return capture.finish(outputs)

    module.forward = captured
    try:
        with warnings.catch_warnings():
            # Our hooks' constants trigger these warnings, and other sizes are checked anyway.
            warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module="opwright")
            yield
    except (RuntimeError, ValueError) as error:
        if refusals:
            raise refusals[0] from None
        raise IllegalModelError(f"torch.onnx.export failed: {error}") from error
    finally:
        del module.forward
        if own_forward is not None:
            module.forward = own_forward


def _run(module: torch.nn.Module, call: Any) -> tuple[list[Array], SplitRecord]:
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, call)
    try:
        with torch.no_grad(), SplitRecord() as splits:
            outputs = module(*args, **kwargs)
    except Exception as error:  # the user's code may raise anything
        raise RunError(f"{type(error).__name__}: {error}") from error
    return [_to_array(leaf) for leaf in pytree.tree_leaves(outputs) if _is_data(leaf)], splits


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, *_NUMBERS))


def _to_array(leaf: Any) -> Array:
    if isinstance(leaf, _NUMBERS):
        return np.array(leaf)
    tensor = leaf.detach().cpu()
    tensor = tensor.int_repr() if tensor.is_quantized else tensor
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if tensor.dtype not in NUMPY_TYPES:
        raise InputError(f"an input or output of {tensor.dtype} is not supported")
    data = tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    array: Array = data.numpy().view(NUMPY_TYPES[tensor.dtype]).reshape(tensor.shape)
    return array


def _like(leaf: Any, array: Array) -> Any:
    """`array`, converted to the type that this argument has in the example."""
    if isinstance(leaf, _NUMBERS):
        return array.item()
    data = torch.from_numpy(array.flatten().view(np.uint8))
    tensor = data.view(_TORCH_TYPES[array.dtype]).reshape(array.shape).to(leaf.device)
    if leaf.is_quantized:
        return torch._make_per_tensor_quantized_tensor(tensor, leaf.q_scale(), leaf.q_zero_point())
    return torch.view_as_complex(tensor) if leaf.is_complex() else tensor


def _limits(options: Mapping[str, Any]) -> dict[str, range]:
    dims: Sequence[Any] = pytree.tree_leaves(options.get("dynamic_shapes"))
    return {
        dim.__name__: range(int(dim.min), int(min(dim.max, np.iinfo(np.int32).max)) + 1)
        for dim in dims
        if isinstance(dim, torch.export.Dim)
    }
