"""Options that several commands share."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opwright.models.errors import InputError, RunError

if TYPE_CHECKING:
    import onnx_ir as ir

    from opwright.models.dtypes import Data
    from opwright.models.runners import Runner


def _load_ops(modules: list[str] | None) -> list[str] | None:
    for module in modules or ():
        from opwright.ops import catalog

        catalog.load_module(module)
    return modules


Model = Annotated[Path, typer.Argument(help="An ONNX model.", show_default=False)]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
IgnorePadding = Annotated[
    bool,
    typer.Option("--ignore-padding", help="The padded rows of outputs are not read: may be zeros."),
]
Ops = Annotated[
    list[str] | None,
    typer.Option(
        "--ops",
        metavar="MODULE",
        callback=_load_ops,
        help="A Python file or module that defines your own ops or rules.",
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        help="Inputs instead of generated ones: .npz, .npy, .pb, or a folder of input_N.pb.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="Pin an input's shape (x=2,128) or an axis's size (batch=4).",
    ),
]


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        parts = sizes.strip("[]() ").replace("x", " ").replace(",", " ").split()
        if not name or not all(part.isdecimal() for part in parts):
            raise InputError(f"--shape takes NAME=SIZES, such as x=2,128, not {text!r}")
        shapes[name] = tuple(map(int, parts))
    return shapes


def given_inputs(sources: Sequence[str] | None, model: Path) -> "list[dict[str, Data]]":
    """The one set of inputs that the user gave, or none."""
    from opwright.models import loading, tensor_files

    return [tensor_files.read_inputs(sources, loading.load(model).graph)] if sources else []


def inputs_to_try(
    sources: Sequence[str] | None, shapes: Sequence[str] | None, model: "ir.Model"
) -> "Iterator[dict[str, Data]]":
    """The user's inputs, or else generated ones, of which a model may refuse the first few."""
    from opwright.models import tensor_files
    from opwright.verification.inputs.trials import trials

    if sources:
        yield tensor_files.read_inputs(sources, model.graph)
    else:
        for trial in trials(model, parse_shapes(shapes)):
            yield from trial.feeds()


def first_accepted(
    runner: "Runner", attempts: "Iterable[dict[str, Data]]"
) -> "tuple[dict[str, Data], list[Data]]":
    errors = []
    for feeds in attempts:
        try:
            return feeds, runner(feeds)
        except RunError as error:
            errors.append(error)
    raise errors[0]
