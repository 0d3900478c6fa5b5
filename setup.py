"""The one C file. It does not use Python's API, so one wheel serves every Python version."""

import sys

from setuptools import Extension, setup

# Optional, because everything but the kernels works without a compiler.
shim = Extension(
    "opwright.ops.bridge._shim", ["ops/bridge/shim.c"], py_limited_api=True, optional=True
)

setup(
    ext_modules=[shim] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
