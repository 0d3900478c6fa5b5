"""Which fusions apply for a GPU: those that lead to the ops whose kernels were chosen."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from opwright.ops import catalog
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.ops.record import Op
from opwright.rewrites.engine.rule import Rule, Stage
from opwright.rewrites.fuse.attention.products import shape_without_scores
from opwright.rewrites.fuse.broadcast_by_zeros import drop_broadcast_by_zeros
from opwright.rewrites.fuse.fixed_sizes import write_fixed_size

# The other fusions that write only standard nodes make way for kernels that run on a CPU.
_MAKING_WAY = (shape_without_scores, drop_broadcast_by_zeros, write_fixed_size)


def admits(ops: Collection[Op], rule: Rule, written: Sequence[ir.Node]) -> bool:
    if rule.stage not in (Stage.FUSE, Stage.FUSE_LATE):
        return rule.stage is not Stage.WIDEN  # a GPU has float16 kernels, so nothing was widened
    ours = {op for node in written if (op := catalog.find(node.domain, node.op_type))}
    # Attention is fused from its softmax.
    allowed = {*ops, *[MASKED_SOFTMAX] * (MASKED_ATTENTION in ops)}
    return ours <= allowed if ours else rule in _MAKING_WAY
