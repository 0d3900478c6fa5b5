"""Qualcomm's compiler and its simulator of the NPU, with no node left to the CPU."""

import functools
from typing import Any

import onnxruntime
import onnxruntime_qnn as plugin

from opwright.rewrites.targets.running.messages import Model, Run
from opwright.rewrites.targets.runtimes.onnxruntime import runner as host

# The Snapdragon 8 Gen 3. The simulator finishes no graph unless a chip is named.
_CHIP = {"soc_model": "57", "htp_arch": "75"}


def version() -> str:
    return f"onnxruntime-qnn {plugin.__version__} in {host.version()}"


@functools.cache
def _devices() -> list[Any]:
    onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.EP_NAME]


def load(model: Model) -> Run:
    options = host.quiet_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        _devices(), {"backend_path": plugin.get_qnn_htp_path(), **_CHIP}
    )
    return host.open_session(model, options)
