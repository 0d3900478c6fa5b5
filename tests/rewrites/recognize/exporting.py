"""Exporting with PyTorch, and comparing the rewritten model with eager PyTorch."""

import io
import warnings

import numpy as np
import onnx
import torch

import opwright
from opwright.models import loading
from opwright.models.interpreter import Interpreter
from opwright.rewrites.engine.references import find_reference
from tests.support import assert_same, from_torch, op_types, run_stock

TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-7}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def tensor(*shape, dtype=torch.float32):
    """Of both signs where the dtype has them, and never zero unless it is bool."""
    random = torch.Generator().manual_seed(sum(shape) + len(shape))
    data = torch.randn(shape, generator=random, dtype=torch.float64)
    if dtype == torch.bool:
        return data > 0
    if not dtype.is_floating_point:
        data = data * 4 + data.sign()
    return (data.abs() if dtype == torch.uint8 else data).to(dtype)


def export(function, runs, mode="ONNX_ATEN", opset=17, script=False):
    """The first run is the example. An axis is dynamic if its size differs in another run."""
    names = [f"input{index}" for index in range(len(runs[0]))]
    dynamic = {
        name: {
            axis: f"{name}_{axis}"
            for axis, sizes in enumerate(zip(*(each.shape for each in column), strict=True))
            if len(set(sizes)) > 1
        }
        for name, column in zip(names, zip(*runs, strict=True), strict=True)
    }
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = function if isinstance(function, torch.nn.Module) else Call(function)
        torch.onnx.export(
            torch.jit.script(function) if script else module.eval(),
            tuple(each.clone() for each in runs[0]),
            file,
            dynamo=False,
            opset_version=opset,
            operator_export_type=getattr(torch.onnx.OperatorExportTypes, mode),
            input_names=names,
            dynamic_axes=dynamic,
        )
    return onnx.load_from_string(file.getvalue())


def feeds_for(model, run):
    given = {f"input{index}": from_torch(each) for index, each in enumerate(run)}
    return {value.name: given[value.name] for value in model.graph.input}


def _flattened(items):
    if isinstance(items, list | tuple):
        return [leaf for item in items for leaf in _flattened(item)]
    return [items]


def assert_like_eager(function, runs, **options):
    """Check both the rewritten model and the NumPy references, and return the rewrite."""
    model = export(function, runs, **options)
    result = opwright.rewrite(model, verify=False)
    rewritten = result.to_proto()
    onnx.checker.check_model(rewritten)
    assert [entry.domain for entry in rewritten.opset_import if entry.domain != "prim"] == [""]
    interpreter = Interpreter(loading.load(model), find_reference)
    for run in runs:
        with torch.no_grad():
            eager = _flattened(function(*(each.clone() for each in run)))
        expected = [from_torch(torch.as_tensor(each)) for each in eager]
        feeds = feeds_for(model, run)
        for label, actual in (
            ("rewritten", run_stock(rewritten, feeds)),
            ("NumPy", interpreter(feeds)),
        ):
            pairs = zip(_flattened(actual), expected, strict=True)
            for index, (got, wanted) in enumerate(pairs):
                try:
                    assert_same([np.asarray(got)], [wanted], TOLERANCES.get(wanted.dtype.name, 0))
                except AssertionError as error:
                    raise AssertionError(
                        f"{label} output {index}: {got!r} != {wanted!r}"
                    ) from error
    return result


def sequence_ops(model):
    return [name for name in op_types(model) if "Sequence" in name or name in ("Loop", "If")]
