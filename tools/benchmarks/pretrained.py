"""Pretrained models from Hugging Face, exported once and kept in the user's cache folder."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import platformdirs

from opwright.models import files
from opwright.models.dtypes import Array
from opwright.tools.benchmarks.masks import padded_lengths

EXPORTERS = ("dynamo", "torchscript")
_TOKENS = {0: "batch", 1: "tokens"}
_IMAGE_BATCH = {"pixel_values": {0: "batch"}}
_SAMPLES_PER_FRAME = 320
_OPTIMISER_TYPES = {"distilgpt2": "gpt2", "t5": "t5", "vit": "vit", "dinov2": "vit"}
_GPT2_LAYERS, _GPT2_HEADS, _GPT2_HEAD_SIZE = 6, 12, 64


def text_inputs(batch: int, length: int, padded: bool = True) -> dict[str, Array]:
    lengths = padded_lengths(batch, length) if padded else np.full(batch, length)
    live = (np.arange(length) < lengths[:, None]).astype(np.int64)
    tokens = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": tokens * live, "attention_mask": live}


def _noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _images(batch: int, length: int) -> dict[str, Array]:
    return {"pixel_values": _noise(batch, 3, 224, 224)}


def _decoding_inputs(batch: int, length: int) -> dict[str, Array]:
    inputs = text_inputs(batch, length + 2, padded=False)
    past = _noise(2 * _GPT2_LAYERS, batch, _GPT2_HEADS, length, _GPT2_HEAD_SIZE)
    return inputs | {"input_ids": inputs["input_ids"][:, -2:].copy(), "past": past}


def _hidden_states(model: Any, **inputs: Any) -> Any:
    return model(**inputs, **{"use_cache": False} if hasattr(model.config, "use_cache") else {})[0]


def _mean_pooled(model: Any, input_ids: Any, attention_mask: Any) -> Any:
    weights = attention_mask.unsqueeze(-1).float()
    states = model(input_ids=input_ids, attention_mask=attention_mask)[0]
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _decode(model: Any, input_ids: Any, attention_mask: Any, past: Any) -> Any:
    import transformers

    cache = transformers.DynamicCache()
    for layer in range(_GPT2_LAYERS):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    states = model(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache)[0]
    return states, *(part for layer in cache.layers for part in (layer.keys, layer.values))


@dataclass(frozen=True)
class Pretrained:
    repository: str
    attention_layers: int
    inputs: Callable[[int, int], dict[str, Array]] = text_inputs
    """For a batch size and a length."""
    axes: Mapping[str, Mapping[int, str]] | None = None
    call: Callable[..., Any] = _hidden_states
    auto_class: str = "AutoModel"

    def module(self, attention: str | None = None) -> Any:
        """A torch module that takes the inputs in order."""
        import torch
        import transformers

        loader = getattr(transformers, self.auto_class)
        names, call = list(self.inputs(1, 8)), self.call

        class Wrapper(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *inputs: Any) -> Any:
                return call(self.model, **dict(zip(names, inputs, strict=True)))

        wrapper = Wrapper()
        wrapper.model = loader.from_pretrained(self.repository, attn_implementation=attention)
        return wrapper.eval()


MODELS = {
    "minilm": Pretrained("sentence-transformers/all-MiniLM-L6-v2", 6),
    "minilm-pooled": Pretrained("sentence-transformers/all-MiniLM-L6-v2", 6, call=_mean_pooled),
    "cross-encoder": Pretrained(
        "cross-encoder/ms-marco-MiniLM-L6-v2", 6, auto_class="AutoModelForSequenceClassification"
    ),
    "distilbert": Pretrained("distilbert/distilbert-base-uncased", 6),
    "distilbert-sst2": Pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        6,
        auto_class="AutoModelForSequenceClassification",
    ),
    "distilgpt2": Pretrained("distilbert/distilgpt2", 6),
    "distilgpt2-cache": Pretrained(
        "distilbert/distilgpt2",
        6,
        _decoding_inputs,
        {"attention_mask": {0: "batch", 1: "total"}, "past": {1: "batch", 3: "past_tokens"}},
        _decode,
    ),
    "t5": Pretrained(
        "google-t5/t5-small",
        18,
        lambda batch, length: (
            text_inputs(batch, length)
            | {"decoder_input_ids": text_inputs(batch, length // 2 + 1, False)["input_ids"]}
        ),
        {"decoder_input_ids": {0: "batch", 1: "decoded"}},
    ),
    "whisper": Pretrained(
        "openai/whisper-tiny",
        12,
        lambda batch, length: {
            "input_features": _noise(batch, 80, 3000),
            "decoder_input_ids": text_inputs(batch, length, padded=False)["input_ids"],
        },
        {"input_features": {0: "batch"}},
    ),
    "whisper-encoder": Pretrained(
        "openai/whisper-tiny",
        4,
        lambda batch, length: {"input_features": _noise(batch, 80, 3000)},
        {"input_features": {0: "batch"}},
        lambda model, input_features: model.encoder(input_features)[0],
    ),
    "vit": Pretrained("google/vit-base-patch16-224", 12, _images, _IMAGE_BATCH),
    "dinov2": Pretrained("facebook/dinov2-small", 12, _images, _IMAGE_BATCH),
    "resnet": Pretrained(
        "microsoft/resnet-50",
        0,
        _images,
        _IMAGE_BATCH,
        auto_class="AutoModelForImageClassification",
    ),
    "wav2vec2": Pretrained(
        "facebook/wav2vec2-base-960h",
        12,
        lambda batch, length: {"input_values": _noise(batch, _SAMPLES_PER_FRAME * length)},
        {"input_values": {0: "batch", 1: "samples"}},
        auto_class="AutoModelForCTC",
    ),
    "bert": Pretrained("google-bert/bert-base-uncased", 12),
    "e5": Pretrained("intfloat/e5-small-v2", 12),
}


def models_folder() -> Path:
    folder = Path(os.environ.get("OPWRIGHT_MODELS_DIR") or platformdirs.user_cache_dir("opwright"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The model file of this name, which `write` makes the first time."""
    path = models_folder() / f"{name}.onnx"
    if not path.exists():
        with files.replacing(path) as scratch:
            write(scratch)
    return path


