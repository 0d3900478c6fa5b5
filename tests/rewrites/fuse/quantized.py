"""Small float models, and what onnxruntime's quantizers make of them."""

import logging
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization

WIDTH, HEADS = 128, 4
LOWEST = torch.finfo(torch.float32).min


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = torch.nn.Linear(WIDTH, 160), torch.nn.Linear(160, WIDTH)
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, x, bias):
        batch, tokens, _ = x.shape
        query, key, value = (
            project(x).view(batch, tokens, HEADS, WIDTH // HEADS).transpose(1, 2)
            for project in self.projections[:3]
        )
        mixed = ((query @ key.transpose(2, 3) / 4 + bias).softmax(-1) @ value).transpose(1, 2)
        x = self.norms[0](x + self.projections[3](mixed.reshape(batch, tokens, WIDTH)))
        return self.norms[1](x + self.down(torch.nn.functional.gelu(self.up(x))))


class Encoder(torch.nn.Module):
    def __init__(self, is_classifier):
        super().__init__()
        self.is_classifier, self.layers = is_classifier, torch.nn.ModuleList([Layer(), Layer()])

    def forward(self, x, mask):
        bias = (1 - mask[:, None, None].float()) * LOWEST
        for layer in self.layers:
            x = layer(x, bias)
        return x[:, 0] if self.is_classifier else x


def encoder(folder, is_classifier=False):
    torch.manual_seed(0)
    example, path = (torch.randn(2, 7, WIDTH), torch.ones(2, 7, dtype=bool)), folder / "float.onnx"
    axes = {name: {0: "batch", 1: "tokens"} for name in ("x", "mask")}
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 17}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Encoder(is_classifier).eval(), example, path, dynamo=False, **options)
    return onnx.load(path)


def _quantized(quantize, model, folder, *arguments, **options):
    onnx.save(model, folder / "before.onnx")
    logging.disable(logging.WARNING)
    try:
        # Seven bits of int8, because onnxruntime's own sums saturate on some CPUs.
        is_signed = options.get("weight_type") != quantization.QuantType.QUInt8
        options = {"reduce_range": is_signed} | options
        quantize(folder / "before.onnx", folder / "after.onnx", *arguments, **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(folder / "after.onnx")


def dynamic(model, folder, **options):
    return _quantized(quantization.quantize_dynamic, model, folder, **options)


def static(model, folder, feeds, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    return _quantized(quantization.quantize_static, model, folder, Reader(), **options)


def optimised(model, folder):
    """As a stock session saves it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(folder / "saved.onnx")


def padded_feeds(lengths, tokens, seed=0):
    x = np.random.default_rng(seed).standard_normal((len(lengths), tokens, WIDTH), np.float32)
    return {"x": x, "mask": np.arange(tokens) < np.array(lengths)[:, None]}
