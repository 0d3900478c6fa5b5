"""Whether this machine can run CUDA kernels, and if not, why."""

import importlib.util

from opwright.models.errors import RunError
from opwright.models.providers import CUDA_PROVIDER
from opwright.ops.cuda import driver


def why_no_gpu() -> str | None:
    try:
        count = driver.system_driver().number("cuDeviceGetCount")
    except OSError:
        return f"there is no NVIDIA driver ({driver.LIBRARY})"
    except RunError as error:
        return f"there is no usable GPU ({error})"
    return None if count else "there is no GPU"


def obstacles() -> list[str]:
    import onnxruntime

    found = [reason] if (reason := why_no_gpu()) else []
    if importlib.util.find_spec("triton") is None:
        found.append("Triton is not installed (install opwright[cuda])")
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        found.append("onnxruntime has no CUDA provider (replace it with onnxruntime-gpu)")
    return found


def require_cuda() -> None:
    if found := obstacles():
        raise RunError(f"cannot run on CUDA: {'; '.join(found)}")
