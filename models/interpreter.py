"""Running a model node by node, for when onnxruntime cannot load it whole.

A standard node runs on onnxruntime if it can, and else on ONNX's reference evaluator. Control flow
is done here, because the evaluator's Loop mishandles scan outputs and its functions cannot see
foreign ops.
"""

import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from opwright.models import runners
from opwright.models.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, Data
from opwright.models.errors import RunError
from opwright.models.extensions import EXTENSIONS_DOMAIN, register_extensions
from opwright.models.graphs import describe, element_type, op_name, subgraphs, to_array
from opwright.models.ill_typed import LenientTypes

# Takes a node and its inputs, with None for absent ones, and returns its outputs.
NodeReference: TypeAlias = Callable[[ir.Node, Sequence[Any]], Sequence[Any]]
_Scope: TypeAlias = MutableMapping[ir.Value, Any]

_MOST_LOOP_TURNS = 100_000


class Interpreter:
    """A runner that takes the meaning of foreign nodes from `find_reference`.

    `on_reference` names the first outputs of nodes that onnxruntime is not to be trusted with.
    With `is_lenient`, nodes whose types break ONNX's rules run too, and a Cast to float16 that
    is named there does not overflow.
    """

    def __init__(
        self,
        model: ir.Model,
        find_reference: Callable[[ir.Node], NodeReference | None],
        on_reference: Collection[str] = (),
        is_lenient: bool = False,
    ) -> None:
        self._model = model
        self._find_reference = find_reference
        self._on_reference = on_reference
        self._lenient = LenientTypes(model.opset_imports.get("", 1)) if is_lenient else None
        self._sessions: dict[object, runners.Runner | None] = {}

    def __call__(self, feeds: Mapping[str, Data], /) -> list[Data]:
        graph = self._model.graph
        given = {value: feeds[value.name or ""] for value in graph.inputs if value.name in feeds}
        with np.errstate(all="ignore"):
            was_needed = self._lenient and self._lenient.is_needed
            results = self._run_graph(graph, dict(given), {})
            if self._lenient and self._lenient.is_needed and not was_needed:
                # The nodes before the first ill-typed one were still rounded.
                results = self._run_graph(graph, given, {})
            return results

    def _run_graph(self, graph: ir.Graph, scope: _Scope, bound: Mapping[str, ir.Attr]) -> list[Any]:
        for value in graph.initializers.values():
            if value not in scope and value.const_value is not None:
                scope[value] = to_array(value.const_value)
        for node in graph:
            inputs = [None if value is None else scope[value] for value in node.inputs]
            try:
                outputs = self._run_node(node, inputs, scope, bound)
            except Exception as error:  # references are free to raise anything
                raise RunError(f"{describe(node)}: {error}") from error
            for value, output in zip(node.outputs, outputs, strict=False):
                scope[value] = np.asarray(output) if np.isscalar(output) else output
            if any(value not in scope and value.name for value in node.outputs):
                raise RunError(f"{describe(node)} gives only {len(outputs)} outputs")
        return [scope[value] for value in graph.outputs]

    def _run_node(
        self, node: ir.Node, inputs: list[Any], scope: _Scope, bound: Mapping[str, ir.Attr]
    ) -> Sequence[Any]:
        node = with_bound_attributes(node, bound)

        def run_body(name: str, *arguments: Any) -> list[Any]:
            body = node.attributes[name].as_graph()
            local = dict(zip(body.inputs, arguments, strict=True))
            return self._run_graph(body, ChainMap(local, scope), bound)

        if reference := self._find_reference(node):
            return reference(node, inputs)
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            arguments = dict(itertools.zip_longest(function.inputs, inputs))
            return self._run_graph(function.graph, arguments, call_attributes(node, function))
        if (node.domain, node.op_type) == ("", "If"):
            return run_body("then_branch" if inputs[0].item() else "else_branch")
        if (node.domain, node.op_type) == ("", "Loop"):
            return _run_loop(node, inputs, run_body)
        if (node.domain, node.op_type) == ("", "SplitToSequence"):
            return [_split_to_sequence(node, *inputs)]
        opsets = {node.domain: 1, **self._model.opset_imports}
        run = functools.partial(_in_float32, node, opsets=opsets, run=self._run_standard)
        if self._lenient is None:
            return run(inputs)
        is_named = node.outputs[0].name in self._on_reference
        return self._lenient.run(node, inputs, run, is_named and _may_make_float16(node))

    def _run_standard(
        self, node: ir.Node, inputs: list[Any], opsets: Mapping[str, int]
    ) -> list[Any]:
        is_trusted = op_name(node) != "Constant" and node.outputs[0].name not in self._on_reference
        if is_trusted and not _has_metadata(inputs):
            model, feeds = _single_node_model(node, inputs, opsets)
            # Equal nodes share a session, unless each has a random generator of its own.
            key = model.SerializeToString(), "seed" in node.attributes and node.outputs[0].name
            if key not in self._sessions:
                self._sessions[key] = _small_session(model)
            if session := self._sessions[key]:
                with contextlib.suppress(RunError):
                    return _spread(node, session(feeds))
        return evaluate_node(node, inputs, opsets)


