"""The C++ host on this machine, on older releases of onnxruntime, and on emulated CPUs."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from opwright.tools.benchmarks.host import Host, compile_host, runtime_in
from tests.hosts.releases import interpreter
from tests.support import ROOT

_ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
# onnxruntime reads this file on Arm, and crashes if it describes an x86 CPU.
_ARM_CPU = """processor\t: {}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def require(*programs):
    if platform.machine() != "x86_64" or sys.platform != "linux":
        pytest.skip("these hosts are set up for x86-64 Linux")
    if missing := [name for name in programs if shutil.which(name) is None]:
        pytest.skip(f"{' and '.join(missing)} must be installed")


def runtime_of(release):
    if release == "installed":
        return runtime_in()
    return runtime_in(next(interpreter(release).parents[1].glob("lib/*/site-packages/onnxruntime")))


def arm_host(folder):
    require("qemu-aarch64", "aarch64-linux-gnu-g++")
    wheel = ROOT / "build/hosts" / f"aarch64-{onnxruntime.__version__}"
    if not wheel.exists():
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        options = ["--platform", "manylinux_2_28_aarch64", "--target", wheel]
        requirement = f"onnxruntime=={onnxruntime.__version__}"
        subprocess.run([*command, *options, requirement], check=True, timeout=300)
    (folder / "lib").symlink_to(_ARM_LIBRARIES)
    (folder / "proc").mkdir()
    (folder / "proc/cpuinfo").write_text("".join(map(_ARM_CPU.format, range(2))))
    program = compile_host(folder / "host", "aarch64-linux-gnu-g++")
    command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", folder, program]
    return Host(command, runtime_in(wheel / "onnxruntime"))
