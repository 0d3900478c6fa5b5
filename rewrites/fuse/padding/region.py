"""Finding the part of an encoder in which only attention mixes the rows of different tokens."""

from dataclasses import dataclass, field

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import constant_of
from opwright.graph.inference import constant_integers, shape_of
from opwright.models import dtypes
from opwright.models.graphs import attribute_values, describe, element_type, op_name, subgraphs
from opwright.ops import catalog
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.rotary.definition import ROTARY
from opwright.ops.record import Op
from opwright.ops.shapes import Dims, Spec
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.linear.sharing import finds_its_range
from opwright.rewrites.fuse.masked_fill import FILL_OP

_ELEMENTWISE = {
    *("Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish"),
    *("Identity", "LeakyRelu", "Max", "Min", "Mish", "Mul", "Neg", "Pow", "Reciprocal", "Relu"),
    *("Sigmoid", "Softplus", "Sqrt", "Sub", "Swish", "Tanh"),
    *("com.microsoft::" + name for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")),
    # Their normalisation is always over the last axis.
    *("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization"),
}
# Ops that work along their `axis` attribute, and its default.
_ALONG_AN_AXIS = {"Concat": 0, "Split": 0} | dict.fromkeys(
    ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), -1
)


@dataclass
class Region:
    tokens: Dims
    """The first two axes of a tensor of rows: the batch and the tokens."""
    nodes: list[ir.Node] = field(default_factory=list)
    """In the graph's order."""
    entries: list[Value] = field(default_factory=list)
    """The rows that come in from outside."""
    exits: list[tuple[ir.Node, int]] = field(default_factory=list)
    """The nodes outside that read rows, and through which input."""
    tainted: set[Value] = field(default_factory=set)
    """The values that depend on the rows inside the region."""

    def holds_rows(self, value: Value | None) -> bool:
        shape = shape_of(value) if value else None
        return shape is not None and len(shape) == 3 and shape[:2] == self.tokens

    @property
    def attentions(self) -> list[ir.Node]:
        return [node for node in self.nodes if op_name(node) == ATTENTION_OP]


def first_masked_attention(graph: ir.Graph) -> ir.Node | None:
    for node in graph:
        if op_name(node) == ATTENTION_OP:
            *_, mask, bias, spans = MASKED_ATTENTION.padded(node.inputs)
            if spans is None and any(each and each.const_value is None for each in (mask, bias)):
                return node
    return None


def find_region(graph: ir.Graph, first: ir.Node) -> Region:
    region = Region((shape_of(first.outputs[0]) or ())[:2])
    if None in region.tokens or not _is_self_attention(region, first):
        raise Decline("it is not float32 self-attention on [batch, tokens, features]")
    feeding = _feeding_attention(graph)
    members: set[ir.Node] = set()
    for node in graph:
        reads_rows = any(value and value.producer() in members for value in node.inputs)
        is_member = _is_self_attention(region, node) or (
            reads_rows
            and _is_row_wise(region, node)
            # After the last attention, the region ends where the mask zeroes the padded rows.
            and (node in feeding or not masks_rows(region, node, members))
        )
        if is_member:
            members.add(node)
        if is_member or (node.op_type != "Shape" and _reads_any(node, region.tainted)):
            region.tainted.update(node.outputs)
    for node in reversed(graph):  # the projections and norms before the first attention
        readers = {use.node for value in node.outputs for use in value.uses()}
        readers = {reader for reader in readers if reader.op_type != "Shape"}
        is_private = readers and not any(value.is_graph_output() for value in node.outputs)
        if is_private and readers <= members and _is_row_wise(region, node):
            members.add(node)
    region.nodes = [node for node in graph if node in members]
    _find_borders(region, members)
    return region


def row_inputs(region: Region, node: ir.Node) -> list[int]:
    if op_name(node) == ROTARY.qualified_name and region.holds_rows(node.inputs[0]):
        return [0, 1, 2]  # the angles have a row for each token, even if the batch shares them
    count = 3 if op_name(node) == ATTENTION_OP else len(node.inputs)
    return [index for index in range(count) if region.holds_rows(node.inputs[index])]


