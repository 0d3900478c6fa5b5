"""`make mutants`: verification must find planted defects, and must pass right rewrites."""

import itertools
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import onnx_ir as ir
import typer

from opwright import pipeline
from opwright.graph.facts import infer_everything
from opwright.models import loading
from opwright.models.dtypes import Data
from opwright.models.errors import OpwrightError, RunError
from opwright.models.runners import OnnxRuntimeRunner
from opwright.tools.mutants.defects import DEFECTS
from opwright.tools.mutants.subjects import SUBJECTS, Feeds

_HARMFUL_CHANGE = 0.01
_SHARE_TO_CATCH = 0.98


def _mutants(model: ir.Model, seed: int) -> Iterator[tuple[str, str, ir.Model]]:
    """Each kind of defect in turn, for as long as the caller wants more."""
    random = np.random.default_rng(seed)
    annotated = model.clone()
    infer_everything(annotated)
    for defect in itertools.cycle(DEFECTS):
        mutant = annotated.clone()
        if place := defect(mutant.graph, random):
            for node in mutant.graph:
                for value in node.outputs:
                    value.shape = value.const_value = None
            yield defect.__name__.replace("_", " "), place, mutant


def _change(mutant: ir.Model, cases: Sequence[tuple[Feeds, list[Data]]]) -> float:
    """The relative RMS change of the output that moves most, by NumPy alone."""
    run, largest = OnnxRuntimeRunner(mutant, timeout_seconds=300), 0.0
    for feeds, expected in cases:
        for got, wanted in zip(run(feeds), expected, strict=True):
            if np.shape(got) != np.shape(wanted):
                return np.inf
            with np.errstate(all="ignore"):
                error = np.linalg.norm(np.subtract(got, wanted, dtype=np.float64))
                largest = max(largest, np.nan_to_num(error / np.linalg.norm(wanted), nan=np.inf))
        if largest > _HARMFUL_CHANGE:
            break
    return largest


def _plant(name: str, seed: int, counts: Counter[str], by_kind: Counter[tuple[str, bool]]) -> None:
    subject = SUBJECTS[name]
    model = loading.load(subject.path())
    run = OnnxRuntimeRunner(model)
    cases = [(feeds, run(feeds)) for feeds in subject.inputs(subject.path())]
    del run
    goal = counts["planted"] + subject.defects
    for kind, place, mutant in _mutants(model, seed + zlib.crc32(name.encode())):
        try:
            change = _change(mutant, cases)
        except RunError:  # a model that does not run is no test of verification
            continue
        counts["planted"] += 1
        verdict = "harmless"
        if change > _HARMFUL_CHANGE:
            is_caught = pipeline.verify(model, mutant).status == "mismatch"
            verdict = "caught" if is_caught else "MISSED"
            by_kind[kind, is_caught] += 1
        counts[verdict] += 1
        print(f"{verdict:8} {name}: {kind}, {place}; moves an output by {change:.2g}", flush=True)
        if counts["planted"] == goal:
            return


def _is_verified(name: str, fuse: bool) -> bool:
    path, start = SUBJECTS[name].path(), time.perf_counter()
    try:
        detail, is_verified = pipeline.rewrite(path, fuse=fuse).report.verification.detail, True
    except OpwrightError as error:
        detail, is_verified = str(error), False
    label = f"{'verified' if is_verified else 'REFUSED':8} {name}, {'fused' if fuse else 'plain'}"
    print(f"{label}, in {time.perf_counter() - start:.1f} s: {detail}", flush=True)
    return is_verified


def main(
    models: Annotated[list[str] | None, typer.Argument(help=", ".join(SUBJECTS))] = None,
    seed: Annotated[int, typer.Option(help="Another seed plants other defects.")] = 0,
) -> None:
    """Exits 1 if a right rewrite is refused, or if over 2% of the harmful defects are missed."""
    if unknown := set(models or ()) - SUBJECTS.keys():
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(SUBJECTS)}")
    counts: Counter[str] = Counter()
    by_kind: Counter[tuple[str, bool]] = Counter()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # for the inputs of each mismatch
        for name in models or SUBJECTS:
            counts["refused"] += sum(not _is_verified(name, fuse) for fuse in (False, True))
            _plant(name, seed, counts, by_kind)
    for kind in dict.fromkeys(kind for kind, _ in by_kind):
        print(f"{kind}: {by_kind[kind, True]} caught, {by_kind[kind, False]} missed")
    harmful = counts["caught"] + counts["MISSED"]
    print(f"{counts['planted']} planted, {harmful} harmful, {counts['caught']} caught.")
    print(f"{counts['refused']} right rewrites were refused.")
    raise typer.Exit(counts["refused"] > 0 or counts["caught"] < _SHARE_TO_CATCH * harmful)


if __name__ == "__main__":
    typer.run(main)
