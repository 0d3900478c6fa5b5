"""Where the measuring tools find a runtime: here, or installed for them under build/hosts."""

import atexit
import contextlib
import functools
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from opwright.models.errors import InputError, RunError
from opwright.rewrites import targets
from opwright.rewrites.targets import adapter
from opwright.rewrites.targets.running.process import Process

Option = Annotated[
    Path | None,
    typer.Option(help="A Python environment, or a folder with node_modules, that has the runtime."),
]
_HOSTS = Path("build/hosts")


@functools.cache
def process_of(target: str, environment: Path | None = None) -> Process:
    """One process for each target, which lasts as long as this one."""
    name, _, release = target.partition("@")
    found = adapter.find(name) or targets.find(target).runtimes[0].adapter
    if found is None or found.runner is None:
        raise InputError(f"opwright cannot run models on {target}")
    process = Process(found, environment)
    if environment is None and (release or not _starts(process)):
        process.close()
        is_npm = found.runner.suffix == ".mjs"
        process = Process(found, installed(target, found.requirements(release), is_npm))
    atexit.register(process.close)
    return process


def _starts(process: Process) -> bool:
    with contextlib.suppress(RunError):
        return bool(process.version)
    return False


def installed(name: str, packages: Sequence[str], is_npm: bool = False) -> Path:
    """The folder of an environment that holds these packages."""
    folder = (_HOSTS / name).absolute()
    if not (folder / "installed").exists():
        command: list[str | Path] = [
            "npm",
            "install",
            "--silent",
            "--ignore-scripts",
            "--prefix",
            folder,
        ]
        if not is_npm:
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            pip = [sys.executable, "-m", "pip", "--python", str(folder)]
            command = [*pip, "install", "--quiet", "--no-compile"]
        subprocess.run([*command, *packages], check=True, timeout=900)
        (folder / "installed").touch()
    return folder
