"""What rules and graph passes are."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.facts import Facts
from opwright.graph.patterns import Match, Pattern
from opwright.graph.patterns.census import Census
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
    FOLD = "fold"
    """With --static: once the model is recognised, and then on all that a rule writes."""
    COMPOSE = "compose"
    """For a target that runs a whole op, such as Gelu, and not all of its spelled-out steps."""
    FUSE = "fuse"
    """With --fuse."""
    LOWER = "lower"
    """Only on a node to which the target objects."""
    FUSE_LATE = "fuse late"
    """With --fuse, once attention has taken the matrix products that belong to it."""
    REDUCE_PRECISION = "precision"
    """With --precision 16, once the fusions are done."""
    WIDEN = "widen"
    """Last: fused float16 attention moves to float32 where the original kept that range."""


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
        self.initializers: list[Value] = []
        self.warnings: list[str] = []

    def initializer(self, tensor: ir.TensorProtocol) -> Value:
        """A weight that joins the main graph, under the tensor's name, if the rule succeeds."""
        self.initializers.append(ir.val(tensor.name, const_value=tensor))
        return self.initializers[-1]

    def warn(self, text: str) -> None:
        """Tell the user what this replacement costs. It is reported only if the rule applies."""
        self.warnings.append(text)


# A value for each output of the node, with None for one that nothing reads; or None if the rule
# has nothing to do with this node. A rule that nearly applies raises Decline instead.
Replacement: TypeAlias = Value | Sequence[Value | None] | None
Apply: TypeAlias = Callable[[Site, ir.Node], Replacement]
ApplyToMatch: TypeAlias = Callable[[Site, Match], Replacement]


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
    pattern: Pattern | None = None

    def may_apply(self, census: Census) -> bool:
        """False if the model lacks something that the rule needs."""
        if self.pattern:
            return self.pattern.may_match(census)
        return ANY_OP in self.roots or census.has_any(self.roots)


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


@overload
def rule(
    stage: Stage, pattern: Pattern, /, *, order: Order = ...
) -> Callable[[ApplyToMatch], Rule]: ...
@overload
def rule(
    stage: Stage, /, *roots: str | Op, reference: NodeReference | None = ..., order: Order = ...
) -> Callable[[Apply], Rule]: ...
def rule(
    stage: Stage,
    /,
    *roots: str | Op | Pattern,
    reference: NodeReference | None = None,
    order: Order = Order.USUAL,
) -> Callable[[Any], Rule]:
    """Make a rule of `function(g, match)` for a pattern, or of `function(g, node)` for some ops.

    It is named after the function, and summarised by the first line of its docstring.
    """
    pattern = roots[0] if len(roots) == 1 and isinstance(roots[0], Pattern) else None
    ops = [root for root in (pattern.roots if pattern else roots) if isinstance(root, str | Op)]
    if not isinstance(stage, Stage) or not ops or (not pattern and len(ops) < len(roots)):
        raise DefinitionError(
            'a rule needs a stage and its ops, as in @rule(Stage.FUSE, "Mul"), '
            "or a stage and one pattern that ends in an op"
        )
    names = tuple(each if isinstance(each, str) else each.qualified_name for each in ops)

    def make(function: Any) -> Rule:
        apply = _on_matches(pattern, function) if pattern else function
        made = Rule(*_name_and_summary(function), stage, names, apply, reference, order, pattern)
        return known_if_users(made, function.__module__)

    return make


def _on_matches(pattern: Pattern, function: ApplyToMatch) -> Apply:
    def apply(g: Site, node: ir.Node) -> Replacement:
        match = pattern.match_or_decline(g, node.outputs[0]) if node.outputs else None
        result = None if match is None else function(g, match)
        if match is None or not isinstance(result, Value):
            return result
        return [result, *match.other_outputs, *[None] * len(node.outputs)][: len(node.outputs)]

    return apply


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
