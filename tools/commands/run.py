from pathlib import Path
from typing import Annotated

import typer

from opwright.tools import console, options


def main(
    model: options.Model,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs: .npz, .npy or .pb.")
    ] = None,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """Run a model on onnxruntime with opwright's kernels."""
    from opwright import pipeline
    from opwright.models import dtypes, loading, tensor_files

    with console.working(f"Running {model.name}"):
        loaded = loading.load(model)
        runner = pipeline.open_runner(loaded, timeout_seconds=None)
        attempts = options.inputs_to_try(inputs, shape, loaded.graph)
        _, results = options.first_accepted(runner, attempts)
    outputs = dict(zip((value.name or "" for value in loaded.graph.outputs), results, strict=True))
    written = tensor_files.write_outputs(outputs, output) if output else []
    summaries = [
        {"name": name, "dtype": dtypes.name_of(array.dtype), "shape": list(array.shape)}
        for name, array in tensor_files.flattened(outputs).items()
    ]
    if json:
        console.print_json({"outputs": summaries, "files": list(map(str, written))})
        return
    rows = [
        (*summary.values(), " ".join(map(str, array.flat[:6])) + " ..." * (array.size > 6))
        for summary, array in zip(summaries, tensor_files.flattened(outputs).values(), strict=True)
    ]
    console.print_table(("Output", "Type", "Shape", "Values"), rows)
    if not inputs and loaded.graph.inputs:
        console.print_text("The inputs were generated; give your own with --inputs.")
    for path in written:
        console.print_text(f"Wrote {path}.")