def masks_rows(region: Region, node: ir.Node, members: set[ir.Node]) -> bool:
    """Whether the node multiplies or fills the rows by a per-token mask from outside the region."""
    if op_name(node) not in ("Mul", FILL_OP):
        return False
    outside = [value for value in node.inputs[:2] if value and value.producer() not in members]
    return len(outside) == 1 and region.holds_rows(outside[0]) and outside[0] not in region.tainted


def _find_borders(region: Region, members: set[ir.Node]) -> None:
    entries: dict[Value, None] = {}
    for node in region.nodes:
        rows = row_inputs(region, node)
        for index, value in enumerate(node.inputs):
            if value is None or value.producer() in members:
                continue
            if value in region.tainted:
                raise Decline(_obstacle(value, members))
            if index in rows:
                entries[value] = None
        for value in node.outputs:
            region.exits += [use for use in value.uses() if use.node not in members]
    for reader, _ in region.exits:
        if reader.graph is not region.nodes[0].graph:
            raise Decline(f"{describe(reader)} reads the padded rows from inside a subgraph")
    region.entries = list(entries)


def _obstacle(value: Value, members: set[ir.Node]) -> str:
    """Name the first node on the way from the region to `value`."""
    seen, pending = {value}, [value]
    while pending:
        node = pending.pop().producer()
        sources = [each for each in (node.inputs if node else ()) if each and each not in seen]
        if node and node.op_type != "Shape":
            if any(each.producer() in members for each in sources):
                return f"{describe(node)} reads the padded rows"
            seen.update(sources)
            pending += sources
    return f"{value.name!r} depends on the padded rows"


def _reads_any(node: ir.Node, values: set[Value]) -> bool:
    inner = (each for body in subgraphs(node) for each in body.all_nodes())
    return any(value in values for reader in (node, *inner) for value in reader.inputs)


def _feeding_attention(graph: ir.Graph) -> set[ir.Node]:
    feeding: set[ir.Node] = set()
    for node in reversed(graph):
        readers = (use.node for value in node.outputs for use in value.uses())
        if op_name(node) == ATTENTION_OP or any(reader in feeding for reader in readers):
            feeding.add(node)
    return feeding


def _is_self_attention(region: Region, node: ir.Node) -> bool:
    if op_name(node) != ATTENTION_OP or MASKED_ATTENTION.padded(node.inputs)[-1] is not None:
        return False
    rows = (*node.inputs[:3], *node.outputs)
    return all(region.holds_rows(each) and element_type(each) == dtypes.FLOAT32 for each in rows)


def _is_row_wise(region: Region, node: ir.Node) -> bool:
    if finds_its_range(node):  # but for that range, which the packer looks into
        return region.holds_rows(node.inputs[0]) and region.holds_rows(node.outputs[0])
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    if not all(map(region.holds_rows, used)) or not (rows := row_inputs(region, node)):
        return False
    name = op_name(node)
    shapes = {index: shape_of(each) for index, each in enumerate(node.inputs) if each}
    if name == "MatMul":
        return rows == [0] and len(shapes[1] or ()) == 2
    op = catalog.find(node.domain, node.op_type)
    by_row = _declared_row_inputs(op, node) if op else set(shapes)
    # An input that is read row by row but holds no rows must be the same for every token.
    others = [shapes[index] for index in by_row - set(rows) if index in shapes]
    if not all(shape is not None and set(shape[:-1]) <= {1} for shape in others):
        return False
    if op:
        return set(rows) <= by_row
    if name in _ALONG_AN_AXIS:
        return node.attributes.get_int("axis", _ALONG_AN_AXIS[name]) in (-1, 2)
    if name in ("ReduceMean", "ReduceL2", "ReduceSum"):
        return constant_integers(node, 1, "axes") in ([-1], [2])
    if name == "Slice":
        return constant_integers(node, 3, "axes") in ([-1], [2])
    if name == "Dropout":
        return len(node.inputs) < 3 or constant_of(node.inputs[2]) == 0
    return name in _ELEMENTWISE


def _declared_row_inputs(op: Op, node: ir.Node) -> set[int]:
    if any(value and shape_of(value) is None for value in node.inputs):
        return set()
    specs = [Spec(shape_of(x) or (), constant_of(x)) if x else None for x in node.inputs]
    return op.row_positions(specs, op.keywords(attribute_values(node), len(node.outputs)))
