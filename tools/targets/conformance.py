"""`make conformance`: ONNX's node tests on each runtime, as they are and after `rewrite`."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from opwright import pipeline
from opwright.models.errors import OpwrightError
from opwright.rewrites.targets.running.process import Process
from opwright.tools.targets import environments, node_tests
from opwright.tools.targets.node_tests import PASS, REFUSED, NodeTest, Outcome


def run_rewritten(
    target: str, process: Process, test: NodeTest, stock: Outcome | None = None
) -> Outcome:
    """`stock` is the outcome as it is, which stands if nothing changes."""
    try:
        model = pipeline.rewrite(test.model, target, verify=False).to_proto()
    except OpwrightError as error:
        return node_tests.failure(REFUSED, error)
    except Exception as error:
        return node_tests.failure(f"bug in opwright: {type(error).__name__}", error)
    if stock and model == test.model:
        return stock
    return node_tests.run_test(process, test._replace(model=model))


def main(
    runtimes: Annotated[list[str], typer.Argument(help="Targets that can be run.")],
    only: Annotated[str, typer.Option(help="A regular expression for the tests' names.")] = "",
    folder: Annotated[Path, typer.Option(help="For each test's outcome.")] = Path("build"),
    environment: environments.Option = None,
) -> None:
    """Exits 1 if a test passes as it is and fails after `rewrite`."""
    processes = {name: environments.process_of(name, environment) for name in runtimes}
    tests = node_tests.node_tests(only)
    regressions = [_measure(*pair, tests, folder) for pair in processes.items()]
    raise typer.Exit(any(regressions))


def _measure(runtime: str, process: Process, tests: list[NodeTest], folder: Path) -> list[str]:
    """Print what remains, and return the names of the tests that `rewrite` broke."""
    if least := process.adapter.tolerance:
        tests = [
            each._replace(rtol=max(each.rtol, least), atol=max(each.atol, least)) for each in tests
        ]
    before = [node_tests.run_test(process, test) for test in tests]
    after = [run_rewritten(runtime, process, *pair) for pair in zip(tests, before, strict=True)]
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
    path = folder / f"conformance-{Path(runtime).name}.tsv"
    with path.open("w", newline="") as file:
        table = csv.writer(file, "excel-tab")
        table.writerow(("test", "stock", "rewritten", "detail"))
        table.writerows((name, old.status, *new) for name, old, new in rows)
    stock, mended = (sum(each.status == PASS for each in column) for column in (before, after))
    version = process.version
    print(f"{version}: {mended} of {len(tests)} pass, stock {stock}. Details are in {path}.")
    return broken


if __name__ == "__main__":
    typer.run(main)
