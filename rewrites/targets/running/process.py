"""Our side of a runner's process."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnx_ir as ir

from opwright.models import ort_values, saving
from opwright.models.dtypes import Data
from opwright.models.errors import InputError, RunError
from opwright.models.graphs import required_inputs
from opwright.models.runners import Runner
from opwright.rewrites.targets.adapter import Adapter
from opwright.rewrites.targets.running import messages
from opwright.rewrites.targets.running.messages import Packed, Port

_SERVE = Path(__file__).with_name("serve.py")


class CrashError(RunError):
    """The runtime ended its process, or did not answer in time."""


class Process:
    """One runtime, with one model at a time. It is started again if it dies.

    `environment` is a Python interpreter or its environment's folder, or for a runner under Node
    the folder that holds `node_modules`. Without it, that is this Python or this folder.
    """

    def __init__(
        self, adapter: Adapter, environment: Path | None = None, timeout_seconds: float = 60
    ) -> None:
        self.adapter, self.environment = adapter, environment
        self._command = _command(adapter, environment)
        self.timeout_seconds = timeout_seconds
        self._folder = tempfile.TemporaryDirectory(prefix="opwright-")
        self._log = Path(self._folder.name, "log")
        self._child: subprocess.Popen[bytes] | None = None
        self._loaded: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    @functools.cached_property
    def version(self) -> str:
        """Raises RunError if the runtime is not installed there."""
        return str(self.call("version"))

    def load(self, model: ir.Model | onnx.ModelProto, allows_cpu: bool = False) -> Runner:
        """Raises RunError if the runtime refuses the model."""
        graph = (model if isinstance(model, ir.Model) else ir.from_proto(model)).graph
        sides = [list(map(_port, side)) for side in (required_inputs(graph), graph.outputs)]
        path, order = Path(self._folder.name, "model.onnx"), [port.name for port in sides[0]]

        def load() -> None:
            self._loaded = None
            if isinstance(model, ir.Model):
                saving.save(model, path)
            else:
                path.write_bytes(model.SerializeToString())
            self.call("load", str(path), *sides, allows_cpu)
            self._loaded = load

        def run(feeds: Mapping[str, Data], /) -> list[Data]:
            if self._loaded is not load:
                load()
            ordered = {name: _packed(feeds[name]) for name in (*order, *feeds) if name in feeds}
            return list(map(_unpacked, self.call("run", ordered)))

        load()
        return run

    def call(self, verb: str, *arguments: Any) -> Any:
        child = self._child or self._start()
        assert child.stdin and child.stdout
        timer = threading.Timer(self.timeout_seconds, child.kill)
        timer.start()
        try:
            messages.send(child.stdin, [verb, *arguments])
            error, result = messages.receive(child.stdout)
        except (EOFError, OSError) as cause:
            status = child.wait()
            self._stop()
            if not timer.is_alive() or timer.finished.is_set():
                raise CrashError(f"it hung for {self.timeout_seconds:g} seconds") from cause
            lines = self._log.read_text(errors="replace").strip().splitlines()
            last = f": {lines[-1]}" if lines else ""
            raise CrashError(f"its process ended with status {status}{last}") from cause
        except BaseException:  # an answer may be half read
            self._stop()
            raise
        finally:
            timer.cancel()
        if error is not None:
            raise RunError(error)
        return result

    def _start(self) -> "subprocess.Popen[bytes]":
        variables = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        try:
            with self._log.open("wb") as log:
                self._child = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=self._folder.name,
                    env=variables,
                )
        except OSError as error:
            raise RunError(f"cannot start {self._command[0]}: {error.strerror}") from error
        return self._child

    def _stop(self) -> None:
        child, self._child, self._loaded = self._child, None, None
        if child is not None:
            with contextlib.suppress(OSError), child:  # which closes its pipes and waits
                child.kill()


def _command(adapter: Adapter, environment: Path | None) -> list[str]:
    if adapter.runner is None:
        raise InputError(f"opwright cannot run models on {adapter.name}")
    if environment is not None and not environment.exists():
        raise InputError(f"there is no environment at {environment}")
    if adapter.runner.suffix == ".mjs":
        return ["node", str(adapter.runner), str((environment or Path()).absolute())]
    python = environment or Path(sys.executable)
    if python.is_dir():
        python /= "Scripts/python.exe" if os.name == "nt" else "bin/python"
    return [str(python.absolute()), str(_SERVE), adapter.name]


def _port(value: ir.Value) -> Port:
    code = value.type.dtype if isinstance(value.type, ir.TensorType) else 0
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
    return Port(value.name or "", int(code), None if value.shape is None else dims)


def _packed(data: Any) -> Any:
    if isinstance(data, np.ndarray) and data.dtype.type.__module__ == "ml_dtypes":
        code = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
        return Packed(code, list(data.shape), ort_values.packed(data))
    return list(map(_packed, data)) if isinstance(data, list) else data


def _unpacked(data: Any) -> Any:
    if isinstance(data, Packed):
        return ort_values.unpacked(data.data, data.code, data.shape)
    return list(map(_unpacked, data)) if isinstance(data, list) else data
