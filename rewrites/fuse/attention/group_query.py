"""onnxruntime's GroupQueryAttention, as CachedAttention."""

import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.ops.builtin.cached_attention.definition import CACHED_ATTENTION
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.microsoft.attention import require_present_outputs
from opwright.rewrites.lower.microsoft.coverage import COVERAGE
from opwright.rewrites.lower.reading import optional_inputs, outputs_for


@rule(Stage.FUSE, "com.microsoft::GroupQueryAttention")
def fuse_group_query_attention(g: Site, node: ir.Node) -> Replacement:
    """Run GroupQueryAttention on the CachedAttention kernel."""
    given, (query,) = COVERAGE[node.op_type].checked_attributes(node), operands(node, 1)
    key, value, past_key, past_value, last, total, cos, sin, positions, bias, sinks = (
        optional_inputs(node, 1, 12)
    )
    require_present_outputs(node, past_key, past_value)
    heads, kv_heads, window = given["num_heads"], given["kv_num_heads"], given["local_window_size"]
    width, tokens, turns = g.dim(query, 2), g.dim(query, 1), given["do_rotary"]
    for is_beyond_the_kernel, reason in (
        (g.dtype(query) != dtypes.FLOAT32, f"there is no kernel for {g.dtype(query)}"),
        (past_key is None, "it has no cache"),
        (last is None or total is None, "it lacks its sequence lengths"),
        (turns and not (cos and sin), "it lacks its rotary tables"),
        (turns and positions, "the kernel takes no position ids"),
        (sinks or given["smooth_softmax"] == 1, "the kernel has no sinks or smooth softmax"),
        (not given["causal"] or window == 0, "a query does not see just the keys up to its own"),
        (
            key and (tokens is None or g.dim(key, 1) != tokens),
            "it may bring no keys of its own",
        ),
    ):
        if is_beyond_the_kernel:
            raise Decline(reason)
    if not (scale := given["scale"]):
        if not isinstance(width, int) or min(width, heads, kv_heads) <= 0:
            raise Decline("the size of its heads is not fixed")
        scale = (width / (heads if key else heads + 2 * kv_heads)) ** -0.5
    tables = (cos, sin) if turns else (None, None)
    results = g.call(
        CACHED_ATTENTION,
        *(query, past_key, past_value, key, value, last, total, *tables, None, bias),
        heads=heads,
        kv_heads=kv_heads,
        scale=scale,
        window=max(window, 0),
        softcap=max(float(given["softcap"]), 0.0),
        interleaved=given["rotary_interleaved"],
    )
    return outputs_for(node, *results)
