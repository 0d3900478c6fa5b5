"""Changes of meaning that no form can carry across, upwards or downwards."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline
from opwright.models.graphs import element_type
from opwright.rewrites.opsets.form import Form, Steps

FORMER_HAMMING_COEFFICIENTS = {
    "alpha": float(np.float32(25 / 46)),
    "beta": float(np.float32(21 / 46)),
}


def add_to(steps: Steps) -> None:
    steps.at(9, "Scan")(_batch_axis_of_scan)
    steps.at(14, "BatchNormalization")(_training_outputs)
    steps.at(22, "AveragePool", "MaxPool")(_windows_that_start_in_the_padding)
    steps.at(24, "Cast", "CastLike")(_saturated_infinity)


def _batch_axis_of_scan(g: Builder, form: Form) -> None:
    raise Decline("Scan has a batch axis in opset 8 only")


def _training_outputs(g: Builder, form: Form) -> None:
    if len(form.node.outputs) > 1:
        raise Decline("its training outputs change in opset 14")


def _windows_that_start_in_the_padding(g: Builder, form: Form) -> None:
    if not form.attributes.get("ceil_mode"):
        return
    kernel = form.attributes["kernel_shape"]
    rank = len(kernel)
    pads = form.attributes.get("pads", [0] * 2 * rank)
    for axis, width in enumerate(kernel):
        stride = form.attributes.get("strides", [1] * rank)[axis]
        reach = (width - 1) * form.attributes.get("dilations", [1] * rank)[axis] + 1
        size = g.dim(form.inputs[0], 2 + axis)
        room = pads[axis] + pads[rank + axis] - reach
        overhang = -(size + room) % stride if isinstance(size, int) else stride - 1
        if pads[rank + axis] + overhang >= reach:
            raise Decline("its last window may start in the padding, which changes in opset 22")


def _saturated_infinity(g: Builder, form: Form) -> None:
    result: ir.Value = form.node.outputs[0]
    if "fnuz" in str(element_type(result)) and form.attributes.get("saturate", 1):
        raise Decline(f"what infinity becomes in {element_type(result)} changes in opset 24")
