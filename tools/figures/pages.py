"""The reference page of each op, from its record."""

import inspect
from collections.abc import Iterable, Sequence

from opwright.models import dtypes
from opwright.ops.record import Op, Operand
from opwright.tools.figures.examples import Choices, example_of, snake_case
from opwright.tools.figures.figure import figure_of
from opwright.tools.figures.listing import listing_of
from opwright.tools.figures.svg import svg_of

COMMAND = "python -m opwright.tools.figures docs/ops"
_NOTICE = f"<!-- Generated from the op records by `{COMMAND}`. -->"


def pages_of(ops: Iterable[Op]) -> dict[str, str]:
    """The text of each file, by its name."""
    ops = sorted(ops, key=lambda op: op.name)
    files = {"README.md": _index(ops)}
    for op in ops:
        example = example_of(op, Choices())
        files[f"{snake_case(op)}.svg"] = svg_of(figure_of(example))
        files[f"{snake_case(op)}.md"] = _page(op, listing_of(example, dynamic=True))
    return files


def _index(ops: Sequence[Op]) -> str:
    rows = [
        (f"[{op.name}]({snake_case(op)}.md)", " ".join(op.doc.split("\n\n")[0].split()))
        for op in ops
    ]
    return _document(
        "# Ops",
        _table(("Op", "Result"), rows),
        "`opwright explain OP` draws an op and prints the standard nodes that it lowers to. "
        "`--svg FILE` saves the figure, and `--dynamic` lowers for sizes that are not known.",
        "```sh\n"
        "opwright explain tensor_split --shape 7,4 --sections 3\n"
        "opwright explain tensor_split --shape 2,7 --indices 5,2 --axis 1 --dynamic\n"
        "opwright explain dsplit --shape 2,3,4 --sections 2\n"
        "opwright explain masked_fill --shape 3,5 --mask-shape 5 --value 0 --svg fill.svg\n"
        "opwright explain sparse_fill_empty_rows --shape 6,4 --rows 4,1,1\n"
        "```",
        "`hsplit`, `vsplit` and `dsplit` are TensorSplit along axis 1 (0 for a vector), 0 and 2. "
        "PyTorch and NumPy refuse a count that does not divide that axis, and Paddle allows it.",
    )


def _page(op: Op, listing: str) -> str:
    name = snake_case(op)
    operands = [_operand(each, "input") for each in op.inputs]
    operands += [
        _operand(each, "outputs" if op.is_variadic and each is op.outputs[-1] else "output")
        for each in op.outputs
    ]
    operands += [
        (
            f"`{each.name}`",
            "attribute",
            " or ".join(f"`{choice!r}`" for choice in each.choices) or each.kind,
            "required" if each.default is None else f"default `{each.default!r}`",
        )
        for each in op.attributes
    ]
    types = [
        f"`{variable}` is one of {', '.join(map(dtypes.name_of, allowed))}."
        for variable, allowed in op.types.items()
    ]
    return _document(
        f"# {op.name}",
        inspect.cleandoc(op.doc),
        f"![An example of {op.name}]({name}.svg)",
        "## Signature",
        f"Domain `{op.domain}`, with a {'compiled' if op.cpu else 'NumPy'} CPU kernel.",
        _table(("Name", "Role", "Type", "Notes"), operands),
        *types,
        "## In standard ONNX",
        f"The call in the figure, on dynamic axes (`opwright explain {name} --dynamic`):",
        f"```text\n{listing}\n```",
    )


def _operand(operand: Operand, role: str) -> tuple[str, ...]:
    type_name = (
        f"`{operand.type}`" if isinstance(operand.type, str) else dtypes.name_of(operand.type)
    )
    notes = ["scalar"] * operand.is_scalar + ["optional"] * operand.optional
    return f"`{operand.name}`", role, type_name, ", ".join(notes)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def _document(*blocks: str) -> str:
    return "\n\n".join([_NOTICE, *blocks]) + "\n"
