"""Count the cases that match on a runtime, as exported and after `rewrite --target`.

A case is a folder in ONNX's backend-test layout whose inputs and outputs are plain NumPy tensors.
It matches if every one of its data sets does.
"""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import typer

from opwright import pipeline
from opwright.models.errors import OpwrightError
from opwright.models.tensor_files import read_protobuf
from opwright.rewrites import targets
from opwright.rewrites.targets.adapter import Adapter
from opwright.rewrites.targets.running.messages import DTYPES
from opwright.rewrites.targets.running.process import Process
from opwright.tools.targets import environments, node_tests
from opwright.tools.targets.node_tests import PASS, REFUSED, NodeTest, Outcome

_TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-9}


def read_cases(folders: Sequence[Path], adapter: Adapter) -> Iterator[NodeTest]:
    tolerances = _TOLERANCES | ({} if adapter.has_float64 else {"float64": _TOLERANCES["float32"]})
    for path in sorted(path for folder in folders for path in folder.rglob("model.onnx")):
        model = onnx.load(path)
        edges = (*model.graph.input, *model.graph.output)
        if all(value.type.tensor_type.elem_type in DTYPES for value in edges):
            sets = sorted(path.parent.glob("test_data_set_*"))
            data = [(_tensors(each, "input"), _tensors(each, "output")) for each in sets]
            own = (tolerances.get(each.dtype.name, 0) for _, outputs in data for each in outputs)
            error = max(own, default=0)
            error = error and max(error, adapter.tolerance, _inner_tolerance(model))
            if data:
                yield NodeTest(path.parent.name, model, data, error, error)


def _inner_tolerance(model: onnx.ModelProto) -> float:
    """Behind float32 outputs, a runtime may or may not round each float16 step."""
    casts = (each for node in model.graph.node for each in node.attribute if each.name == "to")
    return _TOLERANCES["float16"] * any(each.i == onnx.TensorProto.FLOAT16 for each in casts)


def _tensors(folder: Path, side: str) -> list[Any]:
    count = len(list(folder.glob(f"{side}_*.pb")))
    return [np.asarray(read_protobuf(folder / f"{side}_{at}.pb")[1]) for at in range(count)]


def measure(target: str, process: Process, case: NodeTest, verify: bool = False) -> list[Outcome]:
    """As exported, and after `rewrite`. Where shapes must be static, they are each data set's."""
    is_static = targets.find(target).needs_static_shapes
    parts = [case._replace(data_sets=[each]) for each in case.data_sets] if is_static else [case]
    before = [node_tests.run_test(process, _pinned(each) if is_static else each) for each in parts]
    after = [_run_rewritten(target, process, each, is_static, verify) for each in parts]
    # A failure after `rewrite` has accepted the model is the worst outcome.
    return [
        max(each, key=lambda one: (one.status != PASS, one.status != REFUSED))
        for each in (before, after)
    ]


def _shapes(case: NodeTest) -> dict[str, tuple[int, ...]]:
    feeds = node_tests.feeds_of(case.model, case.data_sets[0][0])
    return {name: data.shape for name, data in feeds.items()}


def _pinned(case: NodeTest) -> NodeTest:
    model, shapes = copy.deepcopy(case.model), _shapes(case)
    for value in model.graph.input:
        if value.name in shapes:
            code = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, shapes[value.name]))
    return case._replace(model=model)


def _run_rewritten(
    target: str, process: Process, case: NodeTest, is_static: bool, verify: bool
) -> Outcome:
    options: dict[str, Any] = {"static": True, "shapes": _shapes(case)} if is_static else {}
    options["runtime_env"] = process.environment if verify else None
    try:
        model = pipeline.rewrite(case.model, target, verify=verify, **options).to_proto()
    except OpwrightError as error:
        return node_tests.failure(REFUSED, error)
    return node_tests.run_test(process, case._replace(model=model), allows_cpu=True)


def main(
    target: str,
    folders: Annotated[list[Path], typer.Argument(help="Cases, or folders of them.")],
    environment: environments.Option = None,
    only: Annotated[str, typer.Option(help="A regular expression for the cases' names.")] = "",
    verify: Annotated[bool, typer.Option(help="Let `rewrite` verify its result.")] = False,
) -> None:
    """Exits 1 if `rewrite` accepts a case that then fails or differs."""
    process = environments.process_of(target, environment)
    stock, counts = 0, Counter[str]()
    for case in read_cases(folders, process.adapter):
        if re.search(only, case.name):
            before, after = measure(target, process, case, verify)
            stock += before.status == PASS
            counts[after.status] += 1
            if after.status != PASS:
                lost = ", though it matched as exported" * (before.status == PASS)
                print(f"{case.name}: {after.status}{lost}: {after.detail}", flush=True)
    broken = counts.total() - counts[PASS] - counts[REFUSED]
    print(
        f"{process.version}: of {counts.total()} cases, {stock} match as exported and "
        f"{counts[PASS]} after rewrite; {counts[REFUSED]} are refused, "
        f"{broken - counts[node_tests.WRONG]} accepted but fail, "
        f"{counts[node_tests.WRONG]} accepted but differ."
    )
    raise typer.Exit(bool(broken))


if __name__ == "__main__":
    typer.run(main)
