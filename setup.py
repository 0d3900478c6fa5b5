"""The one C file. It does not use Python's API, so one wheel serves every Python version."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("opwright.ops.runtime._entry", ["ops/runtime/entry.c"], py_limited_api=True)
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
