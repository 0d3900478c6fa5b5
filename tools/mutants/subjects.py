"""The pretrained models that defects are planted in, and realistic inputs for each."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from opwright.models.dtypes import Array
from opwright.tools.benchmarks import chat_models
from opwright.tools.benchmarks.pretrained import MODELS, cached, exported, model_file, published

Feeds = dict[str, Array]

_CHAT_LAYERS, _CHAT_KEY_HEADS, _CHAT_HEAD_SIZE = 30, 3, 64
_PROMPT_LENGTH = 300
_FEW = 12
_PROSE = (
    "The ferry left the harbour at six, an hour late, because fog had settled on the estuary. "
    "Most passengers stayed below with their coffee. A few stood at the rail and watched the "
    "cranes fade. Why had nobody warned them? The captain, who had made 4,200 crossings, said "
    "that the forecast was wrong about one morning in ten. By noon the sun was out, the cliffs "
    "were in sight, and the children were counting gulls. "
)


@dataclass(frozen=True)
class Subject:
    path: Callable[[], Path]
    inputs: Callable[[Path], list[Feeds]]
    """Owes nothing to the inputs that verification generates."""
    defects: int = 30
    """How many to plant. Fewer in a large model, which takes long to load."""


def prose_tokens(repository: str, batch: int, length: int) -> Array:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    prose = tokenizer(_PROSE)["input_ids"]
    return np.stack([np.resize(np.roll(prose, -9 * row), length) for row in range(batch)])


def _text(name: str, segments: bool = False) -> Callable[[Path], list[Feeds]]:
    """A padded batch of sentences, and a document that fills the position table."""

    def one(batch: int, length: int) -> Feeds:
        feeds = MODELS[name].inputs(batch, length)
        mask = feeds["attention_mask"] if batch > 1 else np.ones((1, length), np.int64)
        feeds |= {
            "input_ids": prose_tokens(MODELS[name].repository, batch, length) * mask,
            "attention_mask": mask,
        }
        second_half = mask * (np.arange(length) >= length // 2)
        return feeds | ({"token_type_ids": second_half} if segments else {})

    return lambda path: [one(3, 40), one(1, 512)]


def _waves(*shape: int) -> Array:
    """Noise whose power falls with frequency, as that of photographs and speech does."""
    signal = np.random.default_rng(0).standard_normal(shape)
    for axis in range(min(2, len(shape) - 1), len(shape)):
        signal = signal.cumsum(axis)
        signal -= signal.mean(axis, keepdims=True)
    return np.asarray(signal / signal.std(), np.float32)


def _signal(name: str, *shape: int) -> Callable[[Path], list[Feeds]]:
    return lambda path: [{name: _waves(*shape)}]


def _decoding(
    repository: str, empty: Feeds, to_past: Callable[[list[Array]], Feeds]
) -> Callable[[Path], list[Feeds]]:
    """A prompt, then the next token with the cache that the model itself made of the prompt."""

    def inputs(path: Path) -> list[Feeds]:
        import onnxruntime

        tokens = prose_tokens(repository, 1, _PROMPT_LENGTH + 1)
        mask = np.ones_like(tokens)
        prompt = {"input_ids": tokens[:, :-1], "attention_mask": mask[:, :-1]} | empty
        _, *present = onnxruntime.InferenceSession(path).run(None, prompt)
        step = {"input_ids": tokens[:, -1:], "attention_mask": mask}
        return [prompt, step | to_past(present)]

    return inputs


def _in_four_bits(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(published("model.onnx")), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _chat_model(path: Path) -> None:
    onnx.save(onnx.load(chat_models.built() / chat_models.MODEL_FILE), path)


_CHAT_CACHES = [
    f"past_key_values.{layer}.{part}" for layer in range(_CHAT_LAYERS) for part in ("key", "value")
]
_NO_CHAT_CACHE = np.zeros((1, _CHAT_KEY_HEADS, 0, _CHAT_HEAD_SIZE), np.float32)
_SENTENCES = _text("minilm", segments=True)
_PHOTOGRAPH = _signal("pixel_values", 1, 3, 224, 224)
_all_dynamic = functools.partial(exported, exporter="torchscript", all_dynamic=True)

SUBJECTS = {
    "minilm": Subject(lambda: published("model.onnx"), _SENTENCES),
    "minilm-float16": Subject(lambda: model_file("model.onnx", "float16"), _SENTENCES),
    "minilm-int8": Subject(lambda: published("model_quantized.onnx"), _SENTENCES),
    "minilm-int4": Subject(lambda: cached("minilm-int4", _in_four_bits), _SENTENCES),
    "e5-int8": Subject(lambda: model_file("e5", "int8"), _text("e5")),
    "cross-encoder": Subject(lambda: exported("cross-encoder"), _text("cross-encoder")),
    "bert": Subject(lambda: exported("bert", "torchscript"), _text("bert"), _FEW),
    "distilgpt2": Subject(
        lambda: exported("distilgpt2-cache"),
        _decoding(
            MODELS["distilgpt2"].repository,
            {"past": MODELS["distilgpt2-cache"].inputs(1, 0)["past"]},
            lambda present: {"past": np.stack(present)},
        ),
        _FEW,
    ),
    "smollm2-int4": Subject(
        lambda: cached("smollm2-int4", _chat_model),
        _decoding(
            chat_models.REPOSITORY,
            dict.fromkeys(_CHAT_CACHES, _NO_CHAT_CACHE),
            lambda present: dict(zip(_CHAT_CACHES, present, strict=True)),
        ),
        _FEW,
    ),
    "vit": Subject(lambda: _all_dynamic("vit"), _PHOTOGRAPH, _FEW),
    "dinov2": Subject(lambda: _all_dynamic("dinov2"), _PHOTOGRAPH),
    "resnet": Subject(lambda: _all_dynamic("resnet"), _PHOTOGRAPH),
    "whisper": Subject(
        lambda: _all_dynamic("whisper-encoder"), _signal("input_features", 1, 80, 3000), _FEW
    ),
    "wav2vec2": Subject(lambda: _all_dynamic("wav2vec2"), _signal("input_values", 1, 32000), _FEW),
}
