"""Running a region on the needed rows alone: pack once, unpack once.

Each sequence keeps one span, from its first needed row to its last, so the masks need no change.
Padded rows inside a span are computed as before.
"""

import functools

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.models import dtypes
from opwright.models.graphs import describe, element_type, op_name
from opwright.ops.builtin.masked_attention import packed
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.rewrites.engine.rule import Site, graph_pass
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.float16 import as_float32, is_unrounded
from opwright.rewrites.fuse.linear.sharing import finds_its_range
from opwright.rewrites.fuse.padding import liveness
from opwright.rewrites.fuse.padding.region import (
    Region,
    find_region,
    first_masked_attention,
    row_inputs,
)

# Where packing narrows the ranges of quantization, verification finds the flags of the packed
# rows under this name, and each packed value under `packed_name`.
PACKED_ROWS = "packed#rows"


def packed_name(name: str) -> str:
    return f"{name}#packed"


@graph_pass(start=first_masked_attention)
def skip_padded_rows(g: Site, first: ir.Node) -> dict[Value, Value]:
    """Leave out the rows of a padded batch that cannot affect any output."""
    region = find_region(g.facts.model.graph, first)
    return _Packer(g, region, g.target.ignores_padding).replacements()


class _Packer:
    def __init__(self, g: Builder, region: Region, ignore_padding: bool) -> None:
        g.require_opset(11)
        self._g, self._region = g, region
        self._outputs = [
            value for node in region.nodes for value in node.outputs if value.is_graph_output()
        ]
        if self._outputs and not ignore_padding:
            raise Decline(
                f"the output {self._outputs[0].name!r} holds the padded rows; "
                "--ignore-padding says that they are not read"
            )
        self._quantizers = list(filter(finds_its_range, region.nodes))
        if self._quantizers and not ignore_padding:
            raise Decline(
                f"{describe(self._quantizers[0])} quantizes over a range that includes the padded "
                "rows; --ignore-padding leaves them out of it"
            )
        self._readers = [(node, index) for node, index in region.exits if node.op_type != "Shape"]
        self._sizes = g.Slice(
            g.Shape(next(filter(region.holds_rows, region.entries))), [0], [2], [0]
        )
        vanishing = liveness.USUALLY_VANISHING if ignore_padding else liveness.CERTAINLY_VANISHING
        self._is_live = self._live_rows(vanishing)

        live = g.cast(self._is_live, dtypes.INT64)
        has_begun = g.Greater(g.CumSum(live, np.array(1)), 0)
        self._inside = g.And(has_begun, g.Greater(g.CumSum(live, np.array(1), reverse=1), 0))
        starts, counts = (
            packed.count_by_sequence(g, flags) for flags in (g.Not(has_begun), self._inside)
        )
        # [batch, 1], or [batch, 0] without tokens: a span cannot be empty, so then there are none.
        ones = g.Slice(g.Expand([1], self._sizes), [0], [1], [1])
        self._sequences = g.Mul(g.Gather(self._sizes, [0]), g.size(ones, 1))
        self._spans = self._for_each_span(g.Concat(starts, g.Add(starts, counts), axis=1))
        offsets = g.CumSum(counts, np.array(0), exclusive=1)
        self._offsets = g.Reshape(self._for_each_span(offsets), [-1])
        self._first_places = g.CumSum(ones, np.array(0), exclusive=1)
        self._maskings: dict[Value, Value] = {}
        # These axes need names: onnxruntime fuses an Add and a norm only if their shapes match.
        self._all_rows_axis = g.facts.fresh_name("packed_tokens")
        self._first_rows_axis = g.facts.fresh_name("first_tokens")
        rows = packed.rows_of(g, self._inside)
        self._all_rows = {
            entry: self._named(packed.pack(g, self._full(entry), rows), entry, self._all_rows_axis)
            for entry in region.entries
        }
        self._first_rows: dict[Value, Value] = {}

    def _full(self, entry: Value) -> Value:
        """With rows of its own for each sequence."""
        is_full, g = self._region.holds_rows(entry), self._g
        return entry if is_full else g.Expand(entry, g.Concat(self._sizes, [1], axis=0))

    def _live_rows(self, vanishing: float) -> Value:
        g, region = self._g, self._region
        length = g.Gather(self._sizes, [1])
        attentions, reasons = region.attentions, []
        for node, index in self._readers:
            if liveness.attends_across(region, node, index):
                attentions.append(node)
            else:
                reasons.append(liveness.read_at_exit(g, region, node, index, length))
        sights = {}
        for node in attentions:
            masking = liveness.masking_of(g, node, vanishing, node in region.nodes)
            if masking not in sights:
                sights[masking] = liveness.attended(g, masking, vanishing)
                reasons.append(sights[masking][0])
                reasons += liveness.counted_tokens(g, region, masking) if self._outputs else []
        reasons += [
            liveness.not_finite(g, entry)
            for entry in region.entries
            if dtypes.is_float(g.dtype(entry))
        ]
        is_live = g.Expand(functools.reduce(g.Or, reasons), self._sizes)
        # A query that sees no key averages over all of them. And a span cannot be empty.
        blind = [
            is_blind if masking.blind_queries_spread else g.And(is_blind, is_live)
            for masking, (_, is_blind) in sights.items()
        ]
        is_whole = [liveness.any_token(g, each) for each in blind]
        return functools.reduce(g.Or, [g.Not(liveness.any_token(g, is_live)), *is_whole, is_live])

    def replacements(self) -> dict[Value, Value]:
        """Copy the region for packed rows, and give new values for those read outside it."""
        g, first_only = self._g, self._nodes_read_at_first_token()
        for node in self._region.nodes:
            self._copy(node, node in first_only)
        if self._quantizers:
            self._name_for_verification()
        pairs: dict[Value, Value] = {}
        for node, _ in self._region.exits:
            if node.op_type == "Shape":
                pairs[node.outputs[0]] = self._shape(node)
        places = packed.places_of(g, self._inside)
        for value in dict.fromkeys(
            [*self._outputs, *(node.inputs[i] for node, i in self._readers)]
        ):
            assert value is not None
            rows = self._all_rows.get(value) or self._first_rows[value]
            # Moving float16 rows would round them, where onnxruntime had kept them in float32.
            rows = as_float32(g, rows) if is_unrounded(g, rows) else rows
            if value in self._all_rows:
                pairs[value] = g.cast(packed.unpack(g, rows, places, self._is_live), g.dtype(value))
            else:
                firsts = g.Gather(g.Squeeze(rows, [0]), self._first_places)
                pairs[value] = g.cast(firsts, g.dtype(value))
                # Only the first token is left, so the file must not say that all of them are.
                g.facts.annotate(value, (g.dim(value, 0), None, g.dim(value, 2)))
        return pairs

    def _name_for_verification(self) -> None:
        self._inside.name = PACKED_ROWS
        for value, rows in self._all_rows.items():
            if (
                value.name
                and self._region.holds_rows(value)
                and element_type(rows) == dtypes.FLOAT32
            ):
                rows.name = packed_name(value.name)

    def _nodes_read_at_first_token(self) -> set[ir.Node]:
        """The nodes whose first token alone is read, as in a classifier's last layer."""
        if self._quantizers:  # whose ranges take in every live row
            return set()
        reads_first = {use for use in self._readers if liveness.positions_read(*use) == [0]}
        chosen: set[ir.Node] = set()
        for node in reversed(self._region.nodes):
            uses = [use for value in node.outputs for use in value.uses()]
            if not any(value.is_graph_output() for value in node.outputs) and all(
                use in reads_first or use.node.op_type == "Shape" for use in uses
            ):
                chosen.add(node)
                inputs = [0] if op_name(node) == ATTENTION_OP else range(len(node.inputs))
                reads_first.update((node, index) for index in inputs)
        return chosen

    def _copy(self, node: ir.Node, is_first_only: bool) -> None:
        g, is_attention = self._g, op_name(node) == ATTENTION_OP
        inputs, attributes = list(node.inputs), list(node.attributes.values())
        for index in row_inputs(self._region, node):
            source = inputs[index]
            assert source is not None
            takes_first = is_first_only and (index == 0 or not is_attention)
            inputs[index] = self._first_rows_of(source) if takes_first else self._all_rows[source]
        if finds_its_range(node):  # it may be handed that range by an earlier copy
            inputs = [each and self._all_rows.get(each, each) for each in inputs]
        if is_attention:
            *rest, mask, bias, _ = MASKED_ATTENTION.padded(inputs)
            inputs = [*rest, self._masking(mask), self._masking(bias), self._spans]
            attributes += [ir.AttrInt64("first_query", 1)] * is_first_only
        results = g.emit(node.domain, node.op_type, inputs, attributes, len(node.outputs))
        g.nodes[-1].metadata_props.update(node.metadata_props)
        copies = self._first_rows if is_first_only else self._all_rows
        copies.update(zip(node.outputs, results, strict=True))

    def _for_each_span(self, by_sequence: Value) -> Value:
        return self._g.Slice(by_sequence, [0], self._sequences, [0])

    def _masking(self, value: Value | None) -> Value | None:
        g, value = self._g, liveness.unexpanded(value)
        if value is None or g.rank(value) < 4 or g.dim(value, 0) == 1:
            return value
        if value not in self._maskings:
            self._maskings[value] = self._for_each_span(value)
        return self._maskings[value]

    def _first_rows_of(self, value: Value) -> Value:
        if value not in self._first_rows:
            rows = self._g.Gather(self._all_rows[value], self._offsets, axis=1)
            self._first_rows[value] = self._named(rows, value, self._first_rows_axis)
        return self._first_rows[value]

    def _named(self, rows: Value, like: Value, axis: str) -> Value:
        width = self._g.dim(like, 2)
        self._g.facts.annotate(rows, (1, axis, width if isinstance(width, int) else None))
        return rows

    def _shape(self, node: ir.Node) -> Value:
        g, source = self._g, node.inputs[0]
        if source is None or not isinstance(width := g.dim(source, 2), int):
            raise Decline(f"{describe(node)} reads a width that is not fixed")
        axes = [0, 1, 2][node.attributes.get_int("start") : node.attributes.get_int("end")]
        return g.Gather(g.Concat(self._sizes, [width], axis=0), axes)
