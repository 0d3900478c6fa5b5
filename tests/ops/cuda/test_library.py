"""`opwright build --cuda`. A CPU session runs the library's host functions on the stand-in."""

import subprocess

import numpy as np
import pytest

import opwright
from opwright.graph.sample_models import sample_model
from opwright.models.providers import CPU_PROVIDER
from opwright.models.runners import OnnxRuntimeRunner, quiet_options
from opwright.ops.bridge import library
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.record import Sample
from tests.support import assert_same, parse

X, MASK = np.arange(40, dtype=np.float32), np.arange(40) % 3 == 0
MODEL, FEEDS = sample_model(MASKED_FILL, Sample(X, MASK, np.float32(7)))


@pytest.fixture
def run_library(driver, tmp_path, monkeypatch):
    describe = library.table.describe_op
    table = library._table

    def only_cuda(needs, code):
        return table([need for need in needs if need.variant.cards], code)

    monkeypatch.setattr(library, "_table", only_cuda)
    monkeypatch.setattr(
        library.table,
        "describe_op",
        lambda *given, **more: describe(*given, **more)._replace(provider=CPU_PROVIDER),
    )
    # Only the CUDA kernels are linked, so the CPU's need not be compiled.
    monkeypatch.setattr(library.cross_compiling, "compile_for", lambda *given: {})

    def run(**cards):
        built, options = (
            opwright.build(MODEL, tmp_path / "k.so", cuda=True, **cards),
            quiet_options(),
        )
        options.register_custom_ops_library(str(built.path))
        return built, OnnxRuntimeRunner(MODEL, options)(FEEDS)

    return run


def test_a_library_launches_its_own_cubins(run_library, driver):
    built, results = run_library()
    assert_same(results, [np.where(MASK, np.float32(7), X)])
    assert len(driver.launched) == 1
    assert built.instruction_sets[-2:] == ["sm_80", "sm_90"]
    needed = subprocess.check_output(["ldd", built.path], text=True)
    assert "python" not in needed and "libcuda" not in needed


def test_a_card_that_was_left_out_is_named(run_library):
    with pytest.raises(opwright.OpwrightError, match="again with --cuda-arch 80"):
        run_library(cuda_arch=[90])


def test_an_op_with_no_cuda_kernel_is_left_to_its_body(driver, tmp_path):
    model = parse("""norm (float[2,4] x) => (float[2,4] y) <float[4] scale = {1, 2, 3, 4}> {
        y = LayerNormalization(x, scale)
    }""")
    fused = opwright.rewrite(model, fuse=True, verify=False).to_proto()
    with pytest.raises(opwright.InputError, match="Norm has no compiled CUDA kernel"):
        opwright.build(fused, tmp_path / "k.so", cuda=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cuda_arch": [90]}, "only with --cuda"), ({"cuda": True, "cuda_arch": [75]}, "arch 75")],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(opwright.InputError, match=message):
        opwright.build(MODEL, tmp_path / "k.so", **options)
