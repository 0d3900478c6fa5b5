"""OpenCV's dnn module, with its default engine on the CPU."""

from collections.abc import Mapping
from typing import Any

import cv2

from opwright.rewrites.targets.running.messages import Model, Run

cv2.setNumThreads(1)


def version() -> str:
    return f"OpenCV {cv2.__version__}"


def load(model: Model) -> Run:
    net = cv2.dnn.readNetFromONNX(model.path)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        for port in model.inputs:
            net.setInput(feeds[port.name], port.name)
        return list(net.forward([port.name for port in model.outputs]))

    return run
