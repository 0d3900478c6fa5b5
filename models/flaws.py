"""Something that is wrong with a file itself, whatever the target."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

# Targets by the program that loads the file for them.
ONNXRUNTIME = ("cpu", "coreml", "cuda", "webgpu")
OPENVINO = ("openvino",)


@dataclass(frozen=True)
class Flaw:
    problem: str
    remedy: str
    """The one right repair, or else the repairs between which the file does not decide."""
    is_repaired: bool = True
    tolerated_by: Collection[str] | None = ()
    """The targets that load the file all the same. None if ONNX's checker passes it too."""
    op: str = ""
    nodes: Sequence[str] = ()

    def stops(self, target: str) -> bool:
        return self.tolerated_by is not None and target not in self.tolerated_by

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}"


def and_more(things: Collection[object]) -> str:
    """What follows the first of them in a message."""
    return f" (and {len(things) - 1} more)" * (len(things) > 1)