def _may_make_float16(node: ir.Node) -> bool:
    is_cast = node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT16
    return is_cast or node.op_type == "CastLike"


def _has_metadata(data: Any) -> bool:
    """The references of quantized ATen nodes hand on scales in a dtype, where NumPy keeps them."""
    if isinstance(data, list):
        return any(map(_has_metadata, data))
    return isinstance(data, np.ndarray) and data.dtype.metadata is not None


def _in_float32(
    node: ir.Node, inputs: list[Any], opsets: Mapping[str, int], run: Callable[..., list[Any]]
) -> list[Any]:
    """Round a 16-bit node's results once, as runtimes do. NumPy would round each term of a sum."""
    half = getattr(inputs[0], "dtype", None) if inputs else None
    if half is None or half not in (FLOAT16, BFLOAT16) or subgraphs(node):
        return run(node, inputs, opsets)
    known = onnx.defs.has(node.op_type, opsets[node.domain], node.domain)
    schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain) if known else None
    if schema is None or schema.outputs[0].type_str != (variable := schema.inputs[0].type_str):
        return run(node, inputs, opsets)
    wide = [
        each.astype(FLOAT32) if each is not None and each.dtype == half else each for each in inputs
    ]
    formals = itertools.chain(schema.outputs, itertools.repeat(schema.outputs[-1]))
    return [
        result.astype(half) if result is not None and formal.type_str == variable else result
        for result, formal in zip(run(node, wide, opsets), formals, strict=False)
    ]


def call_attributes(call: ir.Node, function: ir.Function) -> dict[str, ir.Attr]:
    """The attributes that the body of `function` sees when `call` calls it."""
    defaults = {name: attr for name, attr in function.attributes.items() if attr.value is not None}
    return defaults | dict(call.attributes)


def bind_attributes(node: ir.Node, bound: Mapping[str, ir.Attr]) -> list[ir.Attr]:
    """The attributes of a node in a function's body, with references to the caller's filled in."""
    attributes = []
    for name, attribute in node.attributes.items():
        if not attribute.is_ref():
            attributes.append(attribute)
        elif given := bound.get(attribute.ref_attr_name or ""):
            attributes.append(ir.Attr(name, given.type, given.value))
    return attributes


def with_bound_attributes(node: ir.Node, bound: Mapping[str, ir.Attr]) -> ir.Node:
    if not any(attribute.is_ref() for attribute in node.attributes.values()):
        return node
    return ir.Node(
        node.domain,
        node.op_type,
        [value and ir.Value(name=value.name) for value in node.inputs],
        bind_attributes(node, bound),
        overload=node.overload,
        outputs=[ir.Value(name=value.name) for value in node.outputs],
        name=node.name,
    )


def turn_shape(body: ir.Graph) -> tuple[int, ...]:
    """A Loop counts its turns in a scalar, or in a vector of one element if its body says so."""
    return (1,) * len(body.inputs[0].shape or ())


