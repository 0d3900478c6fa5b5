"""What verification found."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from opwright.models import tensor_files
from opwright.models.dtypes import Data
from opwright.models.errors import InputError


@dataclass(frozen=True)
class Divergence:
    """The first value on the way to a wrong output that is not what the original computes."""

    value: str
    node: str
    rule: str | None
    """The rule that wrote the node, if one did."""
    difference: str
    largest_error: float | None
    """Absolute, where the two differ only in amount."""

    def __str__(self) -> str:
        origin = f", which the rule {self.rule} wrote" if self.rule else ""
        size = f"; the largest error is {self.largest_error:.3g}" if self.largest_error else ""
        return f"{self.value!r}, from {self.node}{origin}: {self.difference}{size}"


@dataclass(frozen=True)
class Verification:
    status: Literal["verified", "mismatch", "unverified"]
    detail: str
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)
    """The inputs on which the two models agreed."""
    largest_error: float | None = None
    """Absolute, over all outputs and inputs. None unless the outputs differ only in amount."""
    relative_error: float | None = None
    """The RMS of an output's error over the RMS of that output, at its worst."""
    changed_results: list[str] = field(default_factory=list)
    """Faults of onnxruntime's that the original ran into, and that the other model is free of."""
    divergence: Divergence | None = None
    failing_inputs: str | None = None
    """Where the inputs of a mismatch were saved, in a form that `--inputs` takes."""

    def __bool__(self) -> bool:
        return self.status == "verified"


@dataclass(frozen=True)
class TargetRun:
    """Whether the result was run on a target's own runtime."""

    target: str
    ran_on: str | None
    """The runtime and its version. None if it was not run."""
    detail: str
    """How it compared, or why it was not run."""
    largest_error: float | None = None
    relative_error: float | None = None


def finite(error: float) -> float | None:
    return error if np.isfinite(error) else None


def shapes_of(feeds: Mapping[str, Data]) -> dict[str, list[int]]:
    return {
        name: [len(data)] if isinstance(data, list) else list(np.shape(data))
        for name, data in feeds.items()
    }


def describe_inputs(feeds: Mapping[str, Data], most: int = 6) -> str:
    shapes = [f"{name}={shape}" for name, shape in shapes_of(feeds).items()]
    rest = [f"{len(shapes) - most} more"] if len(shapes) > most else []
    return ", ".join(shapes[:most] + rest) or "no inputs"


def save_inputs(feeds: Mapping[str, Data]) -> str | None:
    """In the system's temporary folder. A full disk must not hide the mismatch."""
    if not feeds:
        return None
    try:
        folder = Path(tempfile.mkdtemp(prefix="opwright-mismatch-"))
        if not any(isinstance(data, list) for data in feeds.values()):
            return str(*tensor_files.write_outputs(feeds, folder / "inputs.npz"))
        for position, (name, data) in enumerate(feeds.items()):  # .npz has no sequences
            tensor_files.write_outputs({name: data}, folder / f"input_{position}.pb")
    except (OSError, InputError):
        return None
    return str(folder)
