"""Moving the channels of an image between the last axis and the second."""

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import made_by, operands


def to_channels_first(g: Builder, x: Value, is_last: bool = True) -> Value:
    if not is_last:
        return x
    source = made_by(x, "Transpose")
    if source is not None and list(source.attributes.get_ints("perm", ())) == _last_order(g, x):
        return operands(source, 1)[0]
    return g.Transpose(x, perm=[0, g.rank(x) - 1, *range(1, g.rank(x) - 1)])


def to_channels_last(g: Builder, x: Value, is_last: bool = True) -> Value:
    return g.Transpose(x, perm=_last_order(g, x)) if is_last else x


def _last_order(g: Builder, x: Value) -> list[int]:
    return [0, *range(2, g.rank(x)), 1]
