import pytest

import opwright
from opwright.tools.benchmarks.suites.rewriting import measure, write_layers


@pytest.mark.slow
def test_a_model_over_2_gb_rewrites_in_little_memory_and_verifies(tmp_path):
    model = write_layers(tmp_path / "model.onnx", layers=38, width=4096, own_weights=True)
    data = tmp_path / "model.onnx.data"
    try:
        assert data.stat().st_size > 2.5e9
        _, peak_bytes = measure("opwright", model)
        assert peak_bytes < 300e6
        assert opwright.rewrite(model, fuse=True, shapes={"batch": 1}).report.verification
    finally:
        data.unlink()
