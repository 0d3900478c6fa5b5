"""The launch path, from a real session down to a stand-in driver."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import opwright
from opwright.graph.sample_models import sample_model
from opwright.models.errors import InputError, RunError
from opwright.models.runners import OnnxRuntimeRunner, quiet_options
from opwright.ops import catalog
from opwright.ops.bridge import nodes
from opwright.ops.bridge.cuda_nodes import CPU_BESIDE_CUDA, CUDA
from opwright.ops.bridge.registration import register_for
from opwright.ops.builtin.linear_layer.definition import LINEAR_LAYER
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.cuda.hosts import host_inputs
from opwright.ops.machine import cuda_availability as availability
from opwright.ops.record import Sample
from opwright.tools.gpu.direct import DirectNode
from opwright.tools.gpu.memories import GuardedMemory
from opwright.tools.gpu.samples import samples_of
from opwright.tools.gpu.stand_in import CUDA_KERNELS_ON_HOST
from tests.ops.cuda.samples import check, each_op

ONE = np.float32(1)
FILL = Sample(np.arange(3, dtype=np.float32), [True, False, True], np.float32(7))
SPARSE = Sample([[2], [0]], np.float32([1, 2]), [4], np.float32(7))


def open_session(model, providers=(CUDA_KERNELS_ON_HOST,)):
    options = quiet_options()
    register_for(options, *providers)
    return OnnxRuntimeRunner(model, options)


def run_in_session(op, sample, providers=(CUDA_KERNELS_ON_HOST,)):
    model, feeds = sample_model(op, sample, dynamic=True)
    return open_session(model, providers)(feeds)


def test_a_fused_file_reaches_the_driver_under_its_bodys_name(driver):
    model, feeds = sample_model(MASKED_FILL, FILL, dynamic=True)
    fused = opwright.rewrite(model, fuse=True, verify=False).to_proto()
    assert fused.graph.node[0].op_type == "MaskedFill__1"
    open_session(fused)(feeds)
    assert len(driver.launched) == 1


@each_op
def test_a_session_reaches_the_driver(op, driver, did):
    samples, waits = list(samples_of(op)), driver.count("waits")
    for sample in samples[:2] + [each for each in samples if each.raises][:4]:
        check(op, sample, run_in_session)
    assert driver.launched
    assert (driver.count("waits") > waits) == (op is SPARSE_FILL_EMPTY_ROWS)
    did(f"launched {op.name} from a CPU session into a stand-in driver")


def test_launches_use_the_given_stream_and_load_once(driver):
    node = DirectNode(MASKED_FILL, FILL, GuardedMemory())
    node.stream = 0x7E00_0000_0002
    node()
    loads = driver.count("loads")
    node()
    assert (driver.streams, driver.count("loads")) == ({node.stream}, loads)


def test_no_length_compiles_inside_a_run(driver, monkeypatch):
    def sample(length):
        return Sample(np.ones((2, length), np.float32), ONE, ONE, np.ones(length, bool))

    run = open_session(sample_model(MASKED_SOFTMAX, sample(3), dynamic=True)[0])
    compiled, launches = len(driver.compiled), driver.count("launches")
    monkeypatch.setattr(driver.hook, "value", 0)
    for length in range(1, 513):
        run(sample_model(MASKED_SOFTMAX, sample(length))[1])
    assert (len(driver.compiled), driver.count("launches")) == (compiled, launches + 512)


@pytest.mark.parametrize("op", [MASKED_FILL, MASKED_SOFTMAX, TENSOR_SPLIT], ids=lambda op: op.name)
def test_a_run_enters_no_python(op, driver, monkeypatch):
    model, feeds = sample_model(op, next(samples_of(op)), dynamic=True)
    run, entered = open_session(model).session._sess.run, []
    monkeypatch.setattr(driver.hook, "value", 0)
    launches, names = driver.count("launches"), [each.name for each in model.graph.output]
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    run(names, feeds, None)
    sys.setprofile(None)
    assert (entered, driver.count("launches") > launches) == ([], True)


def test_sparse_reads_back_once(driver):
    waits = driver.count("waits")
    check(SPARSE_FILL_EMPTY_ROWS, SPARSE, run_in_session)
    assert driver.count("waits") == waits + 1


@pytest.mark.parametrize(
    "name", ["cuCtxGetDevice", "cuLaunchKernel", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"]
)
def test_the_drivers_errors_reach_the_user(name, driver, monkeypatch):
    monkeypatch.setattr(ctypes.c_char_p.in_dll(driver.library, "failing"), "value", name.encode())
    with pytest.raises(RunError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
        run_in_session(SPARSE_FILL_EMPTY_ROWS, SPARSE)


def test_an_op_with_no_cuda_kernel_gets_no_cpu_kernel_beside_cuda():
    assert CPU_BESIDE_CUDA.has_kernel(MASKED_FILL)
    assert not CPU_BESIDE_CUDA.has_kernel(LINEAR_LAYER)


def test_scalars_and_inputs_that_decide_shapes_stay_on_the_host():
    assert host_inputs(MASKED_FILL) == {"value"}
    assert host_inputs(TENSOR_SPLIT) == {"cuts"}
    assert host_inputs(SPARSE_FILL_EMPTY_ROWS) == {"dense_shape", "default_value"}


def test_both_providers_can_be_registered_together(driver):
    check(MASKED_FILL, FILL, lambda *call: run_in_session(*call, providers=(nodes.CPU, CUDA)))


def test_options_cannot_gain_cuda_later():
    options = onnxruntime.SessionOptions()
    opwright.register(options)
    with pytest.raises(InputError, match="registered without CUDAExecutionProvider"):
        register_for(options, nodes.CPU, CUDA)


def test_the_op_in_the_guide(driver, tmp_path, monkeypatch):
    catalog.all_ops()
    monkeypatch.setattr(catalog, "_ops", dict(catalog._ops))
    guide = (Path(__file__).parents[3] / "docs/cuda.md").read_text()
    source = tmp_path / "cuda_guide_op.py"
    source.write_text(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    catalog.load_module(str(source))
    sample = Sample(np.linspace(-1, 1, 1500, dtype=np.float32), gain=3.0)
    check(catalog.find("example", "Amplify"), sample, run_in_session)
    assert len(driver.launched) == 1


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {})])
def test_asking_for_cuda_names_all_that_is_missing(provider, driver, monkeypatch):
    failing = ctypes.c_char_p.in_dll(driver.library, "failing")
    monkeypatch.setattr(failing, "value", b"cuDeviceGetCount")
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [nodes.CPU.name])
    model = sample_model(MASKED_FILL, FILL)[0].SerializeToString()
    with pytest.raises(RunError, match=r"no usable GPU.*Triton is not.*onnxruntime-gpu"):
        opwright.InferenceSession(model, providers=[provider, nodes.CPU.name])


@pytest.mark.skipif(CUDA.name in onnxruntime.get_available_providers(), reason="it could start")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_an_error(driver, monkeypatch):
    monkeypatch.setattr(availability, "obstacles", list)
    model = sample_model(MASKED_FILL, FILL)[0].SerializeToString()
    with pytest.raises(RunError, match="could not start its CUDA provider"):
        opwright.InferenceSession(model, providers=[CUDA.name])
    with pytest.raises(RunError, match="could not start its CUDA provider"):
        opwright.InferenceSession(model).set_providers([CUDA.name])


def test_cpu_users_import_nothing_of_cuda():
    program = (
        "import sys, onnxruntime, opwright; opwright.register(onnxruntime.SessionOptions());"
        "print([name for name in sys.modules if name == 'triton' or '.cuda' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
