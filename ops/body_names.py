"""The names of an op's stored bodies: `Linear__1`, `Linear__2` and so on.

onnxruntime up to 1.26 ignores a function's overload, so each body needs a name of its own. The
names are numbered because kernels are registered under them before any model has been seen.
"""

import re

from opwright.ops.record import Op

_BODY_NAME = re.compile(r"(.+)__[1-9][0-9]*")
# Each name is described to onnxruntime for each choice of dtypes, whenever options are registered.
_DESCRIPTIONS_PER_OP = 32
_FEWEST_NAMES = 8


def body_name(op: Op, number: int) -> str:
    return f"{op.name}__{number}"


def without_number(name: str) -> str:
    """The name of the op that a node of this name calls."""
    match = _BODY_NAME.fullmatch(name)
    return match[1] if match else name


def kernel_names(op: Op) -> list[str]:
    """The names under which the op's kernels are registered. Under any other, the body runs."""
    if op.decompose is None or op.cpu is None:  # a rewrite stores no body for these
        return [op.name]
    count = max(_FEWEST_NAMES, _DESCRIPTIONS_PER_OP // len(list(op.bindings())))
    return [op.name, *(body_name(op, number) for number in range(1, count + 1))]
