"""Well-known architectures at a small size and with random weights, as torch exports them."""

import dataclasses
import tempfile
from unittest import mock

from onnxruntime import quantization

from opwright.tools.benchmarks import pretrained
from tests.rewrites.lower.quantized_models import Calibration, input_sets

_LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = _LAYERS | {"intermediate_size": 128, "vocab_size": 20000}
# The pretrained model whose inputs it takes, and its configuration.
CONFIGURATIONS = {
    "bert": ("bert", _ENCODER),
    "distilbert": ("bert", _LAYERS | {"hidden_dim": 128, "vocab_size": 20000}),
    "roberta": ("bert", _ENCODER),
    "gpt2": ("distilgpt2", _LAYERS | {"vocab_size": 20000}),
    "vit": ("vit", _LAYERS | {"intermediate_size": 128, "patch_size": 32}),
    "resnet": ("resnet", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}),
}


def exported(name, exporter, attention=None):
    import torch
    import transformers

    like, settings = CONFIGURATIONS[name]
    model = pretrained.MODELS[like]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    module = getattr(transformers, model.auto_class).from_config(config)
    for weights in module.parameters():  # or biases would be 0, and attention almost uniform
        weights.data += 0.1 * torch.randn_like(weights)
    with tempfile.TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        small = {f"small-{name}": dataclasses.replace(model, repository=folder)}
        with mock.patch.dict(pretrained.MODELS, small):
            return pretrained.exported(f"small-{name}", exporter, attention)


def quantized_resnet(form, per_channel):
    def write(path):
        source = exported("resnet", "torchscript")
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
            return
        quantization.quantize_static(
            source,
            path,
            Calibration(input_sets("resnet", 3, seed=0)),
            quantization.QuantFormat[form],
            per_channel=per_channel,
            activation_type=quantization.QuantType["QInt8" if form == "QDQ" else "QUInt8"],
        )

    return pretrained.cached(f"small-resnet-{form.lower()}{'-by-channel' * per_channel}", write)


def inputs(name, batch, length):
    if name == "resnet":
        return input_sets(name, 1, seed=length)[0]
    return pretrained.MODELS[CONFIGURATIONS[name][0]].inputs(batch, length)
