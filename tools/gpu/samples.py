"""The samples to run the CUDA kernels on, and how their results are judged."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Data
from opwright.models.errors import RunError
from opwright.ops import catalog
from opwright.ops.record import DOMAIN, NUM_OUTPUTS, Op, Sample
from opwright.tools.gpu.hard_cases import HARD_CASES
from opwright.verification.difference import TOLERANCES, Tolerance, first_difference

OPS = [op for op in catalog.all_ops() if op.cuda and op.domain == DOMAIN]
Run = Callable[[Op, Sample], Sequence[Data]]


def samples_of(op: Op) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    for binding in filter(op.runs_in_session, op.bindings()):
        yield from op.samples(random, *binding.values()) if op.samples else ()
    if op.name in HARD_CASES:
        yield from HARD_CASES[op.name](random)


def fault(op: Op, sample: Sample, run: Run, uses_tf32: bool = False) -> str | None:
    """How the kernel departs from the op's reference, if it does."""
    try:
        actual = run(op, sample)
    except RunError as error:
        return None if sample.raises and sample.raises in str(error) else str(error)
    if sample.raises:
        return f"it did not fail with {sample.raises!r}"
    keywords = op.keywords(sample.attributes, sample.attributes.get(NUM_OUTPUTS, len(op.outputs)))
    with np.errstate(all="ignore"):
        expected = op.evaluate(sample.inputs, keywords)
    # TF32 has as many digits as float16.
    tolerance = Tolerance(TOLERANCES[dtypes.FLOAT16] if uses_tf32 else None)
    if (difference := first_difference(actual, expected, (), tolerance)) or not op.moves_bits:
        return difference
    pairs = zip(actual, expected, strict=True)
    are_alike = all(np.asarray(got).tobytes() == wanted.tobytes() for got, wanted in pairs)
    return None if are_alike else "its bits differ"
