"""What a framework's export hands over to be rewritten and checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opwright.models.dtypes import Array


@dataclass(frozen=True)
class Export:
    framework: str
    model: ir.Model
    example: Mapping[str, Array]
    """Every input of the source by name, even one that the exporter dropped."""
    run: Callable[[Mapping[str, Array]], Sequence[Array]]
    """The source, run eagerly. It raises RunError for inputs that it refuses."""
    limits: Mapping[str, range] = field(default_factory=dict)
    """The sizes that the user declared for named axes."""
