"""Moving a model to another opset, and choosing that opset."""

from opwright.rewrites.opsets.choice import RULE_NAME, rewrite_at_best_opset
from opwright.rewrites.opsets.moving import adapt_nodes

__all__ = ["RULE_NAME", "adapt_nodes", "rewrite_at_best_opset"]
