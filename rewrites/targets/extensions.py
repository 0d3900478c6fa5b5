"""The domain of onnxruntime-extensions, where tf2onnx also puts ops that nobody implements."""

from onnx import helper

from opwright.models import runners
from opwright.models.errors import RunError
from opwright.models.extensions import EXTENSIONS_DOMAIN, register_extensions


def objection(op_type: str) -> str | None:
    """If onnxruntime-extensions is not installed, its ops cannot be checked and are accepted."""
    options = runners.quiet_options()
    if not register_extensions(options):
        return None
    # It does not list its ops, so load a node with no inputs and see if the op is unknown.
    node = helper.make_node(op_type, [], ["y"], domain=EXTENSIONS_DOMAIN)
    graph = helper.make_graph([node], "g", [], [])
    imports = [helper.make_opsetid("", 13), helper.make_opsetid(EXTENSIONS_DOMAIN, 1)]
    try:
        runners.OnnxRuntimeRunner(
            helper.make_model(graph, opset_imports=imports, ir_version=8), options
        )
    except RunError as error:
        if "is not a registered function/op" in str(error):
            return "onnxruntime-extensions does not have this op"
    return None
