"""The contenders for a pretrained model."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.models.timing import Contender
from opwright.tools.benchmarks import pretrained
from opwright.tools.benchmarks.contenders import (
    in_turn,
    on_onnxruntime,
    on_openvino,
    on_opwright,
    on_torch,
)
from opwright.tools.benchmarks.results import OURS

PEERS = ("onnxruntime", "its optimiser", "OpenVINO", "PyTorch")


@dataclass(frozen=True)
class Entry:
    """`name` is a key of `pretrained.MODELS`, or a published file. See `pretrained.model_file`."""

    name: str
    folder: Path
    form: str = ""

    @property
    def is_published(self) -> bool:
        return self.name.endswith(".onnx")

    @property
    def source(self) -> str:
        """The key in `pretrained.MODELS` of the same network."""
        return "minilm" if self.is_published else self.name

    @functools.cached_property
    def original(self) -> Path:
        return pretrained.model_file(self.name, self.form)

    def fused(self, **options: Any) -> Path:
        path = self.folder / f"fused{'-'.join(options)}.onnx"
        if not path.exists():
            pipeline.rewrite(self.original, fuse=True, verify=False, **options).save(path)
        return path

    @property
    def optimised(self) -> Path:
        return pretrained.model_file(self.name, "optimised")

    @functools.cached_property
    def module(self) -> Any:
        return pretrained.MODELS[self.source].module()

    def inputs(self, batch: int, length: int, padded: bool = True) -> dict[str, Array]:
        feeds = pretrained.MODELS[self.source].inputs(batch, length)
        if not padded and "attention_mask" in feeds:
            feeds |= pretrained.text_inputs(batch, length, padded=False)
        if self.is_published:
            feeds["token_type_ids"] = np.zeros((batch, length), np.int64)
        return feeds

    def contenders(
        self, feeds: Mapping[str, Array], batches: Sequence[Mapping[str, Array]] = ()
    ) -> dict[str, Contender]:
        """With `batches`, the peers run those in turn instead of `feeds`."""
        first, *later = batches or [feeds]
        arguments = [
            [each[name] for name in each if name != "token_type_ids"] for each in (first, *later)
        ]

        def pytorch() -> Callable[[], object]:
            return in_turn([on_torch(self.module, *each) for each in arguments])

        entrants = (
            partial(on_opwright, self.fused(), feeds),
            partial(on_onnxruntime, self.original, first, later=later),
            partial(on_onnxruntime, self.optimised, first, later=later),
            partial(on_openvino, self.original, first, later=later),
            pytorch,
        )
        return dict(zip((OURS, *PEERS), entrants, strict=True))

    def error(self, feeds: Mapping[str, Array]) -> float:
        """The largest difference from stock onnxruntime, over the largest output."""
        ours, stock = (
            on_opwright(self.fused(), feeds)()[0],
            on_onnxruntime(self.original, feeds)()[0],
        )
        return float(abs(ours - stock).max() / abs(stock).max())


def entries(names: Sequence[str]) -> Iterator[Entry]:
    """A name may be followed by a space and a form, as in "vit float16"."""
    for name, _, form in (each.partition(" ") for each in names):
        with tempfile.TemporaryDirectory() as folder:
            yield Entry(name, Path(folder), form)
