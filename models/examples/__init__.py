"""Small real exports that ship with the package."""

from pathlib import Path


def paths() -> list[Path]:
    return sorted(Path(__file__).parent.glob("*.onnx"))
