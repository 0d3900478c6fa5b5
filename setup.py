"""The one C file. It does not use Python's API, so one wheel serves every Python version."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("opwright.ops.bridge._entry", ["ops/bridge/entry.c"], py_limited_api=True)
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
