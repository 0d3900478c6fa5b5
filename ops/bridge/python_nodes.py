"""Native entry points for nodes that are computed by Python code."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from opwright.ops.bridge.c_api import Api, callback
from opwright.ops.record import Binding, Op

# Takes a node's state and onnxruntime's context, and gives a status.
Compute: TypeAlias = Callable[[int, int], int]


def as_address(
    make: Callable[[Api, Op, Binding, tuple[bool, ...], Mapping[str, Any]], Compute],
) -> Callable[[Api, Op, Binding, tuple[bool, ...], Mapping[str, Any]], int]:
    """Callbacks are never freed, so equal nodes share one."""
    addresses: dict[tuple[Op, str], int] = {}

    def address(
        api: Api, op: Op, binding: Binding, present: tuple[bool, ...], keywords: Mapping[str, Any]
    ) -> int:
        key = (op, repr((binding, present, keywords)))
        if key not in addresses:
            addresses[key] = callback(make(api, op, binding, present, keywords), 2)
        return addresses[key]

    return address
