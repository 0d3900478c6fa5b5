"""Whether this machine can run CUDA kernels, and if not, why."""

import importlib.util

from opwright.models.errors import RunError
from opwright.models.providers import CUDA_PROVIDER
from opwright.ops.machine import cuda_driver

OLDEST_CARD = 80


def cards() -> tuple[int, ...]:
    """The compute capabilities of the GPUs here that kernels can be compiled for."""
    driver = cuda_driver.system_driver()
    found = set(map(driver.capability, range(driver.number("cuDeviceGetCount"))))
    return tuple(sorted(each for each in found if each >= OLDEST_CARD))


def why_no_gpu() -> str | None:
    try:
        return None if cards() else "there is no GPU of compute capability 8.0 or later"
    except OSError:
        return f"there is no NVIDIA driver ({cuda_driver.LIBRARY})"
    except RunError as error:
        return f"there is no usable GPU ({error})"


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
