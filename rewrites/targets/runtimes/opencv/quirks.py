"""What OpenCV gets wrong although it has a kernel."""

import onnx_ir as ir

from opwright.graph.facts import shape_of
from opwright.graph.matching import made_by
from opwright.rewrites.targets.objections import Objection, wrong_result
from opwright.rewrites.targets.quirks import Quirk, attribute_of, input_at


def _may_scatter_more_than_it_holds(node: ir.Node) -> bool:
    axis = attribute_of(node, "axis") or 0
    held, given = ((shape_of(each) or [None] * 32)[axis] for each in node.inputs[:2] if each)
    if isinstance(held, int) and isinstance(given, int):
        return held < given
    longer = made_by(input_at(node, 0), "Concat")
    is_lengthened = longer and made_by(longer.inputs[-1], "Expand", "Constant")
    return not is_lengthened and (held is None or held != given) and given != 1


QUIRKS = (
    Quirk(
        ("LogSoftmax",),
        lambda node: True,
        wrong_result("OpenCV takes the Log of a Softmax, which is -inf for very low scores"),
    ),
    Quirk(
        ("Scatter", "ScatterElements"),
        _may_scatter_more_than_it_holds,
        Objection(
            "OpenCV fails on more updates along the axis than the data has elements",
            only_rule="scatter-into-a-longer-axis",
        ),
    ),
)
