"""Pretrained models as onnxruntime's quantizer writes them, and inputs for each."""

import numpy as np
from onnxruntime import quantization

from opwright.tools.benchmarks.pretrained import cached
from opwright.tools.mutants.subjects import SUBJECTS

FORMS = ("QOperator", "QDQ", "dynamic")


def input_sets(name, count, seed):
    """Smooth random pictures, or passages of prose."""
    random = np.random.default_rng(seed)
    if name == "resnet":
        waves = random.standard_normal((count, 1, 3, 224, 224)).cumsum(-1).cumsum(-2)
        waves -= waves.mean((-1, -2), keepdims=True)
        return [{"pixel_values": (each / each.std()).astype(np.float32)} for each in waves]
    document = SUBJECTS[name].inputs(None)[1]
    starts = random.integers(0, 200, count)
    return [{key: ids[:, at : at + 48].copy() for key, ids in document.items()} for at in starts]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


def quantized(name, form):
    def write(path):
        source = SUBJECTS[name].path()
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
            return
        quantization.quantize_static(
            source,
            path,
            Calibration(input_sets(name, 3, seed=0)),
            quantization.QuantFormat[form],
            per_channel=name == "resnet",
            activation_type=quantization.QuantType["QInt8" if form == "QDQ" else "QUInt8"],
        )

    return cached(f"{name}-{form.lower()}", write)
