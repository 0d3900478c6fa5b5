"""What rules and graph passes are."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.facts import Facts
from opwright.models.errors import DefinitionError
from opwright.models.interpreter import NodeReference
from opwright.ops.record import Op
from opwright.rewrites.targets import Target

ANY_OP = "*"


class Stage(enum.Enum):
    """When a rule runs. `passes.py` has the order."""

    PREPARE = "prepare"
    """First, in a model with quantized ATen nodes."""
    RECOGNIZE = "recognize"
    """Always."""
    FUSE = "fuse"
    """With --fuse."""
    LOWER = "lower"
    """Only on a node to which the target objects."""
    FUSE_LATE = "fuse late"
    """With --fuse, once attention has taken the matrix products that belong to it."""
    WIDEN = "widen"
    """With --fuse, last: float16 nodes move to float32 where the original kept that range."""


class Order(enum.IntEnum):
    """Which rule is tried first. Among equals, one for the node's own op precedes one for any."""

    FIRST = enum.auto()
    USUAL = enum.auto()
    LATE = enum.auto()
    LAST = enum.auto()


class Site(Builder):
    """The builder that a rule gets, which also knows the target."""

    def __init__(self, facts: Facts, name: str, target: Target) -> None:
        super().__init__(facts, name)
        self.target = target


# A value for each output of the node, with None for one that nothing reads; or None if the rule
# has nothing to do with this node. A rule that nearly applies raises Decline instead.
Replacement: TypeAlias = Value | Sequence[Value | None] | None
Apply: TypeAlias = Callable[[Site, ir.Node], Replacement]


@dataclass(frozen=True)
class Rule:
    """Replaces one node."""

    name: str
    summary: str
    stage: Stage
    roots: tuple[str, ...]
    """The ops whose nodes it replaces, as `graphs.op_name` spells them."""
    apply: Apply
    reference: NodeReference | None = None
    """What a foreign node computes, in NumPy, so that the original model can be run."""
    order: Order = Order.USUAL


@dataclass(frozen=True)
class GraphPass:
    """Replaces values all over the main graph at once. Like a rule, it only writes new nodes."""

    name: str
    summary: str
    start: Callable[[ir.Graph], ir.Node | None]
    """The node that the pass starts from, and that the report names. None if there is no work."""
    apply: Callable[[Site, ir.Node], Mapping[Value, Value]]
    """Gives the new value for each old one, or raises Decline."""


# By module and name, so that a notebook's cell may define its own rule again.
users_rules: dict[tuple[str, str], Rule] = {}


def rule(
    stage: Stage,
    *roots: str | Op,
    reference: NodeReference | None = None,
    order: Order = Order.USUAL,
) -> Callable[[Apply], Rule]:
    """Make a rule of `function(builder, node)`, for the nodes of the ops in `roots`.

    It is named after the function, and summarised by the first line of its docstring.
    """
    if not isinstance(stage, Stage) or not roots or not all(isinstance(r, str | Op) for r in roots):
        raise DefinitionError('a rule needs a stage and its ops, as in @rule(Stage.FUSE, "Mul")')
    names = tuple(root if isinstance(root, str) else root.qualified_name for root in roots)

    def make(apply: Apply) -> Rule:
        made = Rule(*_name_and_summary(apply), stage, names, apply, reference, order)
        return known_if_users(made, apply.__module__)

    return make


def known_if_users(made: Rule, module: str) -> Rule:
    """A user's rule applies from now on. The built-in ones are found by where they are."""
    if not module.startswith("opwright.rewrites."):
        users_rules[module, made.name] = made
    return made


def graph_pass(
    start: Callable[[ir.Graph], ir.Node | None],
) -> Callable[[Callable[[Site, ir.Node], Mapping[Value, Value]]], GraphPass]:
    return lambda apply: GraphPass(*_name_and_summary(apply), start, apply)


def _name_and_summary(function: Callable[..., object]) -> tuple[str, str]:
    return function.__name__.replace("_", "-"), (inspect.getdoc(function) or "").partition("\n")[0]
