"""All that we know of one runtime. It is a folder in `runtimes/`, which holds:

- `adapter.py`, with its `ADAPTER`;
- `table.toml`, or a table for each release, such as `1.17.toml`;
- `runner.py` or `runner.mjs`, if it can be run. See `running/serve.py`.
"""

import functools
import importlib
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import onnx
import onnx_ir as ir

from opwright.graph.facts import Facts
from opwright.models.errors import InputError
from opwright.models.graphs import op_name
from opwright.rewrites.targets.objections import Objection
from opwright.rewrites.targets.quirks import EVERY_OP, Quirk

if TYPE_CHECKING:
    from opwright.rewrites.targets.running.process import Process

_FOLDERS = Path(__file__).with_name("runtimes")


class Survey(Protocol):
    """What `make table` gives an adapter, to write its table with."""

    @property
    def target(self) -> str: ...

    @property
    def process(self) -> "Process": ...

    def probe(self, with_onnxruntime_ops: bool = False, more: Sequence[str] = ()) -> dict[str, Any]:
        """The [ops] that give right values. `more` are further one-node graphs, as ONNX text."""

    def confirm(self, claimed: dict[str, Any], newest_opset: int) -> dict[str, Any]:
        """The [ops] that a registry claims, less what does not give right values."""

    def passes(self, text: str) -> bool:
        """Whether a model, as ONNX text, gives right values."""


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    """That of its folder."""
    write_table: Callable[[Survey], dict[str, Any]]
    quirks: Sequence[Quirk] = ()
    requirements: Callable[[str], Sequence[str]] = lambda release: ()
    """What pip or npm installs for its runner, given the release in the target's name, if any."""
    tolerance: float = 0
    """The relative error of a float32 result, if it computes in fewer bits."""
    has_float64: bool = True
    """False if it takes float64 and computes it as float32."""
    computes_in_float16: bool = False
    """Whether it rounds every float32 value to float16."""
    adds_before_rounding: bool = False
    """Whether it may skip the QDQ pair of one operand of an Add."""
    prepare_probe: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None
    """Gives a changed copy of each probe, if it takes no model of one bare node."""
    excuses: Callable[[ir.Node, Facts], bool] | None = None
    """Whether a node needs no kernel there, as shape arithmetic that is meant for the CPU."""
    has_cpu_fallback: bool = False
    """Whether onnxruntime's CPU provider takes a node before its function body is tried."""
    cannot_judge: Callable[[ir.Model, "Process"], str | None] | None = None
    """Why a run of this model on this machine would say nothing about the real device."""
    finish: Callable[[ir.Model], None] | None = None
    """Makes its last changes to a rewritten model, which must not alter what that computes."""
    _quirks_by_op: dict[str, list[Quirk]] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path:
        return _FOLDERS / self.name

    @property
    def runner(self) -> Path | None:
        return next(self.folder.glob("runner.*"), None)

    def quirk_of(
        self,
        node: ir.Node,
        facts: Facts,
        missing_kernel: bool = False,
        faults: Collection[str] = (),
    ) -> Objection | None:
        """The first that applies, but one that stops the node comes before any warning."""
        op = op_name(node)
        if (quirks := self._quirks_by_op.get(op)) is None:
            own = [each for each in self.quirks if op in each.ops or each.ops == EVERY_OP]
            quirks = self._quirks_by_op[op] = sorted(own, key=lambda each: each.objection.runs)
        for quirk in quirks:
            if quirk.fault and quirk.fault.name not in faults:
                continue
            if quirk.is_missing_kernel == missing_kernel and quirk.holds(node, facts):
                return quirk.objection
        return None


def read_from_source(survey: Survey) -> dict[str, Any]:
    """The `write_table` of a runtime whose limits are in code that no program here can read."""
    raise InputError(f"the table of {survey.target} is edited, from the sources that it names")


@functools.cache
def names() -> list[str]:
    return sorted(path.parent.name for path in _FOLDERS.glob("*/adapter.py"))


def find(name: str) -> Adapter | None:
    if name not in names():
        return None
    found: Adapter = importlib.import_module(f"{__package__}.runtimes.{name}.adapter").ADAPTER
    return found


@functools.cache
def tables() -> dict[str, Path]:
    """The file of each built-in target, by its name."""
    found = {
        f"{path.parent.name}@{path.stem}".removesuffix("@table"): path
        for path in _FOLDERS.glob("*/*.toml")
        if re.fullmatch(r"table|[\d.]+", path.stem)
    }
    return dict(sorted(found.items()))
