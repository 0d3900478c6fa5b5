"""The driver: one pass over the graph for each stage, with rules looked up by op.

What a rule writes is visited at once, so rules chain, and no node is ever scanned for twice.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from opwright.models.errors import InputError
from opwright.models.graphs import describe, op_name, subgraphs
from opwright.models.interpreter import call_attributes
from opwright.ops import catalog
from opwright.ops.graph.builder import Decline, NeedsOpset
from opwright.ops.graph.facts import Facts
from opwright.rewrites import editing
from opwright.rewrites.rule import ANY_OP, Rule, Site, Stage, all_rules
from opwright.rewrites.targets import Target
from opwright.rewrites.targets.objections import Futile, Invalid, Unavoidable, WrongResult
from opwright.rewrites.targets.validity import malformation

LONGEST_CHAIN = 48
DEEPEST_CALL = 64


@dataclass
class Log:
    changes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many nodes were replaced, by rule and op."""
    declined: dict[ir.Node, dict[str, str]] = field(default_factory=dict)
    """Why each rule left a node alone."""
    illegal: dict[ir.Node, str] = field(default_factory=dict)
    """What the target has against each node that no rule could mend."""
    wrong: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that run there, but not as ONNX defines them, and that no rule could mend."""

    def lowered_in_vain(self) -> set[str | None]:
        """The values whose nodes were replaced, and that the target still cannot compute."""
        return {
            value.name
            for node in self.illegal
            if node.graph is not None and editing.RULE_KEY in node.metadata_props
            for value in node.outputs
        }

    def explanation(self, node: ir.Node) -> str:
        """The objection to a node that remains, and why the rules left it."""
        reasons = [f"{rule}: {why}" for rule, why in self.declined.get(node, {}).items()]
        return "; ".join([self.illegal.get(node) or self.wrong[node], *reasons])


class Driver:
    def __init__(self, facts: Facts, target: Target, skipped: Collection[str] = ()) -> None:
        self.facts = facts
        self.target = target
        self.log = Log()
        self._rules: dict[tuple[Stage, str], list[Rule]] = defaultdict(list)
        for rule in all_rules():
            for root in rule.roots if rule.name not in skipped else ():
                self._rules[rule.stage, root].append(rule)
        self._ordered: dict[tuple[Stage, str], list[Rule]] = {}
        self._stage = Stage.RECOGNIZE
        # Rules take it that nodes fit their schemas, so after one that does not, none runs.
        self._is_malformed = False
        self._calls: list[ir.Function] = []

    def run(self, graph: ir.Graph, stage: Stage) -> None:
        self._stage = stage
        self._sweep(graph, None, ())

    def site(self, node: ir.Node) -> Site:
        name = (node.outputs and node.outputs[0].name) or node.op_type
        return Site(self.facts, name.partition("#")[0], self.target)

    def _sweep(self, graph: ir.Graph, owner: ir.Node | None, chain: tuple[str, ...]) -> None:
        self.facts.enter(graph, owner)
        self._visit_all(list(graph), chain)

    def _visit_all(self, nodes: Iterable[ir.Node], chain: tuple[str, ...]) -> None:
        for node in nodes:
            if node.graph is not None:  # or an earlier rule has removed it
                self._visit(node, chain)

    def _visit(self, node: ir.Node, chain: tuple[str, ...]) -> None:
        """`chain` names the rules that led to this node."""
        for body in subgraphs(node):
            self._sweep(body, node, chain)
            self.facts.reconsider(node)
        self.facts.infer(node)
        if self._stage is Stage.RECOGNIZE and not chain and malformation(node, self.facts):
            self._is_malformed = True
        function = self.facts.model.functions.get(node.op_identifier())
        if function is not None and not catalog.find(node.domain, node.op_type):
            self._enter_function(node, function, chain)
            return
        # Lowering may write nodes that simplify, such as a sequence that is read at once.
        if (self._stage is Stage.RECOGNIZE or chain) and self._try(Stage.RECOGNIZE, node, chain):
            return
        if self._stage is Stage.LOWER:
            self._lower(node, chain)
        elif self._stage is not Stage.RECOGNIZE:
            self._try(self._stage, node, chain)

    def _lower(self, node: ir.Node, chain: tuple[str, ...]) -> None:
        objection = self.target.objection(node, self.facts)
        if objection and (
            isinstance(objection, Futile | Invalid | Unavoidable)
            or not self._try(Stage.LOWER, node, chain)
        ):
            unmended = self.log.wrong if isinstance(objection, WrongResult) else self.log.illegal
            unmended[node] = objection

    def _try(self, stage: Stage, node: ir.Node, chain: tuple[str, ...]) -> bool:
        if self._is_malformed:
            return False
        name = op_name(node)
        if (rules := self._ordered.get((stage, name))) is None:
            rules = [*self._rules[stage, name], *self._rules[stage, ANY_OP]]
            rules = self._ordered[stage, name] = sorted(rules, key=lambda rule: rule.order)
        for rule in rules:
            if (written := self._apply(rule, node, chain)) is not None:
                self.log.changes[rule.name, name] += 1
                self._visit_all(written, (*chain, rule.name))
                return True
        return False

    def _apply(self, rule: Rule, node: ir.Node, chain: tuple[str, ...]) -> list[ir.Node] | None:
        g = self.site(node)
        try:
            if len(chain) > LONGEST_CHAIN:
                raise Decline(f"the rules {', '.join(sorted(set(chain[-8:])))} undo one another")
            if (result := rule.apply(g, node)) is not None:
                results = [result] if isinstance(result, ir.Value) else result
                return editing.replace(g, node, results, rule.name)
        except Decline as reason:
            self.log.declined.setdefault(node, {})[rule.name] = str(reason)
        except NeedsOpset:
            editing.discard(g.nodes)
            raise
        editing.discard(g.nodes)
        return None

    def _enter_function(self, call: ir.Node, function: ir.Function, chain: tuple[str, ...]) -> None:
        """Rewrite a copy of the body for this call's types. If that changes it, inline it.

        A body that holds one of our ops is inlined too: what is stored for it depends on the types.
        """
        if function in self._calls or len(self._calls) >= DEEPEST_CALL:
            raise InputError(f"{describe(call)} is recursive, or over {DEEPEST_CALL} calls deep")
        g = self.site(call)
        outputs = g.inline(function.graph, call.inputs, call_attributes(call, function))
        held = [g.emit("", "Identity", [value], [], 1)[0] for value in outputs]
        holders = g.nodes[len(g.nodes) - len(held) :]
        body = ir.Graph([], held, nodes=g.nodes)
        changes_before = self.log.changes.total()
        self._calls.append(function)
        try:
            self._visit_all(g.nodes[: len(g.nodes) - len(held)], chain)
        except NeedsOpset:
            editing.discard(body)
            raise
        finally:
            self._calls.pop()
        results: Sequence[ir.Value | None] = [holder.inputs[0] for holder in holders]
        has_custom_ops = any(catalog.find(each.domain, each.op_type) for each in body.all_nodes())
        if self.log.changes.total() == changes_before and not has_custom_ops:
            for result, value in zip(results, call.outputs, strict=False):
                assert result is not None
                self.facts.copy(result, value)
            editing.discard(body)
            return
        g.nodes = list(body)
        self.facts.unnamed.update(value for node in g.nodes for value in node.outputs)
        body.outputs.clear()
        body.remove(g.nodes)
        try:
            editing.replace(g, call, results[: len(call.outputs)], "inline-function")
        except Decline as reason:
            raise InputError(f"{describe(call)} does not fit its function: {reason}") from reason
        self.log.changes["inline-function", op_name(call)] += 1
