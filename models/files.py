"""Writing a file so that no reader ever sees half of it."""

import errno
import os
import secrets
import shutil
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


def check_replaceable(path: Path) -> None:
    """A rename would put a plain file in the place of a device or a pipe."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a plain file; name one")


def publish(scratch: Path, path: Path) -> None:
    """Give a finished file its final name."""
    with scratch.open("r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, scratch)
    scratch.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which takes the place of `path` if the block ends normally."""
    check_replaceable(path)
    with scratch_beside(path) as scratch:
        yield scratch
        publish(scratch, path)
