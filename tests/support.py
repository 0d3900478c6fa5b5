"""What the tests share. The comparison here is independent of the product's own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime
from onnx import numpy_helper

import opwright
from opwright.models.runners import OnnxRuntimeRunner, quiet_options

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"


def parse(text, opset=18, ir_version=10, domains=()):
    """A model from ONNX's text syntax, without the header."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>{text}")


def as_proto(model):
    if isinstance(model, onnx.ModelProto):
        return model
    return onnx.load(model) if isinstance(model, Path) else model.to_proto()


def run_stock(model, feeds):
    """On onnxruntime without our kernels."""
    return OnnxRuntimeRunner(as_proto(model))(feeds)


def run_with_kernels(model, feeds):
    options = quiet_options()
    opwright.register(options)
    return OnnxRuntimeRunner(as_proto(model), options)(feeds)


def kernels_that_ran(model, feeds, folder):
    """The op of each node that onnxruntime's own profiler saw."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = opwright.InferenceSession(as_proto(model).SerializeToString(), options)
    session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    runs = [event for event in events if event["name"].endswith("_kernel_time")]
    return [_op_of(event["args"]["op_name"]) for event in runs]


def op_types(model):
    """Of the main graph and its subgraphs, without constants or the numbers of stored bodies."""
    graph = ir.from_proto(as_proto(model)).graph
    return [_op_of(node.op_type) for node in graph.all_nodes() if node.op_type != "Constant"]


def _op_of(name):
    return re.sub(r"__\d+$", "", name)


def assert_same(actual, expected, tolerance=0):
    """Count, dtype and shape, then values. NaNs are equal, and so are the two zeros."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(got, wanted, tolerance)
            continue
        assert got.dtype == wanted.dtype
        assert got.shape == wanted.shape
        if "float" in wanted.dtype.name:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def data_sets(case):
    """The inputs and the expected outputs of a folder in ONNX's backend-test layout."""
    graph = onnx.load(case / "model.onnx").graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]

    def read(path, value):
        if value.type.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        return numpy_helper.to_array(onnx.load_tensor(path))

    folders = sorted(case.glob("test_data_set_*"))
    assert folders
    for folder in folders:
        feeds = {v.name: read(folder / f"input_{i}.pb", v) for i, v in enumerate(inputs)}
        yield feeds, [read(folder / f"output_{i}.pb", v) for i, v in enumerate(graph.output)]


def to_torch(array):
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def from_torch(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.contiguous().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def cli(*arguments, cwd=None):
    """Run the real command in a process of its own."""
    command = [Path(sys.executable).with_name("opwright"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=cwd)


def python(code, *arguments, env=None, timeout=240):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)
