import functools
from pathlib import Path
from typing import Annotated

import typer

from opwright.tools import console, options


def main(
    models: Annotated[list[Path], typer.Argument(help="Models that take the same inputs.")],
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    threads: Annotated[int, typer.Option(min=0, help="0 leaves it to onnxruntime.")] = 0,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """Time models side by side, on stock onnxruntime and with opwright's kernels."""
    from opwright.models import loading
    from opwright.models.errors import RunError
    from opwright.tools.benchmarks import contenders, timing
    from opwright.verification import running

    loaded = {path: loading.load(path) for path in models}
    entrants: dict[tuple[Path, str], timing.Contender] = {}
    refusals = []
    feeds = None
    for path, model in loaded.items():
        for runtime in ("onnxruntime", "opwright")[: 1 + running.has_custom_ops(model)]:
            try:
                runner = running.open_runner(model, with_kernels=runtime == "opwright")
                attempts = options.inputs_to_try(inputs, shape, model)
                feeds, _ = options.first_accepted(runner, attempts if feeds is None else [feeds])
            except RunError as error:
                refusals.append(f"{path} does not run on {runtime}: {error}")
                continue
            entrants[path, runtime] = functools.partial(
                contenders.on_onnxruntime, path, feeds, runtime == "opwright", threads
            )
    if not entrants:
        raise RunError("\n".join(refusals))
    seconds = timing.race(entrants)
    if json:
        rows = [
            {"model": str(path), "runtime": runtime, "seconds": time}
            for (path, runtime), time in seconds.items()
        ]
        console.print_json({"timings": rows, "refusals": refusals})
        return
    baseline = next(iter(seconds.values()))
    console.print_table(
        ("Model", "Runtime", "Time", "Speed"),
        [(*key, timing.duration(time), f"{baseline / time:.2f}x") for key, time in seconds.items()],
    )
    for refusal in refusals:
        console.print_text(refusal)
