"""Splits of a dynamic axis that are right at some lengths only."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from opwright.export.checks.probe import Probe, Unknown
from opwright.export.checks.warning import ExportWarning
from opwright.graph.facts import constant_of
from opwright.models.graphs import describe, op_name

_FEWEST_SIZES = 12
_MOST_SIZES = 130
_EXPORT_AGAIN = "Export the model again with opwright.export_torch or opwright.export_paddle."
_FIX_THE_COUNT = (
    "Declare that axis static, or split with tensor_split and export with opwright.export_torch."
)


class _Axis(NamedTuple):
    tensor: ir.Value
    position: int

    def __str__(self) -> str:
        return f"axis {self.position} of {self.tensor.name!r}"


class _Probes:
    def __init__(self, model: ir.Model) -> None:
        self._all = [Probe(model, size) for size in range(1, _MOST_SIZES)]

    def for_pieces(self, count: int) -> list[Probe]:
        """Enough lengths that each remainder, on division by the count, occurs twice."""
        return self._all[: max(_FEWEST_SIZES, 2 * count + 1)]

    def varies(self, axis: _Axis) -> bool:
        with contextlib.suppress(Unknown):
            return self._all[0].length(*axis) != self._all[-1].length(*axis)
        return False


def faulty_splits(nodes: Sequence[ir.Node], model: ir.Model) -> Iterator[ExportWarning]:
    probes = _Probes(model)
    slices: dict[_Axis, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if op_name(node) == "Slice" and (axis := _sliced_axis(node)):
            slices[axis].append(node)
        elif op_name(node) in ("Split", "SplitToSequence"):
            axis = _dynamic_axis(node, node.attributes.get_int("axis") or 0)
            if axis and probes.varies(axis):
                with contextlib.suppress(Unknown):
                    yield from _split_faults(node, axis, probes)
    for axis, group in slices.items():
        yield from _empty_slices(group, axis)
        if len(group) > 1 and probes.varies(axis):
            yield from _baked_remainders(group, axis, probes.for_pieces(len(group)))


def _dynamic_axis(node: ir.Node, index: int) -> _Axis | None:
    tensor = node.inputs[0]
    if (
        tensor is None
        or tensor.shape is None
        or not -len(tensor.shape) <= index < len(tensor.shape)
    ):
        return None
    return (
        None if isinstance(tensor.shape[index], int) else _Axis(tensor, index % len(tensor.shape))
    )


def _constant(node: ir.Node, position: int, attribute: str) -> list[int] | None:
    """An operand that older opsets give as an attribute. An absent one is empty."""
    if position >= len(node.inputs) or node.inputs[position] is None:
        return list(node.attributes.get_ints(attribute) or ())
    array = constant_of(node.inputs[position])
    return None if array is None else array.reshape(-1).tolist()


def _sliced_axis(node: ir.Node) -> _Axis | None:
    axes, steps = _constant(node, 3, "axes"), _constant(node, 4, "steps")
    if axes is None or len(axes) > 1 or steps not in ([], [1]):
        return None
    return _dynamic_axis(node, axes[0] if axes else 0)


def _empty_slices(group: Sequence[ir.Node], axis: _Axis) -> Iterator[ExportWarning]:
    bounds = {
        node: (starts[0], ends[0])
        for node in group
        if (starts := _constant(node, 1, "starts")) and (ends := _constant(node, 2, "ends"))
    }
    empty = {
        node: (start, end)
        for node, (start, end) in bounds.items()
        if start >= end and (start < 0) == (end < 0) and end != 0  # x[:0] is meant to be empty
    }
    # Between repeated or decreasing indices a piece is rightly empty, and another one follows it.
    resumptions = {start for node, (start, _) in bounds.items() if node not in empty}
    last_place = max((group.index(node) for node in bounds if node not in empty), default=-1)
    for node, (start, end) in empty.items():
        if end not in resumptions and not (start > end and group.index(node) < last_place):
            yield ExportWarning(
                "empty-slice",
                describe(node),
                f"it takes {start}:{end} of the dynamic {axis}, which is always empty; Paddle "
                "writes this for the last piece of a split",
                _EXPORT_AGAIN,
            )


def _baked_remainders(
    group: Sequence[ir.Node], axis: _Axis, probes: Sequence[Probe]
) -> Iterator[ExportWarning]:
    """Adjacent slices that cover the axis at some lengths, and drop its end at others."""
    pieces: dict[tuple[int, ...], tuple[ir.Node, tuple[int, ...]]] = {}
    for node in group:
        with contextlib.suppress(Unknown, IndexError):
            starts, ends = (
                tuple(probe.numbers(node.inputs[i])[0] for probe in probes) for i in (1, 2)
            )
            pieces.setdefault(starts, (node, ends))
    chain: list[ir.Node] = []
    edges = (0,) * len(probes)
    while edges in pieces:
        node, edges = pieces.pop(edges)
        chain.append(node)
    lengths = [probe.length(*axis) for probe in probes]
    pairs = list(zip(lengths, edges, strict=True))
    first_right = min((length for length, edge in pairs if edge == length), default=None)
    if len(chain) < 2 or len(set(edges)) == 1 or first_right is None:
        return
    if wrong := [(length, edge) for length, edge in pairs if first_right < length != edge]:
        yield ExportWarning(
            "uncovered-axis",
            describe(chain[-1]),
            f"it is the last of {len(chain)} pieces of the dynamic {axis}, whose sizes add up to "
            f"{wrong[0][1]} when the length is {wrong[0][0]}; the remainder at export is "
            "baked in",
            _EXPORT_AGAIN,
        )


def _split_faults(node: ir.Node, axis: _Axis, probes: _Probes) -> Iterator[ExportWarning]:
    sizes = node.inputs[1] if len(node.inputs) > 1 else None
    if node.op_type == "SplitToSequence" and (sizes is None or sizes.shape == ir.Shape(())):
        problem = _fixed_reads(node, axis)
    elif fixed := _constant(node, 1, "split"):
        problem = f"its sizes {fixed} fit the dynamic {axis} only at length {sum(fixed)}"
    else:
        problem = _computed_sizes(sizes, axis, probes)
    if problem:
        yield ExportWarning("uncovered-axis", describe(node), problem, _FIX_THE_COUNT)


def _fixed_reads(node: ir.Node, axis: _Axis) -> str | None:
    readers = node.outputs[0].consumers()
    if node.outputs[0].is_graph_output() or any(op_name(each) != "SequenceAt" for each in readers):
        return None
    positions = {tuple(_constant(reader, 1, "") or ()) for reader in readers}
    if len(positions) < 2 or positions != {(index,) for index in range(len(positions))}:
        return None
    return (
        f"its number of pieces follows the dynamic {axis}, but exactly {len(positions)} are read, "
        "so a longer axis loses its end"
    )


def _computed_sizes(sizes: ir.Value | None, axis: _Axis, probes: _Probes) -> str | None:
    has_fitted = False
    for probe in probes.for_pieces(len(probes.for_pieces(0)[-1].numbers(sizes))):
        numbers, length = probe.numbers(sizes), probe.length(*axis)
        fits = sum(numbers) == length and min(numbers, default=0) >= 0
        if has_fitted and not fits:
            return f"its sizes are {numbers} when the dynamic {axis} has length {length}"
        has_fitted |= fits
    return None
