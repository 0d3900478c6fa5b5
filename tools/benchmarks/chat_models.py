"""A small chat model as onnxruntime-genai's builder writes it, and the ways to run one."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.tools.benchmarks.contenders import THREADS, session_options
from opwright.tools.benchmarks.pretrained import models_folder

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILE = "model.onnx"
# onnxruntime-genai refuses a library that lies just anywhere, so this goes beside the model.
LIBRARY_FILE = "kernels.so"
_BUILD_SECONDS = 1200


def built(precision: str = "int4") -> Path:
    """The model's folder, which is made the first time. `precision` may also be "fp32"."""
    folder = models_folder() / f"smollm2-{precision}"
    if not folder.exists():
        import huggingface_hub

        wanted = ["*.json", "*.txt", "model.safetensors"]
        source = huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=wanted)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            build = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source]
            options = ["-p", precision, "-e", "cpu", "-o", f"{scratch}/model", "-c", f"{scratch}/c"]
            subprocess.run(
                [*build, *options], check=True, timeout=_BUILD_SECONDS, capture_output=True
            )
            if not folder.exists():  # another process may have been faster
                Path(scratch, "model").rename(folder)
    return folder


def fused_copy(original: Path, folder: Path, verify: bool = False) -> Path:
    """The same folder, with the model fused."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns(f"{MODEL_FILE}*"))
    pipeline.rewrite(original / MODEL_FILE, fuse=True, verify=verify).save(folder / MODEL_FILE)
    return folder


def cache_layout(folder: Path) -> tuple[int, int, int]:
    """The layers, the key heads and their size."""
    decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    return decoder["num_hidden_layers"], decoder["num_key_value_heads"], decoder["head_size"]


class Decoder(Protocol):
    """Greedy generation for one sequence."""

    def reset(self, capacity: int) -> None:
        """Begin a sequence of at most this many tokens."""

    def prompt(self, tokens: Sequence[int]) -> int:
        """Read the prompt, and choose the first token."""

    def next_token(self) -> int: ...


def generate(decoder: Decoder, prompt: Sequence[int], count: int) -> list[int]:
    decoder.reset(len(prompt) + count + 1)
    return [decoder.prompt(prompt), *(decoder.next_token() for _ in range(count - 1))]


class WithRun:
    """`session.run`, which gives a new cache for each token."""

    def __init__(self, folder: Path, with_kernels: bool) -> None:
        options = session_options(with_kernels, THREADS)
        self._session = onnxruntime.InferenceSession(folder / MODEL_FILE, options)
        layers, self._heads, self._size = cache_layout(folder)
        parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
        self._pasts = [f"past_key_values.{part}" for part in parts]
        self._presents = [f"present.{part}" for part in parts]
        self._cache: list[Any] = []
        self._length = self._latest = 0

    def reset(self, capacity: int) -> None:
        self._length, self._cache = 0, self._blank_cache(0)

    def prompt(self, tokens: Sequence[int]) -> int:
        self._length += len(tokens)
        mask = np.ones((1, self._length), np.int64)
        logits = self._logits({"input_ids": np.array([tokens]), "attention_mask": mask})
        self._latest = int(logits[0, -1].argmax())
        return self._latest

    def next_token(self) -> int:
        return self.prompt([self._latest])

    def _blank_cache(self, rows: int) -> list[Array]:
        return [np.zeros((1, self._heads, rows, self._size), np.float32) for _ in self._pasts]

    def _logits(self, feeds: dict[str, Array]) -> Any:
        feeds |= zip(self._pasts, self._cache, strict=True)
        logits, *self._cache = self._session.run(["logits", *self._presents], feeds)
        return logits


class WithBinding(WithRun):
    """IOBinding, with each past and its present in one buffer."""

    def reset(self, capacity: int) -> None:
        self._length, self._binding = 0, self._session.io_binding()
        self._cache = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, self._blank_cache(capacity))]
        self._binding.bind_output("logits")  # first, so that it is the first result
        for past, present, buffer in zip(self._pasts, self._presents, self._cache, strict=True):
            self._binding.bind_ortvalue_input(past, buffer)
            self._binding.bind_ortvalue_output(present, buffer)

    def _logits(self, feeds: dict[str, Array]) -> Any:
        for name, data in feeds.items():
            self._binding.bind_cpu_input(name, data)
        self._binding.bind_output("logits")  # or it would keep its last shape
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs_as_ortvaluevector()[0].numpy()


class WithGenai:
    """onnxruntime-genai, which takes the kernels from the folder's `LIBRARY_FILE`."""

    def __init__(self, folder: Path, with_kernels: bool) -> None:
        import onnxruntime_genai

        self._genai, config = onnxruntime_genai, onnxruntime_genai.Config(str(folder))
        options: dict[str, Any] = {"intra_op_num_threads": THREADS}
        if with_kernels:
            options["custom_ops_library"] = LIBRARY_FILE
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._model = onnxruntime_genai.Model(config)

    def reset(self, capacity: int) -> None:
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=capacity, do_sample=False)
        self._generator = self._genai.Generator(self._model, parameters)

    def prompt(self, tokens: Sequence[int]) -> int:
        self._generator.append_tokens(np.array(tokens, np.int32))
        return self.next_token()

    def next_token(self) -> int:
        self._generator.generate_next_token()
        return int(self._generator.get_next_tokens()[0])
