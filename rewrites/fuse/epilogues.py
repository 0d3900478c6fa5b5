"""What may follow a product with weights, whichever of our ops computes it."""

from opwright.graph.builder import Builder
from opwright.graph.matching import operands
from opwright.graph.patterns import Match, Pattern, capture, gelu, op, silu

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def activated(product: Pattern) -> Pattern:
    return (
        op.Relu(product).named("relu") | gelu(product, approximate=capture("form")) | silu(product)
    )


def activation_name(m: Match) -> str | None:
    """Of what `activated` matched."""
    return _GELUS.get(m["form"]) if "form" in m else "relu" if "relu" in m else "silu"


def is_residual(g: Builder, m: Match) -> bool:
    """Whether an Add's "addend" is known to have the shape of its "product"."""
    shape, first_two = g.shape(m["product"]) or (None,), operands(m.node(), 2)
    return None not in shape and g.shape(m["addend"]) == shape and len(set(first_two)) == 2
