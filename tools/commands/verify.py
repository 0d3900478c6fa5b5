import dataclasses
from typing import Annotated

import typer

from opwright.tools import console, options

_LEADS = {"verified": "Verified on", "mismatch": "Different:", "unverified": "Not checked:"}


def main(
    original: options.Model,
    other: options.Model,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="For floats, relative. [default: by dtype]")
    ] = None,
    ignore_padding: options.IgnorePadding = False,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """Check that two models give the same results.

    If they do not, name the first value that differs and save the inputs in the temporary folder.
    """
    from opwright import pipeline

    given = options.given_inputs(inputs, original)
    with console.working("Comparing the models"):
        outcome = pipeline.verify(
            original, other, given, options.parse_shapes(shape), tolerance, ignore_padding
        )
    if json:
        console.print_json(dataclasses.asdict(outcome))
    else:
        # A full stop would stick to the path that ends a mismatch.
        ending = "" if outcome.failing_inputs else "."
        console.print_text(f"{_LEADS[outcome.status]} {outcome.detail}{ending}")
    raise typer.Exit(0 if outcome else 1)
