"""Measuring how far a model's results move when the last bits of its arithmetic change."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opwright.models.dtypes import Data
from opwright.models.errors import RunError
from opwright.models.graphs import all_nodes
from opwright.models.runners import Runner
from opwright.verification import noise
from opwright.verification.difference import Errors, Tolerance, measure, tensors_in
from opwright.verification.running import Engine

# The error of a right rewrite is one more draw like the measured ones, so it may well be larger.
_MARGIN = 2
_DRAWS = 6
# On a small input, a rounding to an integer flips in only a few draws.
_DRAWS_WITH_JUMPS = 32
_JUMPING = ("Quantiz", "MatMulNBits", "QAttention", "Round", "Floor", "Ceil", "ArgM", "TopK")


class Sensitivity:
    """How far a model moves under noise, to hold other errors against."""

    def __init__(self, model: ir.Model, engine: Engine, tolerance: Tolerance) -> None:
        self._model, self._engine, self._tolerance = model, engine, tolerance
        has_jumps = any(part in node.op_type for node in all_nodes(model) for part in _JUMPING)
        self._draws = _DRAWS_WITH_JUMPS if has_jumps else _DRAWS
        self.relative_movement = 0.0
        """The most that any result was measured to move, as a relative RMS."""

    @functools.cached_property
    def _noisy(self) -> Runner:
        return self._engine.open(noise.with_noise(self._model, self._tolerance))

    def unexplained(
        self, errors: Mapping[int, Errors], expected: Sequence[Data], feeds: Mapping[str, Data]
    ) -> list[int]:
        """Of the outputs whose `errors` are given, those which do not move as far by themselves."""
        movements = dict.fromkeys(errors, Errors())
        left = list(errors)
        if not all(np.isfinite(each.largest) for each in errors.values()):
            return left  # no rounding explains a NaN or another shape
        for number in range(self._draws):
            if not left:
                break
            try:
                moved = self._noisy({**feeds, **noise.draw(number)})
            except RunError:
                break
            for position in left:
                movement = measure(moved[position], expected[position], self._tolerance)
                if np.isfinite(movement.largest):
                    movements[position] = movements[position].joined(movement)
                    self.relative_movement = max(self.relative_movement, movement.relative_rms)
            left = [
                position
                for position in left
                if not self._covers(movements[position], errors[position], expected[position])
            ]
        return left

    def _covers(self, movement: Errors, error: Errors, expected: Data) -> bool:
        dtype = next(tensors_in(expected)).dtype
        each_value, rms = self._tolerance.of(dtype), self._tolerance.of_rms(dtype)
        return (
            error.relative_rms <= max(rms, _MARGIN * movement.relative_rms)
            and error.largest_scaled <= max(each_value, _MARGIN * movement.largest_scaled)
            and error.rms_scaled <= max(each_value, _MARGIN * movement.rms_scaled)
        )
