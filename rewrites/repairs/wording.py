"""How the repairs of types name what they found."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterable

import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.flaws import Flaw, and_more
from opwright.models.graphs import node_label, op_name


def name_of(dtype: ir.DataType | None) -> str:
    return dtypes.name_of(dtype.numpy()) if dtype else "an unknown type"


def flaw_of(
    node: ir.Node,
    problem: str,
    remedy: str,
    is_repaired: bool = True,
    tolerated_by: Collection[str] = (),
) -> Flaw:
    return Flaw(problem, remedy, is_repaired, tolerated_by, op_name(node), [node_label(node)])


def grouped(flaws: Iterable[Flaw]) -> list[Flaw]:
    """One for each op and remedy, since a converter makes the same mistake in every layer."""
    groups: dict[tuple[str, str], list[Flaw]] = defaultdict(list)
    for flaw in flaws:
        groups[flaw.op, flaw.remedy].append(flaw)
    return [
        dataclasses.replace(
            group[0],
            problem=group[0].problem + and_more(group),
            nodes=[name for flaw in group for name in flaw.nodes],
        )
        for group in groups.values()
    ]
