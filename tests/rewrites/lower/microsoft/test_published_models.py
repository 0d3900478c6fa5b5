"""Published models, put through onnxruntime's own optimiser and quantiser."""

import numpy as np
import onnx
import pytest
import torch

import opwright
from tests.rewrites.lower.single_node import run_openvino
from tests.support import assert_same, op_types, run_stock

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(1000, 20000, (2, 12))
MASK = (np.arange(12) < [[12], [7]]).astype(np.int64)


@pytest.fixture(scope="module")
def bert():
    hub = pytest.importorskip("huggingface_hub")
    return onnx.load(hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


class Gpt2(torch.nn.Module):
    """The optimiser fuses attention only in this older spelling, not in today's transformers."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("causal", torch.ones(1, 1, 64, 64, dtype=torch.bool).tril())

    def attend(self, layer, x):
        parts = layer.c_attn(x).split(768, dim=2)
        query, key, value = (part.view(*part.shape[:2], 12, 64) for part in parts)
        scores = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1) / 8
        queries, keys = scores.size(-2), scores.size(-1)
        scores = torch.where(self.causal[:, :, keys - queries : keys, :keys], scores, -1e4)
        heads = (scores.softmax(-1) @ value.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
        return layer.c_proj(heads.reshape(*heads.shape[:2], 768))

    def forward(self, input_ids):
        x = self.model.wte(input_ids) + self.model.wpe(torch.arange(input_ids.size(1))[None])
        for block in self.model.h:
            x = x + self.attend(block.attn, block.ln_1(x))
            x = x + block.mlp(block.ln_2(x))
        return self.model.ln_f(x)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModel.from_pretrained("distilbert/distilgpt2")
    path = tmp_path_factory.mktemp("gpt2") / "model.onnx"
    torch.onnx.export(
        Gpt2(model).eval(),
        (torch.from_numpy(IDS),),
        path,
        input_names=["input_ids"],
        dynamic_axes={"input_ids": {0: "batch", 1: "tokens"}},
        opset_version=12,
        dynamo=False,
    )
    return onnx.load(path)


def optimised(model, kind, hidden_size):
    from onnxruntime.transformers.optimizer import optimize_model

    copy = onnx.ModelProto.FromString(model.SerializeToString())
    return optimize_model(copy, kind, num_heads=12, hidden_size=hidden_size, opt_level=0).model


def assert_becomes_standard(model, fused_ops, folder):
    assert fused_ops <= set(op_types(model))
    given = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": np.zeros_like(IDS)}
    feeds = {
        value.name: given[value.name].astype(
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value in model.graph.input
    }
    expected, path = run_stock(model, feeds), folder / "standard.onnx"
    result = opwright.rewrite(model, inputs=feeds)
    assert result.report.verification.status == "verified"
    assert {node.domain for node in result.model.graph} == {""}
    result.save(path)
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_stock(path, feeds), expected, 2e-4)
    assert_same(run_openvino(onnx.load(path), feeds), expected, 2e-4)


def test_optimised_bert(bert, tmp_path):
    fused = {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}
    assert_becomes_standard(optimised(bert, "bert", 384), fused, tmp_path)


def test_optimised_gpt2(gpt2, tmp_path):
    fused = {"Attention", "SkipLayerNormalization", "FastGelu"}
    assert_becomes_standard(optimised(gpt2, "gpt2", 768), fused, tmp_path)


def test_four_bit_bert(bert, tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        onnx.ModelProto.FromString(bert.SerializeToString()), block_size=32
    )
    quantiser.process()
    model = quantiser.model.model
    assert_becomes_standard(model, {"MatMulNBits"}, tmp_path)
    assert (tmp_path / "standard.onnx").stat().st_size < 1.02 * model.ByteSize()
