"""Writing a file so that no reader ever sees half of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An unused name in the folder of `path`. Whatever is left under it is removed."""
    scratch = path.with_name(f".opwright-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def publish(scratch: Path, path: Path) -> None:
    """Give a finished file its final name."""
    with scratch.open("rb") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which takes the place of `path` if the block ends normally."""
    with scratch_beside(path) as scratch:
        yield scratch
        publish(scratch, path)
