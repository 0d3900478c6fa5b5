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
    profile: Annotated[bool, typer.Option("--profile", help="Show the time by op.")] = False,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """Time models side by side, on stock onnxruntime and with opwright's kernels."""
    from opwright.models import loading, timing
    from opwright.models.errors import RunError
    from opwright.tools.benchmarks import contenders
    from opwright.tools.benchmarks.profile import time_by_op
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
    if not entrants or feeds is None:
        raise RunError("\n".join(refusals))
    seconds = timing.race(entrants)
    profiles = {
        (path, runtime): time_by_op(path, feeds, runtime == "opwright", threads)
        for path, runtime in (entrants if profile else ())
    }
    if json:
        rows = [
            {"model": str(path), "runtime": runtime, "seconds": time}
            | ({"profile": [each._asdict() for each in profiles[path, runtime]]} if profile else {})
            for (path, runtime), time in seconds.items()
        ]
        console.print_json({"timings": rows, "refusals": refusals})
        return
    baseline = next(iter(seconds.values()))
    console.print_table(
        ("Model", "Runtime", "Time", "Speed"),
        [(*key, timing.duration(time), f"{baseline / time:.2f}x") for key, time in seconds.items()],
    )
    for (path, runtime), ops_times in profiles.items():
        total = sum(each.seconds for each in ops_times) or 1
        console.print_text(f"\n{path} on {runtime}")
        console.print_table(
            ("Op", "Nodes", "Time", "Share"),
            [(op, nodes, timing.duration(t), f"{t / total:.0%}") for op, nodes, t in ops_times],
        )
    for refusal in refusals:
        console.print_text(refusal)