def _split_to_sequence(node: ir.Node, x: Array, split: Array | None = None) -> list[Array]:
    """As onnxruntime does it, and PyTorch's unbind needs: `keepdims` also holds for a size of 1."""
    axis = node.attributes.get_int("axis", 0)
    length = x.shape[axis]
    if split is not None and split.ndim:
        if split.sum() != length or (split < 0).any():
            raise ValueError(f"the sizes {split.tolist()} do not add up to {length}")
        return np.split(x, np.cumsum(split), axis)[:-1]
    if (size := 1 if split is None else split.item()) <= 0:
        raise ValueError(f"the size of a piece must be positive, not {size}")
    pieces = np.split(x, range(0, length, size), axis)[1:]
    if size == 1 and not node.attributes.get_int("keepdims", 1):
        return [piece.squeeze(axis) for piece in pieces]
    return pieces


def _run_loop(node: ir.Node, inputs: list[Any], run_body: Callable[..., list[Any]]) -> list[Any]:
    limit, condition, *carried = inputs + [None] * (2 - len(inputs))
    body = node.attributes["body"].as_graph()
    scanned_values = body.outputs[1 + len(carried) :]
    scanned: list[list[Any]] = [[] for _ in scanned_values]
    going = np.array(True) if condition is None else condition
    for turn in itertools.count():
        if (limit is not None and turn >= limit.item()) or (condition is not None and not going):
            break
        if turn == _MOST_LOOP_TURNS:
            raise RunError(f"the loop has not ended after {turn} turns")
        going, *results = run_body(
            "body", np.full(turn_shape(body), turn, np.int64), going, *carried
        )
        for collected, result in zip(scanned, results[len(carried) :], strict=True):
            collected.append(result)
        carried = results[: len(carried)]
    if not all(scanned):
        raise RunError("a loop that never turns leaves the shape of its scan outputs undefined")
    return carried + [np.stack(collected) for collected in scanned]


def evaluate_node(node: ir.Node, inputs: Sequence[Any], opsets: Mapping[str, int]) -> list[Any]:
    """Run one node on ONNX's reference evaluator."""
    model, feeds = _single_node_model(node, inputs, opsets)
    try:
        evaluator = ReferenceEvaluator(model)
    except NotImplementedError:
        raise RunError("no reference implementation is known for this op") from None
    return _spread(node, evaluator.run(None, feeds))


def run_on_onnxruntime(
    node: ir.Node, inputs: Sequence[Any], opsets: Mapping[str, int]
) -> list[Any]:
    model, feeds = _single_node_model(node, inputs, opsets)
    # Resize does not load unless the length of its `sizes` is declared.
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_value = feeds[value.name].shape[axis]
    return _spread(node, runners.OnnxRuntimeRunner(model)(feeds))


def _small_session(model: onnx.ModelProto) -> runners.Runner | None:
    """One of many, so it keeps no threads and no memory. None if the model does not load."""
    options = runners.quiet_options()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    if model.graph.node[0].domain == EXTENSIONS_DOMAIN:
        register_extensions(options)
    try:
        return runners.OnnxRuntimeRunner(model, options)
    except RunError:
        return None


def _single_node_model(
    node: ir.Node, inputs: Sequence[Any], opsets: Mapping[str, int]
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """It holds none of the graph's names, and no size."""
    given = {f"#in{place}": place for place, data in enumerate(inputs) if data is not None}
    values = dict(enumerate(node.inputs))
    proto = onnx.helper.make_node(
        node.op_type,
        [f"#in{place}" * (data is not None) for place, data in enumerate(inputs)],
        [f"#out{place}" * bool(value.name) for place, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    graph = onnx.helper.make_graph(
        [proto],
        "node",
        [_declare(name, values.get(place), inputs[place]) for name, place in given.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in proto.output if name],
    )
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    feeds = {name: inputs[place] for name, place in given.items()}
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def _declare(name: str, value: ir.Value | None, data: Data) -> onnx.ValueInfoProto:
    code = onnx.helper.np_dtype_to_tensor_dtype
    if isinstance(data, list):
        dtype = data[0].dtype if data else element_type(value) or np.dtype(np.float32)
        return onnx.helper.make_tensor_sequence_value_info(name, code(dtype), None)
    return onnx.helper.make_tensor_value_info(name, code(data.dtype), [None] * data.ndim)


def _spread(node: ir.Node, results: Any) -> list[Any]:
    """Put None in the place of each output that the node leaves out."""
    remaining = iter(results)
    return [next(remaining) if value.name else None for value in node.outputs]
