"""Moving a model to another opset, and choosing that opset."""

from opwright.rewrites.opsets.choice import (
    older_opset_that_runs,
    rewrite_at_best_opset,
    runs_at_opset,
)
from opwright.rewrites.opsets.moving import adapt_nodes

__all__ = ["adapt_nodes", "older_opset_that_runs", "rewrite_at_best_opset", "runs_at_opset"]
