"""Exporting from a framework: capture, rewrite, and check against the framework itself."""

import dataclasses
import importlib.util
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opwright import pipeline
from opwright.export.hooks.export import Export
from opwright.export.hooks.sizes import Resizer
from opwright.models import loading
from opwright.models.dtypes import Data
from opwright.models.errors import InputError, MismatchError
from opwright.models.graphs import required_inputs
from opwright.models.inputs import conform
from opwright.rewrites import targets
from opwright.verification.comparison import Comparison
from opwright.verification.difference import Tolerance


def export_torch(
    module: Any,
    args: Any,
    path: str | os.PathLike[str],
    *,
    target: targets.Names = None,
    fuse: bool = False,
    tolerance: float | None = None,
    **options: Any,
) -> pipeline.Result:
    """`torch.onnx.export(module, args, path, **options)`, with splits and masked fills kept right.

    The model is rewritten as by `rewrite`, and compared with the eager module at several sizes of
    its dynamic axes. Nothing is written if they differ (MismatchError) or if a graph cannot
    express the module (IllegalModelError).
    """
    targets.find(target, fuse)
    _require({"torch": "'opwright[torch]'", "onnxscript": "'opwright[torch]'"})
    from opwright.export.hooks.pytorch.exporting import exported

    with (
        tempfile.TemporaryDirectory(prefix="opwright-") as folder,
        exported(module, args, Path(folder, "model.onnx"), options) as export,
    ):
        return _rewrite_and_check(export, path, target, fuse, tolerance)


def export_paddle(
    layer: Any,
    args: Any,
    path: str | os.PathLike[str],
    *,
    input_spec: Sequence[Any] | None = None,
    target: targets.Names = None,
    fuse: bool = False,
    tolerance: float | None = None,
    **options: Any,
) -> pipeline.Result:
    """As `export_torch`, for a Paddle layer. `options` go to `paddle2onnx.export`.

    `args` holds an InputSpec for each input. Or it holds example tensors, and `input_spec` says
    which of their axes are dynamic.
    """
    targets.find(target, fuse)
    # paddle2onnx asks for an older onnx than ours, but does not use it.
    _require({"paddle": "'opwright[paddle]'", "paddle2onnx": "--no-deps paddle2onnx"})
    from opwright.export.hooks.paddlepaddle.exporting import exported

    with (
        tempfile.TemporaryDirectory(prefix="opwright-") as folder,
        exported(layer, args, input_spec, Path(folder, "model.onnx"), options) as export,
    ):
        return _rewrite_and_check(export, path, target, fuse, tolerance)


def _require(packages: Mapping[str, str]) -> None:
    for package, arguments in packages.items():
        if importlib.util.find_spec(package) is None:
            raise InputError(f"this export needs {package}: pip install {arguments}")


def _rewrite_and_check(
    export: Export,
    path: str | os.PathLike[str],
    target: targets.Names,
    fuse: bool,
    tolerance: float | None,
) -> pipeline.Result:
    resizer = Resizer(export)
    names = [value.name or "" for value in required_inputs(export.model.graph)]
    if missing := [name for name in names if name not in export.example]:
        raise InputError(f"the example has no value for the input {missing[0]!r}")
    cases: Sequence[tuple[dict[str, Data], list[Data]]] = [
        (conform({name: feeds[name] for name in names}, export.model.graph), list(results))
        for feeds, results in resizer.cases()
    ]
    result = pipeline.rewrite(export.model, target, fuse, verify=False)
    outcome = Comparison(export.model, result.model, Tolerance(tolerance)).on_results(
        export.framework, cases, must_load=targets.find(target, fuse).runs_our_kernels
    )
    if not outcome:
        raise MismatchError(f"the export differs from {export.framework}: {outcome.detail}")
    if resizer.unvaried:
        warnings.warn(
            f"{export.framework} refused every other size that was tried for "
            f"{', '.join(resizer.unvaried)}, so only the example's was checked",
            stacklevel=3,
        )
    result.save(path)
    # The weights of `result.model` may be in the exporter's temporary folder.
    report = dataclasses.replace(result.report, verification=outcome)
    return pipeline.Result(loading.load(path), report)
