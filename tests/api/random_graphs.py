"""Random models, written in ONNX's text syntax. Every tensor is [rows, a fixed width]."""

import itertools
from typing import NamedTuple

import numpy as np
import onnx
from hypothesis import strategies as st

from tests.support import parse

TYPES = ("float", "double", "float16", "int8", "uint8", "int16", "uint16", "int32", "int64", "bool")
CODES = {name: getattr(onnx.TensorProto, name.upper()) for name in TYPES}
FLOAT_FILLS = ("-inf", "-1e9", "-10000", "0", "3")


class Value(NamedTuple):
    name: str
    type: str
    width: int
    is_rounded: bool = False
    """Comparing or casting such a value would magnify an honest difference in its last bit."""


class Scope:
    """One graph or function body. Any value may be read any number of times."""

    def __init__(self, draw, opset, values, functions, numbers, depth):
        self.draw, self.opset, self.values = draw, opset, list(values)
        self.functions, self.numbers, self.depth = functions, numbers, depth
        self.lines = []

    def choose(self, options):
        return self.draw(st.sampled_from(list(options)))

    def name(self):
        return f"v{next(self.numbers)}"

    def emit(self, op, *inputs):
        self.lines.append(f"{(name := self.name())} = {op}({', '.join(inputs)})")
        return name

    def add(self, like, op, *inputs, **changes):
        self.values.append(like._replace(name=self.emit(op, *inputs), **changes))
        return self.values[-1]

    def constant(self, type_, numbers, shape=()):
        stored = "float" if type_ == "float16" else type_
        dims = list(shape) if shape else ""
        name = self.emit(f"Constant<value = {stored}{dims} {{{','.join(map(str, numbers))}}}>")
        return name if stored == type_ else self.emit(f"Cast<to = {CODES[type_]}>", name)

    def ints(self, *numbers):
        return self.constant("int64", numbers, [len(numbers)])

    def pick(self, type_=None, width=None):
        fitting = [each for each in self.values[::-1] if not each.is_rounded]
        value = self.choose(each for each in fitting if width in (None, each.width))
        if type_ in (None, value.type):
            return value
        return self.add(value, f"Cast<to = {CODES[type_]}>", value.name, type=type_)

    def mask(self, width):
        kind = self.choose(["value", "constant", "compared", "negated", "expanded"])
        if kind == "constant":
            flags = [self.choose([0, 1]) for _ in range(self.choose([width, 1]))]
            return self.constant("bool", flags, [len(flags)])
        if kind == "compared":
            left, right = self.pick("int32", width), self.constant("int32", [self.choose([0, 1])])
            return self.emit(self.choose(["Equal", "Greater"]), left.name, right)
        mask = self.pick("bool", width).name
        if kind == "expanded":
            return self.emit("Expand", self.mask(width), self.emit("Shape", mask))
        return self.emit("Not", mask) if kind == "negated" else mask

    def where(self):
        x = self.pick(self.choose(TYPES))
        other = self.pick(x.type, x.width).name
        if self.choose([True, False]):
            other = self.constant(x.type, [self.choose([0, 1])], self.choose([(), (1,), (1, 1)]))
        self.add(x, "Where", self.mask(x.width), *self.draw(st.permutations([other, x.name])))

    def softmax(self):
        x = self.pick("float")
        logits, fill = x.name, self.constant("float", [self.choose(FLOAT_FILLS)])
        if self.choose([True, False]):
            logits = self.emit(self.choose(["Mul", "Div"]), logits, self.constant("float", [4]))
        if self.choose([True, False]):
            logits = self.emit("Where", self.mask(x.width), fill, logits)
        else:
            bias = self.emit("Where", self.mask(x.width), self.constant("float", [0]), fill)
            logits = self.emit("Add", logits, bias)
        self.values.append(x._replace(name=logits, is_rounded=True))
        y = self.add(x, f"Softmax<axis = {self.choose([-1, 1, 0])}>", logits, is_rounded=True)
        if self.choose([False, True]):
            self.add(y, "Where", self.mask(x.width), self.constant("float", [0]), y.name)

    def arithmetic(self):
        x = self.pick(self.choose(["float", "int32", "int64", "uint8", "int16"]))
        self.add(x, self.choose(["Max", "Min"]), x.name, self.pick(x.type, x.width).name)

    def split(self):
        x = self.pick()
        cuts = sorted(self.draw(st.sets(st.integers(1, x.width), max_size=2)) | {0, x.width})
        spans = list(itertools.pairwise(cuts))
        sizes = [end - start for start, end in spans]
        kind = self.choose(["Slice", "Split", "SplitToSequence"])
        if kind == "Slice":
            names = [self.emit(kind, x.name, *map(self.ints, (*span, 1))) for span in spans]
        elif kind == "Split":
            names, given = [self.name() for _ in sizes], self.ints(*sizes)
            self.lines.append(f"{', '.join(names)} = Split<axis = -1>({x.name}, {given})")
        else:
            pieces = self.emit(f"{kind}<axis = 1>", x.name, self.ints(*sizes))
            first = self.choose([0, -len(sizes)])
            positions = [self.constant("int64", [first + index]) for index in range(len(sizes))]
            names = [self.emit("SequenceAt", pieces, position) for position in positions]
        self.values += [Value(name, x.type, size) for name, size in zip(names, sizes, strict=True)]

    def concat(self):
        x = self.pick()
        y = self.pick(x.type)
        self.add(x, "Concat<axis = 1>", x.name, y.name, width=x.width + y.width)

    def body(self, values, like):
        """The lines of an inner scope, and its result."""
        inner = Scope(self.draw, self.opset, values, self.functions, self.numbers, self.depth + 1)
        inner.grow(2)
        result = inner.emit("Identity", inner.pick(like.type, like.width).name)
        return "\n".join(inner.lines), result

    def branch(self):
        x, graphs = self.pick(), []
        for side in ("then", "else"):
            lines, result = self.body(self.values, x)
            graphs.append(f"{side}_branch = {side} () => ({declared(x, result)}) {{ {lines} }}")
        condition = self.choose(["flag", self.constant("bool", [self.choose([0, 1])])])
        self.add(x, f"If<{', '.join(graphs)}>", condition)

    def loop(self):
        x = self.pick()
        turn, going, still, carried = (self.name() for _ in range(4))
        lines, result = self.body([*self.values, x._replace(name=carried)], x)
        body = f"""body (int64 {turn}, bool {going}, {declared(x, carried)})
            => (bool {still}, {declared(x, result)}) {{ {still} = Identity({going}) {lines} }}"""
        turns = self.constant("int64", [self.choose([2, 1, 0])])
        self.add(x, f"Loop<body = {body}>", turns, self.constant("bool", [1]), x.name)

    def call(self):
        x, function = self.pick(), self.name()
        parameters = [x._replace(name=self.name()) for _ in range(2)]
        lines, result = self.body(parameters, x)
        self.functions.append(
            f"""<domain: "local", opset_import: ["": {self.opset}, "local": 1]> {function}
            (flag, {parameters[0].name}, {parameters[1].name}) => ({result}) {{ {lines} }}"""
        )
        for _ in range(self.choose([1, 2])):
            self.add(x, f"local.{function}", "flag", x.name, self.pick(x.type, x.width).name)

    def grow(self, most_steps):
        steps = [self.where, self.softmax, self.split, self.arithmetic, self.concat]
        steps += [self.branch, self.loop, self.call] * (self.depth < 2)
        for _ in range(self.draw(st.integers(1, most_steps))):
            self.choose(steps)()


