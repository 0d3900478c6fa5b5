"""Checking that all the parts of an op's record agree with its reference."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright import pipeline
from opwright.graph.sample_models import sample_model
from opwright.models import dtypes
from opwright.models.dtypes import Array, Data
from opwright.models.errors import DefinitionError, MismatchError
from opwright.ops.record import NUM_OUTPUTS, Op, Sample
from opwright.ops.shapes import Spec
from opwright.rewrites.targets import CPU
from opwright.verification.difference import Tolerance, first_difference
from opwright.verification.running import open_runner


def check_op(op: Op, samples: Iterable[Sample] | None = None, seed: int = 0) -> int:
    """Check `op` on `samples`, or on its own for every dtype, and return how many there were.

    The declared dtypes, the shape rule, the kernel and the decomposition must each agree with the
    reference. Raises MismatchError at the first that does not.
    """
    if samples is None:
        if op.samples is None:
            raise DefinitionError(f"{op.name} defines no samples, so pass some to check_op")
        random, generate = np.random.default_rng(seed), op.samples
        samples = (
            each for binding in op.bindings() for each in generate(random, *binding.values())
        )
    count = 0
    for sample in samples:
        if not isinstance(sample, Sample):
            raise DefinitionError(f"each sample must be an opwright.Sample, not {type(sample)}")
        count += 1
        _Check(op, sample).run()
    if not count:
        raise DefinitionError(f"there are no samples to check {op.name} on")
    return count


class _Check:
    def __init__(self, op: Op, sample: Sample) -> None:
        self._op, self._sample = op, sample
        with self._blaming("the schema"):
            self._binding = op.bind(
                [None if data is None else data.dtype for data in sample.inputs]
            )
            self._count = sample.attributes.get(NUM_OUTPUTS, len(op.outputs))
            stored = dict(sample.attributes)
            stored.pop(NUM_OUTPUTS, None)
            for each in op.attributes:
                if "float" in each.kind and each.name in stored:  # as a node would hold it
                    stored[each.name] = np.asarray(stored[each.name], np.float32).tolist()
            op.check_attributes(stored)
            self._keywords = op.keywords(stored, self._count)

    def run(self) -> None:
        has_kernel = self._op.runs_in_session(self._binding)
        if self._sample.raises is not None:
            self._expect_failure("the reference", self._reference)
            if has_kernel:
                self._expect_failure("the kernel", self._kernel)
            return
        with self._blaming("the reference"):
            expected = self._reference()
            self._check_dtypes(expected)
        with self._blaming("the shape rule"):
            self._check_shapes(expected)
        with self._blaming("row_inputs"):
            self._check_rows(expected)
        if has_kernel:
            with self._blaming("the kernel"):
                self._compare(self._kernel(), expected, self._op.rounds_to_16_bits)
        if self._op.decompose is None:
            return
        # A decomposition takes other paths when it knows sizes and values.
        later_inputs = [operand.name for operand in self._op.inputs[1:]]
        for label, options in (
            ("dynamic shapes", {"dynamic": True}),
            ("constant inputs", {"constants": later_inputs}),
        ):
            with self._blaming(f"the decomposition for {label}"):
                model, feeds = sample_model(self._op, self._sample, **options)
                rewritten = pipeline.rewrite(model, CPU, verify=False).model
                self._compare(open_runner(rewritten, with_kernels=False)(feeds), expected)

    def _reference(self) -> list[Array]:
        with np.errstate(all="ignore"):
            return self._op.evaluate(self._sample.inputs, self._keywords)

    def _kernel(self) -> list[Data]:
        model, feeds = sample_model(self._op, self._sample, dynamic=True)
        return open_runner(ir.serde.deserialize_model(model))(feeds)

    def _compare(
        self, actual: Sequence[Data], expected: Sequence[Data], rounded: bool = False
    ) -> None:
        tolerance = Tolerance(0.0 if self._op.moves_bits else None, rounded_to_16_bits=rounded)
        if difference := first_difference(actual, expected, tolerance=tolerance):
            raise ValueError(difference)

    def _check_dtypes(self, results: Sequence[Array]) -> None:
        actual = [dtypes.name_of(result.dtype) for result in results]
        declared = list(map(dtypes.name_of, self._op.output_types(self._binding, self._count)))
        if actual != declared:
            raise ValueError(f"it gives {actual}, but the op declares {declared}")

    def _specs(self) -> list[Spec | None]:
        return [None if data is None else Spec(data.shape, data) for data in self._sample.inputs]

    def _check_rows(self, results: Sequence[Array]) -> None:
        """The last row, computed alone, must be what it was among the others."""

        def last_row(data: Array) -> Array:
            return data[(slice(-1, None),) * (data.ndim - 1)] if data.ndim else data

        if positions := self._op.row_positions(self._specs(), self._keywords):
            inputs = [
                last_row(data) if data is not None and index in positions else data
                for index, data in enumerate(self._sample.inputs)
            ]
            with np.errstate(all="ignore"):
                alone = self._op.evaluate(inputs, self._keywords)
            self._compare(alone, list(map(last_row, results)))

    def _check_shapes(self, results: Sequence[Array]) -> None:
        specs = self._specs()
        for shape, result in zip(
            self._op.output_shapes(specs, self._keywords), results, strict=True
        ):
            sizes = zip(shape or (), result.shape, strict=False)
            if shape is not None and (
                len(shape) != result.ndim or any(dim not in (None, size) for dim, size in sizes)
            ):
                raise ValueError(f"it gives {list(shape)}, expected {list(result.shape)}")

    def _expect_failure(self, part: str, call: Callable[[], Any]) -> None:
        with self._blaming(part):
            try:
                call()
            except Exception as error:
                if (self._sample.raises or "") not in str(error):
                    raise ValueError(
                        f"it says {str(error)!r}, not {self._sample.raises!r}"
                    ) from error
            else:
                raise ValueError(f"it should fail with {self._sample.raises!r}")

    @contextlib.contextmanager
    def _blaming(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise MismatchError(f"{self._op.name}{self._sample}: {part}: {error}") from error
