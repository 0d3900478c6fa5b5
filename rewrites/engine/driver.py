"""The driver: one sweep over the graph for each stage, with rules looked up by op.

What a rule writes is visited at once, so rules chain, and no node is ever searched for twice.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from opwright.graph import removal
from opwright.graph.builder import Decline, NeedsOpset, Value
from opwright.graph.facts import Facts
from opwright.models.errors import DefinitionError, InputError, OpwrightError
from opwright.models.graphs import describe, op_name, subgraphs
from opwright.models.interpreter import call_attributes
from opwright.ops import catalog
from opwright.rewrites.engine import editing
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.log import Log
from opwright.rewrites.engine.rule import ANY_OP, GraphPass, Rule, Site, Stage, users_rules
from opwright.rewrites.targets import Target
from opwright.rewrites.targets.onnxruntime_cpu import STANDARD_CPU
from opwright.rewrites.targets.validity import malformation

LONGEST_CHAIN = 48
DEEPEST_CALL = 64
INLINING = "inline-function"

# The names of the rules that led to a node.
Chain = tuple[str, ...]


class Driver:
    def __init__(self, facts: Facts, target: Target, skipped: Collection[str] = ()) -> None:
        self.facts = facts
        self.target = target
        self.skipped = skipped
        self.log = Log()
        self.folds = False
        """Whether the FOLD rules also apply to what other rules write."""
        self.admits: Callable[[Rule, Sequence[ir.Node]], bool] = lambda rule, written: True
        """Whether the nodes that a rule has written may enter the model."""
        self._rules: dict[tuple[Stage, str], list[Rule]] = defaultdict(list)
        for rule in all_rules():
            for root in rule.roots if rule.name not in skipped else ():
                self._rules[rule.stage, root].append(rule)
        self._ordered: dict[tuple[Stage, str], list[Rule]] = {}
        self._stage: Stage | None = None
        # Rules take it that nodes fit their schemas, so after one that does not, none runs.
        self._is_malformed = False
        self._is_rehearsing = False
        self._calls: list[ir.Function] = []

    def run(self, graph: ir.Graph, stage: Stage) -> None:
        self._stage = stage
        self._sweep(graph, None, ())

    def inline_functions(self) -> None:
        """Replace every call with its function's body, and run no rule."""
        self._stage = None
        self._sweep(self.facts.model.graph, None, ())

    def run_pass(self, graph_pass: GraphPass) -> None:
        graph = self.facts.model.graph
        if graph_pass.name in self.skipped or (start := graph_pass.start(graph)) is None:
            return
        g, peers = self._site(start), [node for node in graph if op_name(node) == op_name(start)]
        with self._attempt(graph_pass.name, g, start):
            editing.replace_values(g, graph, graph_pass.apply(g, start), graph_pass.name)
            replaced = sum(node.graph is None for node in peers)
            self.log.changes[graph_pass.name, op_name(start)] += replaced

    def _site(self, node: ir.Node) -> Site:
        name = (node.outputs and node.outputs[0].name) or node.op_type
        return Site(self.facts, name.partition("#")[0], self.target)

    def _sweep(self, graph: ir.Graph, owner: ir.Node | None, chain: Chain) -> None:
        self.facts.enter(graph, owner)
        self._visit_all(list(graph), chain)

    def _visit_all(self, nodes: Iterable[ir.Node], chain: Chain) -> None:
        for node in nodes:
            if node.graph is not None:  # or an earlier rule has removed it
                self._visit(node, chain)

    def _visit(self, node: ir.Node, chain: Chain) -> None:
        for body in subgraphs(node):
            self._sweep(body, node, chain)
            self.facts.reconsider(node)
        self.facts.infer(node)
        if self._stage is Stage.RECOGNIZE and not chain and malformation(node, self.facts):
            self._is_malformed = True
        function = self.facts.model.functions.get(node.op_identifier())
        if function is not None and not catalog.find(node.domain, node.op_type):
            self._enter_function(node, function, chain)
        elif self._stage is Stage.PREPARE:
            self._try(Stage.PREPARE, node, chain)
        # Any rule may write nodes that simplify, such as a sequence that is read at once.
        elif (
            (self._stage is Stage.RECOGNIZE or chain) and self._try(Stage.RECOGNIZE, node, chain)
        ) or (self.folds and (self._stage is Stage.FOLD or chain) and self._fold(node, chain)):
            return
        elif self._stage is Stage.LOWER:
            self._lower(node, chain)
        elif self._stage not in (None, Stage.RECOGNIZE, Stage.FOLD):
            self._try(self._stage, node, chain)

    def _fold(self, node: ir.Node, chain: Chain) -> bool:
        """New constants may decide a branch, or the length of a sequence."""
        return self._try(Stage.FOLD, node, chain) or (
            not chain and self._try(Stage.RECOGNIZE, node, chain)
        )

    def _lower(self, node: ir.Node, chain: Chain) -> None:
        if (objection := self.target.objection(node, self.facts)) is None:
            return
        is_worth_trying = objection.may_be_lowered and not self._lowers_in_vain(node, chain)
        if not (is_worth_trying and self._try(Stage.LOWER, node, chain, objection.only_rule)):
            (self.log.wrong if objection.runs else self.log.illegal)[node] = objection.reason

    def _lowers_in_vain(self, node: ir.Node, chain: Chain) -> bool:
        """In a partial rewrite, a lowering that ends on the CPU all the same is only slower.

        So it is rehearsed on a copy of the node, and rolled back.
        """
        if not self.target.allows_partial or chain or self._is_rehearsing or subgraphs(node):
            return False
        if STANDARD_CPU.objection(node, self.facts):
            return False
        g, log = self._site(node), self.log
        attributes = list(node.attributes.values())
        copies = g.emit(node.domain, node.op_type, node.inputs, attributes, len(node.outputs))
        for value, copy in zip(node.outputs, copies, strict=True):
            copy.name = value.name and copy.name
        read = [
            copy for old, copy in zip(node.outputs, copies, strict=True) if removal.is_read(old)
        ]
        self.log, self._is_rehearsing = Log(), True
        try:
            scratch, results = self._rewrite_aside(g, read, chain)
            makers = [result.producer() for result in results]
            is_in_vain = bool(self.log.changes) and any(each in self.log.illegal for each in makers)
            removal.discard(scratch)
        finally:
            self.log, self._is_rehearsing = log, False
        return is_in_vain

    def _try(self, stage: Stage, node: ir.Node, chain: Chain, only: str | None = None) -> bool:
        if self._is_malformed:
            return False
        name = op_name(node)
        if (rules := self._ordered.get((stage, name))) is None:
            rules = [*self._rules[stage, name], *self._rules[stage, ANY_OP]]
            rules = self._ordered[stage, name] = sorted(rules, key=lambda rule: rule.order)
        for rule in rules if only is None else [each for each in rules if each.name == only]:
            if (written := self._apply(rule, node, chain)) is not None:
                self.log.changes[rule.name, name] += 1
                self._visit_all(written, (*chain, rule.name))
                return True
        return False

    def _apply(self, rule: Rule, node: ir.Node, chain: Chain) -> list[ir.Node] | None:
        g = self._site(node)
        with self._attempt(rule.name, g, node):
            if len(chain) > LONGEST_CHAIN:
                raise Decline(f"the rules {', '.join(sorted(set(chain[-8:])))} undo one another")
            if (result := rule.apply(g, node)) is not None and self.admits(rule, g.nodes):
                results = [result] if isinstance(result, ir.Value) else result
                written = editing.replace(g, node, results, rule.name)
                for text in g.warnings:
                    self.log.costs.setdefault(text, []).append(describe(node))
                return written
            removal.discard(g.nodes)
        return None

    @contextlib.contextmanager
    def _attempt(self, name: str, g: Site, node: ir.Node) -> Iterator[None]:
        """A rule or a pass that does not succeed leaves nothing behind but its reason."""
        try:
            yield
        except Decline as reason:
            removal.discard(g.nodes)
            self.log.declined.setdefault(node, {})[name] = str(reason)
        except (NeedsOpset, OpwrightError):
            removal.discard(g.nodes)
            raise
        except Exception as error:
            if not any(rule.name == name for rule in users_rules.values()):
                raise
            raise DefinitionError(
                f"the rule {name} failed on {describe(node)}: {error!r}"
            ) from error

    def _rewrite_aside(
        self, g: Site, outputs: Sequence[Value], chain: Chain
    ) -> tuple[ir.Graph, list[Value]]:
        """Visit the builder's nodes in a graph of their own, and give what `outputs` became."""
        nodes = list(g.nodes)
        held = [g.emit("", "Identity", [value], [], 1)[0] for value in outputs]
        holders = g.nodes[len(nodes) :]
        scratch = ir.Graph([], held, nodes=g.nodes)
        try:
            self._visit_all(nodes, chain)
        except NeedsOpset:
            removal.discard(scratch)
            raise
        return scratch, [value for holder in holders for value in holder.inputs if value]

    def _enter_function(self, call: ir.Node, function: ir.Function, chain: Chain) -> None:
        """Rewrite a copy of the body for this call's types. If that changes it, inline it.

        A body that holds one of our ops is inlined too: what is stored for it depends on the types.
        """
        if function in self._calls or len(self._calls) >= DEEPEST_CALL:
            raise InputError(f"{describe(call)} is recursive, or over {DEEPEST_CALL} calls deep")
        g, changes_before = self._site(call), self.log.changes.total()
        outputs = g.inline(function.graph, call.inputs, call_attributes(call, function))
        self._calls.append(function)
        try:
            scratch, results = self._rewrite_aside(g, outputs, chain)
        finally:
            self._calls.pop()
        must_inline = self._stage is None or any(
            catalog.find(each.domain, each.op_type) for each in scratch.all_nodes()
        )
        if self.log.changes.total() == changes_before and not must_inline:
            for result, value in zip(results, call.outputs, strict=False):
                self.facts.copy(result, value)
            removal.discard(scratch)
            return
        g.nodes = list(scratch)
        self.facts.unnamed.update(value for node in g.nodes for value in node.outputs)
        scratch.outputs.clear()
        scratch.remove(g.nodes)
        try:
            editing.replace(g, call, results[: len(call.outputs)], INLINING)
        except Decline as reason:
            raise InputError(f"{describe(call)} does not fit its function: {reason}") from reason
        self.log.changes[INLINING, op_name(call)] += 1
