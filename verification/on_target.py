"""Running a verified result on each target's own runtime, where that is installed."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from opwright.models import dtypes
from opwright.models.dtypes import Data
from opwright.models.errors import InputError, MismatchError, RunError
from opwright.rewrites.targets import Runtime
from opwright.rewrites.targets.running.process import Process
from opwright.rewrites.targets.table import Table
from opwright.verification.comparison import Feeds, Sample, describe_errors
from opwright.verification.difference import Errors, Tolerance, measure, value_difference
from opwright.verification.outcome import TargetRun, describe_inputs, finite, save_inputs
from opwright.verification.randomness import draws_random_numbers
from opwright.verification.rounding import Sensitivity
from opwright.verification.running import KERNELS, STOCK, Engine, mended_faults, node_by_node
from opwright.verification.skipped_roundings import with_unrounded_addends

INSTALLED = f"onnxruntime {onnxruntime.__version__}"
_SECONDS_PER_STEP = 900
_TRIVIAL = """<ir_version: 8, opset_import: ["": 13]>
    g (float[1, 4] x) => (float[1, 4] y) {y = Relu(x)}"""


def run_on_targets(
    runtimes: Sequence[Runtime], environments: Sequence[Path], trial: "Trial"
) -> list[TargetRun]:
    """Raises MismatchError if a runtime refuses the model, fails or gives other values."""
    with contextlib.ExitStack() as processes:
        hosts = _Hosts(runtimes, environments, processes)
        return [hosts.run_on(runtime, trial) for runtime in runtimes]


class _Hosts:
    """Where each runtime is installed: in one of the environments, or else in this one."""

    def __init__(
        self,
        runtimes: Sequence[Runtime],
        environments: Sequence[Path],
        processes: contextlib.ExitStack,
    ) -> None:
        self._processes = processes
        self._found: dict[int, Process] = {}
        for environment in environments:
            causes = [self._look_in(environment, each) for each in runtimes]
            if all(causes):
                pairs = zip(runtimes, causes, strict=True)
                reasons = "; ".join(f"for {runtime.name}, {cause}" for runtime, cause in pairs)
                raise InputError(f"{environment} has no runtime of the target: {reasons}")

    def _look_in(self, environment: Path | None, runtime: Runtime) -> str | None:
        """Why the runtime cannot be run there. None if it can."""
        if not isinstance(runtime, Table):
            return "that is the installed onnxruntime"
        if runtime.adapter is None or runtime.adapter.runner is None:
            return "opwright has no way to run it"
        process = self._processes.enter_context(
            Process(runtime.adapter, environment, _SECONDS_PER_STEP)
        )
        try:
            version = process.version
        except RunError as error:
            return f"it is not installed ({error})" if environment else "it is not installed here"
        if runtime.release and not version.split()[-1].startswith(f"{runtime.release}."):
            return f"the release that is installed is {version}"
        self._found.setdefault(id(runtime), process)
        return None

    def run_on(self, runtime: Runtime, trial: "Trial") -> TargetRun:
        if not isinstance(runtime, Table):
            if not trial.ran_on_onnxruntime:
                return TargetRun(runtime.name, None, "it does not load there")
            return TargetRun(runtime.name, INSTALLED, "")
        if id(runtime) not in self._found and (cause := self._look_in(None, runtime)):
            can_be_named = runtime.adapter and runtime.adapter.runner
            advice = "; --runtime-env names an environment that has it" if can_be_named else ""
            return TargetRun(runtime.name, None, cause + advice)
        process = self._found[id(runtime)]
        try:
            if (check := process.adapter.cannot_judge) and (cause := check(trial.model, process)):
                return TargetRun(runtime.name, None, cause)
            try:
                return trial.run_on(runtime.name, process)
            except MismatchError:
                if (corrected := trial.without_faults_of_onnxruntime()) is None:
                    raise
                return corrected.run_on(runtime.name, process)
        except RunError as error:
            if cause := _why_nothing_loads(process):
                return TargetRun(runtime.name, None, f"no model loads on it here: {cause}")
            raise MismatchError(f"the result does not load on {process.version}: {error}") from None


def _why_nothing_loads(process: Process) -> str | None:
    """A provider may be installed on a machine that lacks its device."""
    try:
        process.load(onnx.parser.parse_model(_TRIVIAL))
    except RunError as error:
        return str(error)
    return None


@dataclass
class Trial:
    """A result, with what it gave on `engine` when it was found equal to the original."""

    model: ir.Model
    engine: Engine
    samples: Sequence[Sample]

    @property
    def ran_on_onnxruntime(self) -> bool:
        return self.engine in (STOCK, KERNELS)

    def without_faults_of_onnxruntime(self) -> "Trial | None":
        """The same with the reference's values at the nodes that onnxruntime is known to get wrong.

        A result for another runtime keeps those nodes. None if there are none.
        """
        faultless = ir.from_proto(onnx.parser.parse_model(_TRIVIAL))
        if not (faults := mended_faults(self.model, faultless)):
            return None
        engine = node_by_node(faults)
        try:
            run = engine.open(self.model)
            samples = [each._replace(results=run(each.feeds)) for each in self.samples]
        except RunError:
            return None
        return Trial(self.model, engine, samples)

    def run_on(self, target: str, process: Process) -> TargetRun:
        """Raises RunError if the model does not load."""
        adapter, samples = process.adapter, self.samples
        tolerance = Tolerance(narrowed=not adapter.has_float64, by_column=True)
        if adapter.tolerance:
            tolerance = dataclasses.replace(
                tolerance, by_column=False, rounded_to_16_bits=True, runtime_rms=adapter.tolerance
            )
            samples = self._in_16_bits()
        erring = with_unrounded_addends(self.model) if adapter.adds_before_rounding else self.model
        sensitivity = Sensitivity(erring, self.engine, tolerance)
        run, worst = process.load(self.model, allows_cpu=True), Errors()
        is_random = draws_random_numbers(self.model)
        for feeds, expected, _ in samples:
            try:
                actual = run(feeds)
            except RunError as error:
                raise _mismatch(f"the result fails on {process.version}: {error}", feeds) from None
            if is_random:
                continue
            pairs = list(zip(actual, expected, strict=True))
            errors = [measure(*pair, tolerance) for pair in pairs]
            texts = [value_difference(*pair, tolerance) for pair in pairs]
            beyond = {position: errors[position] for position, text in enumerate(texts) if text}
            for position in sensitivity.unexplained(beyond, expected, feeds):
                where = (
                    f"on {process.version}, at output {self.model.graph.outputs[position].name!r}"
                )
                raise _mismatch(f"the result differs {where}: {texts[position]}", feeds)
            worst = functools.reduce(Errors.joined, errors, worst)
        sets = f"{len(samples)} input set{'s' * (len(samples) > 1)}"
        if is_random:
            return TargetRun(
                target, process.version, f"{sets}; its random values were not compared"
            )
        detail = f"{sets}, with {describe_errors(worst)}"
        if movement := sensitivity.relative_movement:
            detail += f"; its roundings alone move the model by {movement:.2g} (relative RMS)"
        return TargetRun(target, process.version, detail, *map(finite, worst[:2]))

    def _in_16_bits(self) -> list[Sample]:
        """Inputs that float16 holds, so that rounding them flips no comparison."""
        run = self.engine.open(self.model)
        usual = [each for each in self.samples if not each.is_large] or self.samples
        rounded = ({name: _rounded(data) for name, data in each.feeds.items()} for each in usual)
        return [Sample(feeds, run(feeds)) for feeds in rounded]


def _rounded(data: Data) -> Data:
    if not isinstance(data, np.ndarray) or data.dtype != dtypes.FLOAT32:
        return data
    with np.errstate(over="ignore"):
        rounded = data.astype(np.float16)
    return np.where(np.isfinite(rounded), rounded, data)


def _mismatch(text: str, feeds: Feeds) -> MismatchError:
    lines = [f"{text} (with {describe_inputs(feeds)})"]
    if saved := save_inputs(feeds):
        lines.append(f"The inputs are saved in {saved}")
    lines.append("It equals the original on onnxruntime, so the fault is that runtime's.")
    return MismatchError("\n  ".join(lines))
