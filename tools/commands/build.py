import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from opwright.tools import console, options


def main(
    models: Annotated[list[Path], typer.Argument(help="Fused ONNX models.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write.")],
    platform: Annotated[
        str | None, typer.Option(help="linux-x86_64 or linux-aarch64. [default: this machine's]")
    ] = None,
    cuda: Annotated[
        bool, typer.Option("--cuda", help="For sessions on the CUDA provider.")
    ] = False,
    cuda_arch: Annotated[
        list[int] | None,
        typer.Option(
            metavar="NN",
            help="A compute capability; may be repeated. [default: 80, 90 and this machine's]",
        ),
    ] = None,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """Build the models' kernels into a library that onnxruntime loads without Python."""
    from opwright.building import build

    with console.working("Compiling the kernels"):
        library = build(models, output, platform, cuda=cuda, cuda_arch=cuda_arch or ())
    if json:
        console.print_json(dataclasses.asdict(library) | {"path": str(library.path)})
        return
    console.print_table(("Kernel",), [(kernel,) for kernel in library.kernels])
    for warning in library.warnings:
        console.print_text(f"warning: {warning}")
    console.print_text(
        f"Wrote {output} ({output.stat().st_size / 1000:,.0f} kB) for {library.platform}: "
        f"{', '.join(library.instruction_sets)}."
    )
