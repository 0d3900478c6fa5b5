"""The real launch path. Without a GPU, these say that they did not run."""

import pytest

import opwright
from opwright.graph.sample_models import sample_model
from opwright.models.providers import CUDA_PROVIDER
from opwright.models.runners import OnnxRuntimeRunner, quiet_options
from opwright.ops.cuda import availability, driver
from opwright.ops.cuda.stream import Stream
from tests.ops.cuda.backends import OPS, check, runner, samples_of


def why_no_torch():
    try:
        import torch
    except ImportError:
        return "PyTorch is not installed"
    return None if torch.cuda.is_available() else "PyTorch was not built for CUDA"


def check_all(run):
    for op in OPS:
        for sample in samples_of(op):
            check(op, sample, run)


@pytest.mark.timeout(1800)
def test_on_the_buffers_of_torch(did):
    if reason := availability.why_no_gpu() or why_no_torch():
        did(f"did NOT run on a GPU: {reason}")
        pytest.skip(reason)
    import torch

    def to_device(data):
        tensor = torch.from_numpy(data).cuda()
        return tensor, tensor.data_ptr()

    with torch.cuda.stream(torch.cuda.Stream()):
        backend = Stream(driver.system_driver(), torch.cuda.current_stream().cuda_stream)
        check_all(runner(backend, to_device))
    did(f"ran every sample on {torch.cuda.get_device_name()}, on torch's buffers")


@pytest.mark.timeout(1800)
def test_in_a_cuda_session(did, monkeypatch):
    if reason := "; ".join(availability.obstacles()):
        did(f"did NOT run in a CUDA session: {reason}")
        pytest.skip(reason)

    def open_on_cuda(model, options):
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return opwright.InferenceSession(model.SerializeToString(), options, [CUDA_PROVIDER])

    def run(op, sample):
        model, feeds = sample_model(op, sample, dynamic=True)
        return OnnxRuntimeRunner(model, quiet_options())(feeds)

    monkeypatch.setattr("opwright.models.runners._open", open_on_cuda)
    check_all(run)
    did("ran every sample in a CUDA session")
