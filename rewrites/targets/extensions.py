"""The domain of onnxruntime-extensions, where tf2onnx also puts ops that nobody implements."""

import importlib.util

from onnx import helper

from opwright.models import runners
from opwright.models.errors import RunError

DOMAIN = "ai.onnx.contrib"


def objection(op_type: str) -> str | None:
    """Without the package there is no telling, and the op is let through."""
    if importlib.util.find_spec("onnxruntime_extensions") is None:
        return None
    import onnxruntime_extensions

    # It has no list of its ops. A node without inputs never loads, but the error says why.
    graph = helper.make_graph([helper.make_node(op_type, [], ["y"], domain=DOMAIN)], "g", [], [])
    imports = [helper.make_opsetid("", 13), helper.make_opsetid(DOMAIN, 1)]
    options = runners.quiet_options()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    try:
        runners.OnnxRuntimeRunner(
            helper.make_model(graph, opset_imports=imports, ir_version=8), options
        )
    except RunError as error:
        if "is not a registered function/op" in str(error):
            return "onnxruntime-extensions does not have this op"
    return None
