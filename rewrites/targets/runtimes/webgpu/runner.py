"""The WebGPU plug-in."""

import functools
import importlib.metadata
import os
from typing import Any

import onnxruntime
import onnxruntime_ep_webgpu as plugin

from opwright.rewrites.targets.running.messages import Model, Run
from opwright.rewrites.targets.runtimes.onnxruntime import runner as host


def version() -> str:
    package = "onnxruntime-ep-webgpu"
    return f"{package} {importlib.metadata.version(package)} in {host.version()}"


@functools.cache
def _devices() -> list[Any]:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")  # for a machine with no GPU
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    names = plugin.get_ep_names()
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name in names][:1]


def is_software() -> bool:
    return any(each.device.type == onnxruntime.OrtHardwareDeviceType.CPU for each in _devices())


def load(model: Model) -> Run:
    options = host.quiet_options()
    if not model.allows_cpu:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(_devices(), {})
    return host.open_session(model, options)
