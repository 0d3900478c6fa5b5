"""Moving the channels of an image between the last axis and the second."""

from opwright.graph.builder import Builder, Value


def to_channels_first(g: Builder, x: Value, is_last: bool = True) -> Value:
    if not is_last:
        return x
    return g.Transpose(x, perm=[0, g.rank(x) - 1, *range(1, g.rank(x) - 1)])


def to_channels_last(g: Builder, x: Value, is_last: bool = True) -> Value:
    return g.Transpose(x, perm=[0, *range(2, g.rank(x)), 1]) if is_last else x
