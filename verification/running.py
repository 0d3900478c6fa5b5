"""The ways to run a model, and which of them tells the truth about an original."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from opwright import session
from opwright.graph.facts import infer_everything
from opwright.models import runners
from opwright.models.errors import RunError
from opwright.models.graphs import all_nodes, describe, nested_graphs
from opwright.models.interpreter import Interpreter
from opwright.models.runners import Runner
from opwright.ops import catalog
from opwright.rewrites.engine.references import find_reference
from opwright.rewrites.targets import overflowing_masks
from opwright.rewrites.targets.runtimes.onnxruntime.adapter import ADAPTER as ONNXRUNTIME
from opwright.verification.randomness import repeatable

_SECONDS_PER_RUN = 300


@dataclass(frozen=True)
class Engine:
    """One way to run models."""

    name: str
    _open: Callable[[ir.Model], Runner]

    def open(self, model: ir.Model) -> Runner:
        """With the same random numbers on every run. Raises RunError if it does not load."""
        return repeatable(model, self._open)


def open_runner(
    model: ir.Model, with_kernels: bool = True, timeout_seconds: float | None = _SECONDS_PER_RUN
) -> runners.OnnxRuntimeRunner:
    try:
        return _open_runner(model, with_kernels, timeout_seconds, has_exact_sums=True)
    except RunError as error:
        # For exact sums it converts int8 weights, and fails on those that have several readers.
        if "replace the existing tensor" not in str(error):
            raise
    return _open_runner(model, with_kernels, timeout_seconds, has_exact_sums=False)


def _open_runner(
    model: ir.Model, with_kernels: bool, timeout_seconds: float | None, has_exact_sums: bool
) -> runners.OnnxRuntimeRunner:
    options = runners.quiet_options()
    options.enable_cpu_mem_arena = False  # several sessions are open, and each would keep its peak
    # Without VNNI, onnxruntime's sums of bytes saturate unless it is asked for exact ones.
    options.add_session_config_entry("session.x64quantprecision", str(int(has_exact_sums)))
    if with_kernels and has_custom_ops(model):
        session.register(options)
    if session.EXTENSIONS_DOMAIN in model.opset_imports:
        session.register_extensions(options)
    return runners.OnnxRuntimeRunner(model, options, timeout_seconds)


STOCK = Engine("onnxruntime", functools.partial(open_runner, with_kernels=False))
KERNELS = Engine("opwright's kernels", open_runner)


def node_by_node(on_reference: Collection[str] = (), is_lenient: bool = False) -> Engine:
    """The reference takes the nodes that onnxruntime cannot, and those with the named outputs."""
    return Engine(
        "the ONNX reference",
        lambda model: Interpreter(model, find_reference, on_reference, is_lenient),
    )


def has_custom_ops(model: ir.Model) -> bool:
    return any(catalog.find(node.domain, node.op_type) for node in all_nodes(model))


def has_bodies(model: ir.Model) -> bool:
    """Whether each custom node has a stored decomposition."""
    custom = [node for node in all_nodes(model) if catalog.find(node.domain, node.op_type)]
    return all(node.op_identifier() in model.functions for node in custom)


def users_engines(model: ir.Model) -> list[Engine]:
    """Each way in which a user may run the model."""
    if session.why_no_kernels():
        return [STOCK]
    return [KERNELS] * has_custom_ops(model) + [STOCK] * has_bodies(model)


def mended_faults(original: ir.Model, other: ir.Model) -> dict[str, str]:
    """onnxruntime's known faults that only the original meets, by the first output of the node."""
    before = _known_faults(original)
    after = _known_faults(other) if before else {}
    return {name: fault for name, fault in before.items() if name not in after}


def _known_faults(model: ir.Model) -> dict[str, str]:
    facts = infer_everything(model.clone())
    graph = facts.model.graph
    return {
        node.outputs[0].name or "": f"{describe(node)}: {fault.reason}"
        for inner in nested_graphs(graph)
        for node in inner
        if (fault := ONNXRUNTIME.quirk_of(node, facts))
    } | {
        each.outputs[0].name or "": f"{describe(node)}: {overflowing_masks.OBJECTION.reason}"
        for node in graph.all_nodes()
        for each in overflowing_masks.overflowed_nodes(node)
        if each.op_type in ("Cast", "CastLike")
    }
