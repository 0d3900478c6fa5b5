"""Small models with weights, for the tests of verification."""

import numpy as np
from onnx import numpy_helper

from tests.support import parse

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, F32)


def model(text, opset=18, **weights):
    made = parse(text, opset, domains=["com.microsoft"] * ("com.microsoft" in text))
    made.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return made