def exported(
    name: str, exporter: str = "dynamo", attention: str | None = None, all_dynamic: bool = False
) -> Path:
    """The model as one of torch's exporters writes it.

    `attention` may be "eager" or "sdpa". `all_dynamic` declares every axis of every input dynamic,
    as optimum does, though the model may take only one size there.
    """
    file = "-".join(filter(None, (name, exporter, attention, "dynamic" * all_dynamic)))
    return cached(file, lambda path: _export(MODELS[name], exporter, attention, all_dynamic, path))


def _export(
    model: Pretrained, exporter: str, attention: str | None, all_dynamic: bool, path: Path
) -> None:
    import torch

    example = model.inputs(2, 16)
    axes = {name: (model.axes or {}).get(name, _TOKENS) for name in example}
    if all_dynamic:
        axes = {
            name: {axis: axes[name].get(axis, f"{name}_{axis}") for axis in range(array.ndim)}
            for name, array in example.items()
        }
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": axes, "opset_version": 17}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    arguments = tuple(map(torch.from_numpy, example.values()))
    with torch.no_grad():
        torch.onnx.export(
            model.module(attention), arguments, path, input_names=list(example), **options
        )


def _in_float16(source: Path, path: Path, name: str) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.topological_sort()
    onnx.save(model.model, path)


def _saved_by_a_session(source: Path, path: Path, name: str) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.save_model_format", "ONNX")
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _optimised(source: Path, path: Path, name: str) -> None:
    from onnxruntime.transformers import optimizer

    logging.disable(logging.WARNING)
    model = optimizer.optimize_model(str(source), _OPTIMISER_TYPES.get(name, "bert"))
    model.topological_sort()
    onnx.save(model.model, path)


def _quantized(name: str, form: str, path: Path) -> None:
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    source = model_file(name, "optimised" if form == "optimised-int8" else "torchscript")
    kind = quantization.QuantType.QUInt8 if form == "uint8" else quantization.QuantType.QInt8
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, path, weight_type=kind, extra_options=options)


_CONVERSIONS = {"float16": _in_float16, "extended": _saved_by_a_session, "optimised": _optimised}


def model_file(name: str, form: str = "") -> Path:
    """A key of `MODELS`, or a published file, perhaps in another form.

    "float16" and "optimised" are written by onnxruntime.transformers, and "extended" is saved by a
    session at that level. "any-size" is exported with every axis dynamic, as optimum does.
    "int8" and "uint8" are what `quantize_dynamic` makes of the "torchscript" export, and
    "optimised-int8" of the optimised one.
    """
    if form in ("int8", "uint8", "optimised-int8"):
        return cached(
            f"{name.removesuffix('.onnx')}-{form}", lambda path: _quantized(name, form, path)
        )
    if form == "torchscript":
        return published(name) if name.endswith(".onnx") else exported(name, form)
    if form == "any-size":
        return exported(name, "torchscript", all_dynamic=True)
    if not form:
        return published(name) if name.endswith(".onnx") else exported(name)
    stem = "minilm" if name == "model.onnx" else f"{name}-dynamo"
    return cached(f"{stem}-{form}", lambda path: _CONVERSIONS[form](model_file(name), path, name))


def published(file: str) -> Path:
    """One of the ONNX files of Xenova/all-MiniLM-L6-v2."""
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
