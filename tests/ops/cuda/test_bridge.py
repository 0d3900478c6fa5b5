"""The launch path, from a real session down to a stand-in driver."""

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
from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.bridge.registration import register_for
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.cuda import availability, driver, stream
from opwright.ops.cuda.context import host_inputs
from opwright.ops.record import Sample
from tests.ops.cuda.backends import check, each_op, runner, samples_of
from tests.ops.cuda.stand_in import StandIn

CUDA_KERNELS_ON_HOST = CUDA._replace(name=nodes.CPU.name)
FILL = Sample(np.arange(3, dtype=np.float32), [True, False, True], np.float32(7))
SPARSE = Sample([[2], [0]], np.float32([1, 2]), [4], np.float32(7))


@pytest.fixture
def stand_in(monkeypatch):
    library = StandIn()
    loaded = driver.Driver(library)
    monkeypatch.setattr(driver, "system_driver", lambda: loaded)
    monkeypatch.setattr(stream, "compile_for", library.compile_for)
    return library


def run_in_session(op, sample, providers=(CUDA_KERNELS_ON_HOST,)):
    options = quiet_options()
    register_for(options, *providers)
    model, feeds = sample_model(op, sample, dynamic=True)
    return OnnxRuntimeRunner(model, options)(feeds)


def test_a_fused_file_reaches_the_driver_under_its_bodys_name(stand_in):
    options = quiet_options()
    register_for(options, CUDA_KERNELS_ON_HOST)
    model, feeds = sample_model(MASKED_FILL, FILL, dynamic=True)
    fused = opwright.rewrite(model, fuse=True, verify=False).to_proto()
    assert fused.graph.node[0].op_type == "MaskedFill__1"
    OnnxRuntimeRunner(fused, options)(feeds)
    assert "cuLaunchKernel" in stand_in.calls


@each_op
def test_a_session_reaches_the_driver(op, stand_in, did):
    samples = list(samples_of(op))
    for sample in samples[:2] + [each for each in samples if each.raises][:12]:
        check(op, sample, run_in_session)
    assert "cuLaunchKernel" in stand_in.calls
    assert not stand_in.contexts
    assert ("cuStreamSynchronize" in stand_in.calls) == (op is SPARSE_FILL_EMPTY_ROWS)
    did(f"launched {op.name} from a CPU session into a stand-in driver")


def test_launches_use_the_given_stream_and_load_once(stand_in):
    handle = 0x7E00_0000_0002
    for _ in range(2):
        check(MASKED_FILL, FILL, runner(stream.Stream(driver.system_driver(), handle)))
    assert stand_in.streams == {handle}
    assert stand_in.calls.count("cuModuleLoadData") == 1


def test_sparse_reads_back_once(stand_in):
    check(SPARSE_FILL_EMPTY_ROWS, SPARSE, run_in_session)
    assert stand_in.calls.count("cuStreamSynchronize") == 1


@pytest.mark.parametrize("name", re.findall(r'"(cu[A-Z]\w+)"', Path(stream.__file__).read_text()))
def test_every_driver_call_is_checked(name, stand_in):
    stand_in.failing = name
    with pytest.raises(RunError, match=f"{name} failed with CUDA_ERROR_UNKNOWN"):
        run_in_session(SPARSE_FILL_EMPTY_ROWS, SPARSE)


def test_scalars_and_inputs_that_decide_shapes_stay_on_the_host():
    assert host_inputs(MASKED_FILL) == {"value"}
    assert host_inputs(TENSOR_SPLIT) == {"cuts"}
    assert host_inputs(SPARSE_FILL_EMPTY_ROWS) == {"dense_shape", "default_value"}


def test_both_providers_can_be_registered_together():
    check(MASKED_FILL, FILL, lambda *call: run_in_session(*call, providers=(nodes.CPU, CUDA)))


def test_options_cannot_gain_cuda_later():
    options = onnxruntime.SessionOptions()
    opwright.register(options)
    with pytest.raises(InputError, match="registered without CUDAExecutionProvider"):
        register_for(options, nodes.CPU, CUDA)


def test_the_op_in_the_guide(stand_in, tmp_path, monkeypatch):
    catalog.all_ops()
    monkeypatch.setattr(catalog, "_ops", dict(catalog._ops))
    guide = (Path(__file__).parents[3] / "docs/cuda.md").read_text()
    source = tmp_path / "cuda_guide_op.py"
    source.write_text(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[-1])
    catalog.load_module(str(source))
    sample = Sample(np.linspace(-1, 1, 1500, dtype=np.float32), gain=3.0)
    check(catalog.find("example", "Amplify"), sample, run_in_session)
    assert stand_in.calls.count("cuLaunchKernel") == 1


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {})])
def test_asking_for_cuda_names_all_that_is_missing(provider, monkeypatch):
    monkeypatch.setattr(driver, "system_driver", lambda: driver.Driver(StandIn("cuInit")))
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [nodes.CPU.name])
    model = sample_model(MASKED_FILL, FILL)[0].SerializeToString()
    with pytest.raises(RunError, match=r"no usable GPU.*Triton is not.*onnxruntime-gpu"):
        opwright.InferenceSession(model, providers=[provider, nodes.CPU.name])


@pytest.mark.skipif(not availability.obstacles(), reason="the CUDA provider can start here")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(availability, "obstacles", list)
    model = sample_model(MASKED_FILL, FILL)[0].SerializeToString()
    with pytest.raises(RunError, match="could not start its CUDA provider"):
        opwright.InferenceSession(model, providers=[CUDA.name])


def test_cpu_users_import_nothing_of_cuda():
    program = (
        "import sys, onnxruntime, opwright; opwright.register(onnxruntime.SessionOptions());"
        "print([name for name in sys.modules if name == 'triton' or '.cuda' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
