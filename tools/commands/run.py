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
    from opwright.models import data_files, dtypes, loading, tensor_files
    from opwright.verification import running

    with console.working(f"Running {model.name}"):
        loaded = loading.load(model)
        runner = running.open_runner(loaded, timeout_seconds=None)
        attempts = options.inputs_to_try(inputs, shape, loaded)
        _, results = options.first_accepted(runner, attempts)
    outputs = dict(zip((value.name or "" for value in loaded.graph.outputs), results, strict=True))
    model_files = {model, *(Path(each.path) for each in data_files.external_tensors(loaded))}
    written = tensor_files.write_outputs(outputs, output, model_files) if output else []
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