def declared(value, name=None, rows="rows"):
    return f"{value.type}[{rows}, {value.width}] {name or value.name}"


@st.composite
def models_and_feeds(draw):
    opset, rows = draw(st.sampled_from([18, 13, 16, 21])), draw(st.sampled_from(["rows", 3]))
    width = draw(st.sampled_from([5, 1, 19]))
    inputs = [Value(f"x{index}", draw(st.sampled_from(TYPES)), width) for index in range(2)]
    scope = Scope(draw, opset, inputs, [], itertools.count(), 0)
    scope.grow(6)
    made = scope.values[len(inputs) :]
    outputs = dict.fromkeys([made[-1], *draw(st.lists(st.sampled_from(made), max_size=3))])
    takes, gives = (", ".join(declared(v, rows=rows) for v in each) for each in (inputs, outputs))
    graph = "\n".join([f"g (bool flag, {takes}) => ({gives}) {{", *scope.lines, "}"])
    text = "\n".join([graph, *scope.functions])
    random, feeds = np.random.default_rng(draw(st.integers(0, 9))), []
    for flag, count in ((True, 3), (False, 1 if rows == "rows" else 3)):
        feeds.append({"flag": np.array(flag)})
        for value in inputs:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(CODES[value.type])
            feeds[-1][value.name] = random.integers(0, 3, (count, width)).astype(dtype)
    return parse(text, opset, domains=["local"]), feeds
