"""Rewrite ONNX models so that they load, and run them on custom kernels written in Python."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opwright.building import build as build
    from opwright.exporting import export_paddle as export_paddle
    from opwright.exporting import export_torch as export_torch
    from opwright.graph.builder import Decline as Decline
    from opwright.legality import check as check
    from opwright.models.errors import DefinitionError as DefinitionError
    from opwright.models.errors import IllegalModelError as IllegalModelError
    from opwright.models.errors import InputError as InputError
    from opwright.models.errors import MismatchError as MismatchError
    from opwright.models.errors import OpwrightError as OpwrightError
    from opwright.models.errors import UnverifiedError as UnverifiedError
    from opwright.op_check import check_op as check_op
    from opwright.ops.define import define_op as define_op
    from opwright.ops.record import Sample as Sample
    from opwright.ops.record import Scalar as Scalar
    from opwright.pipeline import rewrite as rewrite
    from opwright.pipeline import verify as verify
    from opwright.rewrites.engine.rule import Stage as Stage
    from opwright.rewrites.engine.rule import rule as rule
    from opwright.session import InferenceSession as InferenceSession
    from opwright.session import register as register

# Imported on first use: a server that only opens sessions should not wait for onnx.
_HOMES = {
    "Decline": "graph.builder",
    "DefinitionError": "models.errors",
    "IllegalModelError": "models.errors",
    "InferenceSession": "session",
    "InputError": "models.errors",
    "MismatchError": "models.errors",
    "OpwrightError": "models.errors",
    "Sample": "ops.record",
    "Scalar": "ops.record",
    "Stage": "rewrites.engine.rule",
    "UnverifiedError": "models.errors",
    "build": "building",
    "check": "legality",
    "check_op": "op_check",
    "define_op": "ops.define",
    "export_paddle": "exporting",
    "export_torch": "exporting",
    "register": "session",
    "rewrite": "pipeline",
    "rule": "rewrites.engine.rule",
    "verify": "pipeline",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "patterns":
        return importlib.import_module(f"{__name__}.patterns")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
