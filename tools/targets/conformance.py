"""`make conformance`: ONNX's node tests on each runtime, as they are and after `rewrite`."""

import csv
import functools
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from opwright import pipeline
from opwright.models.errors import OpwrightError
from opwright.tools.targets import node_tests
from opwright.tools.targets.isolation import Worker
from opwright.tools.targets.node_tests import CRASH, PASS, NodeTest, Outcome
from opwright.tools.targets.runtimes import RUNTIMES


def run_rewritten(runtime: str, test: NodeTest) -> Outcome:
    try:
        model = pipeline.rewrite(test.model, runtime, verify=False).to_proto()
    except OpwrightError as error:
        return node_tests.failure("refused", error)
    except Exception as error:
        return node_tests.failure(f"bug in opwright: {type(error).__name__}", error)
    return node_tests.run_test(runtime, test._replace(model=model))


def main(
    runtimes: Annotated[list[str], typer.Argument(help=f"Any of {', '.join(RUNTIMES)}.")],
    only: Annotated[str, typer.Option(help="A regular expression for the tests' names.")] = "",
    folder: Annotated[Path, typer.Option(help="For each test's outcome.")] = Path("build"),
) -> None:
    """Exits 1 if a test passes as it is and fails after `rewrite`."""
    if unknown := set(runtimes) - RUNTIMES.keys():
        raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(RUNTIMES)}")
    tests = node_tests.node_tests(only)
    regressions = [_measure(runtime, tests, folder) for runtime in runtimes]
    raise typer.Exit(any(regressions))


def _measure(runtime: str, tests: list[NodeTest], folder: Path) -> list[str]:
    """Print what remains, and return the names of the tests that `rewrite` broke."""
    with Worker() as worker:
        before, after = (
            [worker.run(functools.partial(work, runtime), test) or CRASH for test in tests]
            for work in (node_tests.run_test, run_rewritten)
        )
    rows = list(zip((test.name for test in tests), before, after, strict=True))
    remaining: dict[str, list[str]] = defaultdict(list)
    for name, _, outcome in rows:
        if outcome.status != PASS:
            remaining[outcome.status].append(name.removeprefix("test_"))
    for status, names in sorted(remaining.items()):
        print(f"{status} ({len(names)}): {' '.join(names)}\n")
    broken = [name for name, old, new in rows if old.status == PASS != new.status]
    if broken:
        print(f"Passed before and fail now ({len(broken)}): {' '.join(broken)}\n")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"conformance-{runtime}.tsv"
    with path.open("w", newline="") as file:
        table = csv.writer(file, "excel-tab")
        table.writerow(("test", "stock", "rewritten", "detail"))
        table.writerows((name, old.status, *new) for name, old, new in rows)
    stock, mended = (sum(each.status == PASS for each in column) for column in (before, after))
    version = RUNTIMES[runtime].version
    print(f"{version}: {mended} of {len(tests)} pass, stock {stock}. Details are in {path}.")
    return broken


if __name__ == "__main__":
    typer.run(main)
