"""The dot product of bytes is exact in every instruction set."""

import os
import platform
import subprocess
import sys

import pytest
from llvmlite import binding as llvm

SCRIPT = """
import numba, numpy as np
from opwright.ops.kernel import simd
from opwright.ops.kernel.integers import add_byte_products
from opwright.ops.kernel.tiles import WIDTH

BYTES = 4 * WIDTH

@numba.njit
def add(sums, unsigned, signed):
    for start in range(0, sums.size, WIDTH):
        left, right = simd.load(unsigned, 4 * start, BYTES), simd.load(signed, 4 * start, BYTES)
        simd.store(sums, start, add_byte_products(simd.load(sums, start, WIDTH), left, right))

random = np.random.default_rng(0)
unsigned, signed = random.integers(0, 256, (2, 1024), np.uint8)
signed = signed.view(np.int8)
unsigned[:8], signed[:4], signed[4:8] = 255, -128, 127
sums = random.integers(-9999, 9999, 256, np.int32)
expected = sums + (unsigned.astype(int) * signed).reshape(-1, 4).sum(1)
add(sums, unsigned, signed)
np.testing.assert_array_equal(sums, expected)
"""
MACHINES = {
    "x86-64": "",
    "haswell": "+avx2,+fma",
    "alderlake": "+avx2,+fma,+avxvnni",
    "skylake-avx512": "+avx512bw",
    "cascadelake": "+avx512bw,+avx512vnni",
}


def test_on_this_machine():
    exec(SCRIPT, {})


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "features"), MACHINES.items())
def test_on_other_machines(cpu, features):
    present = llvm.get_host_cpu_features().flatten().split(",")
    if platform.machine() != "x86_64" or not {*features.split(",")} <= {"", *present}:
        pytest.skip(f"this machine cannot stand in for {cpu}")
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, check=True)
