"""tract's Python package, with the model as the file declares it."""

import importlib.metadata
import os

os.environ["RUST_BACKTRACE"] = "0"  # or it would bury each error
import tract

from opwright.rewrites.targets.running.messages import Model, Run


def version() -> str:
    return f"tract {importlib.metadata.version('tract')}"


def load(model: Model) -> Run:
    runnable = tract.onnx().load(model.path).into_model().into_runnable()
    return lambda feeds: [
        each.to_numpy() for each in runnable.run([feeds[port.name] for port in model.inputs])
    ]
