"""The dtype, the shape and any small constant behind each value of a model that is being edited.

They are kept on the values, where onnx-shape-inference reads and writes them. Only the shapes of
the model's inputs are taken on trust, because exporters record the sizes of their one example on
values that really vary. `restore` puts the file's own annotations back.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnx_shape_inference as inference

from opwright.graph import contrib_inference
from opwright.graph.inference import CORRECTIONS, InferenceContext
from opwright.graph.inference import shape_of as shape_of
from opwright.graph.symbols import Symbols
from opwright.models.dtypes import ONNX_CODES, Array
from opwright.models.errors import InputError
from opwright.models.graphs import (
    all_graphs,
    attribute_values,
    describe,
    element_type,
    subgraphs,
    to_array,
    to_tensor,
)
from opwright.models.interpreter import evaluate_node
from opwright.ops import catalog
from opwright.ops.record import Op
from opwright.ops.shapes import Shape, Spec

LARGEST_CONSTANT = 4096
# For a model of foreign nodes alone, which names no standard opset.
_DEFAULT_OPSET = 17
# PyTorch declares a rank too many for the results of these, when the sequence came from `unbind`.
_MISDECLARED_OPS = ("SequenceAt", "ConcatFromSequence")
# The ops that shapes and axes are computed with, whose results are exact on every runtime.
_FOLDED_OPS = frozenset(
    """Abs Add And Cast CastLike Concat ConstantOfShape CumSum Div Equal Expand Gather Greater
    GreaterOrEqual Identity Less LessOrEqual Max Min Mod Mul Neg Not Or Range Reshape Slice
    Sqrt Squeeze Sub Tile Transpose Unsqueeze Where Xor""".split()
)


class _Annotation(NamedTuple):
    type: ir.TypeProtocol | None = None
    shape: ir.Shape | None = None
    const_value: ir.TensorProtocol | None = None


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def is_sequence(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType)


def constant_of(value: ir.Value | None, largest: int = LARGEST_CONSTANT) -> Array | None:
    tensor = None if value is None else value.const_value
    return None if tensor is None or tensor.size > largest else to_array(tensor)


class Facts:
    def __init__(self, model: ir.Model) -> None:
        inference.registry.collect()
        self.model = model
        self._declared: dict[ir.Value, _Annotation] = {}
        self._up_to_date: set[ir.Node] = set()
        self.unnamed: set[ir.Value] = set()
        """Values that rules wrote and that stand for nothing in the file."""
        # PyTorch declares wrong ranks after some of the operators that it leaves in the graph.
        self._has_aten = any("aten" in domain for domain in model.opset_imports)
        self._numbers = itertools.count()
        self._names: set[str | None] = set()
        for graph in all_graphs(model):
            self._names.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._names.add(node.name)
                self._names.update(value.name for value in node.outputs)
        self._context = InferenceContext(model.opset_imports, policy="override")
        self._axes = {str(dim) for value in model.graph.inputs for dim in value.shape or ()} - {
            "None"
        }
        self._symbols = Symbols(self._context, self._axes)
        self._context.reserve_symbol_names(self._axes)
        for value in model.graph.inputs:
            self._remember(value)
            self._set_shape(value, shape_of(value))
            # From IR version 4 on, a caller may feed an input that has an initializer.
            if model.ir_version >= 4:
                value.const_value = None

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def fresh_name(self, hint: str) -> str:
        while (name := f"{hint}_{next(self._numbers)}") in self._names:
            pass
        return name

    def enter(self, graph: ir.Graph, owner: ir.Node | None) -> None:
        """Learn about the initializers of a graph, and about the inputs that `owner` gives it."""
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                self._remember(value)
                value.type, value.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
        if owner is None:
            return
        # Loop and Scan line their last inputs up with their body's. Sizes may change each turn.
        given = dict(zip(reversed(graph.inputs), reversed(owner.inputs), strict=False))
        for value in graph.inputs:
            if value not in self._declared:
                self._remember(value)
                source = given.get(value) if owner.op_type in ("Loop", "Scan") else None
                value.type = value.type or (source.type if source else None)
                self._set_shape(value, _rank_only(value.shape))

    def infer(self, node: ir.Node) -> None:
        """Work out the node's outputs from its inputs, unless that is already done."""
        if node in self._up_to_date:
            return
        self._up_to_date.add(node)
        before = [(value.type, value.shape) for value in node.outputs]
        for value in node.outputs:
            self._remember(value)
            value.type = value.shape = value.const_value = None
        if op := catalog.find(node.domain, node.op_type):
            self._infer_op(node, op)
        elif node.domain == "" and node.op_type in ("If", "Loop", "Scan"):
            self._infer_control_flow(node)
        elif contrib_inference.is_contrib(node):
            self._infer_contrib(node)
        else:
            self._infer_standard(node)
        for value, earlier in zip(node.outputs, before, strict=True):
            declared = self._declared[value]
            value.type = value.type or declared.type
            if value.shape is None and is_tensor(value) and node.op_type not in _MISDECLARED_OPS:
                self._set_shape(value, _rank_only(declared.shape))
            if (value.type, value.shape) != earlier:
                self.reconsider_readers(value)

    def sweep(self, graph: ir.Graph, owner: ir.Node | None = None) -> list[ir.Node]:
        """Infer every node, in subgraphs too, and list them in that order."""
        self.enter(graph, owner)
        nodes = []
        for node in graph:
            for body in subgraphs(node):
                nodes += self.sweep(body, node)
            self.infer(node)
            nodes.append(node)
        return nodes

    def reconsider(self, node: ir.Node) -> None:
        self._up_to_date.discard(node)

    def reconsider_readers(self, value: ir.Value) -> None:
        if uses := value.uses():
            self._up_to_date.difference_update(use.node for use in uses)

    def copy(self, source: ir.Value, value: ir.Value) -> None:
        """Record that `value` is computed as `source` is."""
        self._remember(value)
        value.type, value.shape, value.const_value = source.type, source.shape, source.const_value
        self.reconsider_readers(value)

    def elements_of(self, value: ir.Value) -> Sequence[int | ir.SymbolicDim] | None:
        """The elements of a short vector of sizes, as far as inference has followed them."""
        elements: Sequence[int | ir.SymbolicDim] | None = self._context.get_symbolic_value(value)
        return elements

    def declared_type_and_shape(
        self, value: ir.Value
    ) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
        declared = self._declared.get(value) or value
        return declared.type, declared.shape

    def annotate(self, value: ir.Value, shape: Shape) -> None:
        """Store a shape in the file, with names of the caller's choosing for its dynamic axes."""
        self._set_shape(value, shape)
        self._axes.update(dim for dim in shape or () if isinstance(dim, str))
        self._declared[value] = _Annotation(value.type, self._presentable(value.shape))

    def hand_over(self, old: ir.Value, new: ir.Value) -> None:
        """`new` takes the name of `old`, and with it what the file says of it."""
        self._declared[new] = self._declared.get(old, _Annotation())
        self.unnamed.discard(new)
        new.name, new.doc_string = old.name, old.doc_string
        new.metadata_props.update(old.metadata_props)

    def restore(self) -> None:
        """Leave the file's own annotations, and add those that a runtime cannot infer itself."""
        for value, declared in self._declared.items():
            producer = value.producer()
            inferred_type, inferred_shape = value.type, value.shape
            value.type, value.shape, value.const_value = declared
            value.metadata_props.pop(inference.SYM_DATA_KEY, None)
            is_stale = not value.is_graph_output() and self._is_stale(value, inferred_shape)
            is_misdeclared = self._has_aten and _differ_in_rank(value.shape, inferred_shape)
            if is_tensor(value) and (is_stale or is_misdeclared):
                value.shape = self._presentable(inferred_shape)
            if value.type is None and value.is_graph_output():
                value.type = inferred_type
            elif (
                value.type is None and producer and catalog.find(producer.domain, producer.op_type)
            ):
                # With names for the other axes, onnxruntime would hold buffers back for reuse.
                sizes = [dim if isinstance(dim, int) else None for dim in inferred_shape or ()]
                value.type = inferred_type
                value.shape = None if inferred_shape is None else ir.Shape(sizes)

    def _is_stale(self, value: ir.Value, inferred: ir.Shape | None) -> bool:
        """A fixed size on an axis that varies, which onnxruntime would fold into a Shape node."""
        return any(
            isinstance(declared, int) and not isinstance(dim, int) and str(dim) in self._axes
            for declared, dim in zip(value.shape or (), inferred or (), strict=False)
        )

    def _presentable(self, shape: ir.Shape | None) -> ir.Shape | None:
        """Without the names that inference made up."""
        if shape is None:
            return None
        return ir.Shape(
            [dim if isinstance(dim, int) or str(dim) in self._axes else None for dim in shape]
        )

    def _remember(self, value: ir.Value) -> None:
        if value not in self._declared:
            self._declared[value] = _Annotation(value.type, value.shape, value.const_value)

    def _set_shape(self, value: ir.Value, shape: Shape) -> None:
        if shape is None:
            value.shape = None
            return
        # Some exporters write -1 or "?" for a dynamic axis.
        known = [None if dim == "?" or (isinstance(dim, int) and dim < 0) else dim for dim in shape]
        value.shape = self._context.name_anonymous_dims_in_shape(ir.Shape(known))

    def _infer_standard(self, node: ir.Node) -> None:
        version = self.model.opset_imports.get(node.domain, 1)
        rule = inference.registry.get(node.domain, node.op_type, version=version)
        try:
            if rule is not None:
                rule(self._context, node)
            if node.domain == "":
                self._correct(node)
                self._symbols.refine(node)
                self._fold(node)
        except Exception:  # a node that defeats inference is left for the runtime to judge
            for value in node.outputs:
                value.shape = value.const_value = None

    def _infer_contrib(self, node: ir.Node) -> None:
        try:
            shapes = contrib_inference.output_shapes(node, self._context)
        except Exception:  # as for a standard node, the runtime judges one that defeats inference
            shapes = []
        if shapes is None:
            self._infer_standard(node)
        for value, shape in zip(node.outputs, shapes or (), strict=False):
            self._set_shape(value, shape)
        dtypes = contrib_inference.output_dtypes(node, self._context)
        for value, dtype in zip(node.outputs, dtypes, strict=False):
            if dtype is not None:
                value.type = ir.TensorType(dtype)

    def _correct(self, node: ir.Node) -> None:
        # PyTorch declares an empty list as float32 when it cannot tell what will be put in it.
        if node.op_type == "SequenceInsert" and (piece := node.inputs[1]) and piece.type:
            node.outputs[0].type = ir.SequenceType(piece.type)
        if (correct := CORRECTIONS.get(node.op_type)) and (data := node.inputs[0]) is not None:
            shapes = correct(node, shape_of(data)) or ()
            for value, shape in zip(node.outputs, shapes, strict=False):
                value.type = value.type or data.type
                self._set_shape(value, shape)

    def _fold(self, node: ir.Node) -> None:
        result = node.outputs[0]
        if node.op_type == "Constant":
            result.const_value = ir.convenience.get_const_tensor(result)
        if node.op_type not in _FOLDED_OPS or result.const_value is not None:
            return
        if any(value is not None and value.const_value is None for value in node.inputs):
            return
        inputs = [constant_of(value) for value in node.inputs]
        if any(data is None and value for data, value in zip(inputs, node.inputs, strict=True)):
            return
        if result.shape is None or not result.shape.is_static():
            return
        if math.prod(result.shape.numpy()) <= LARGEST_CONSTANT:
            with np.errstate(all="raise"):
                (array,) = evaluate_node(node, inputs, {"": self.opset})
            if array.dtype == element_type(result) and array.shape == result.shape.numpy():
                result.const_value = to_tensor(array)

    def _infer_control_flow(self, node: ir.Node) -> None:
        """The library assumes that a loop runs to its limit, and that branches agree."""
        bodies = subgraphs(node)
        skipped = node.op_type == "Loop"  # its condition
        columns = zip(*(body.outputs[skipped:] for body in bodies), strict=False)
        for value, results in zip(node.outputs, columns, strict=False):
            value.type = next((result.type for result in results if result.type), None)
            if node.op_type == "If":
                self._set_shape(value, _common_shape([shape_of(result) for result in results]))

    def _infer_op(self, node: ir.Node, op: Op) -> None:
        try:
            inputs = op.padded(node.inputs)
            binding = op.bind(list(map(element_type, inputs)))
            op.check_attributes(attributes := attribute_values(node))
            keywords = op.keywords(attributes, len(node.outputs))
            if not op.is_variadic and len(node.outputs) > len(op.outputs):
                raise ValueError(f"it has {len(node.outputs)} outputs, not {len(op.outputs)}")
            specs = [value and Spec(shape_of(value), constant_of(value)) for value in inputs]  # type: ignore[arg-type]
            shapes = op.output_shapes(specs, keywords)
        except ValueError as error:
            raise InputError(f"{describe(node)} is invalid: {error}") from error
        if binding.keys() == op.types.keys():
            types = op.output_types(binding, len(node.outputs))
            for value, dtype in zip(node.outputs, types, strict=True):
                value.type = ir.TensorType(ir.DataType(ONNX_CODES[dtype]))
        for value, shape in zip(node.outputs, shapes, strict=False):
            self._set_shape(value, shape)


def import_opsets(model: ir.Model, opset: int | None = None) -> None:
    """Give the model a standard opset, and those that only its functions import."""
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    model.opset_imports.setdefault("", opset or _DEFAULT_OPSET)


def infer_everything(model: ir.Model) -> Facts:
    """Annotates `model` itself, until the caller asks the facts to restore it."""
    import_opsets(model)
    facts = Facts(model)
    facts.sweep(model.graph)
    return facts


def _differ_in_rank(first: ir.Shape | None, second: ir.Shape | None) -> bool:
    return first is not None and second is not None and len(first) != len(second)


def _rank_only(shape: ir.Shape | None) -> Shape:
    return None if shape is None else (None,) * len(shape)


def _common_shape(shapes: Sequence[Shape]) -> Shape:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len({len(shape) for shape in known}) != 1:
        return None
    return tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*known, strict=True))
