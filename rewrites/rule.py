"""What a rule is, and finding all of them."""

import enum
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from opwright.models.interpreter import NodeReference
from opwright.ops.graph.builder import Builder, Value
from opwright.ops.graph.facts import Facts
from opwright.rewrites.targets import Target

ANY_OP = "*"


class Stage(enum.Enum):
    """When a rule runs. Each value names the package that holds the stage's rules."""

    RECOGNIZE = "recognize"
    """Always."""
    FUSE = "fuse"
    """On request."""
    TUNE = "tune"
    """After that, in a model whose attention, or its softmax, has fused."""
    WIDEN = "widen"
    """Last, in a model that was asked to fuse."""
    LOWER = "lower"
    """Only on a node to which the target objects."""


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
    name: str
    summary: str
    stage: Stage
    roots: tuple[str, ...]
    """The ops whose nodes it replaces, as `graphs.op_name` spells them."""
    apply: Apply
    reference: NodeReference | None = None
    """What a foreign node computes, in NumPy, so that the original model can be run."""
    order: Order = Order.USUAL


def rule(
    stage: Stage, *roots: str, reference: NodeReference | None = None, order: Order = Order.USUAL
) -> Callable[[Apply], Rule]:
    """Make a rule of a function, named after it and summarised by its docstring's first line."""

    def make(apply: Apply) -> Rule:
        summary = (inspect.getdoc(apply) or "").partition("\n")[0]
        name = apply.__name__.replace("_", "-")
        return Rule(name, summary, stage, roots, apply, reference, order)

    return make


@functools.cache
def all_rules() -> tuple[Rule, ...]:
    """Every rule at the top level of a module of a stage's package, or in its list `RULES`."""
    rules: dict[Rule, None] = {}
    for stage in Stage:
        package = importlib.import_module(f"{__package__}.{stage.value}")
        for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            names = vars(importlib.import_module(module_info.name))
            found = (*names.values(), *names.get("RULES", ()))
            rules |= dict.fromkeys(item for item in found if isinstance(item, Rule))
    return tuple(rules)
