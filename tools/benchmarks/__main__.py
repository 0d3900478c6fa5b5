"""Runs suites and prints their tables as Markdown."""

import importlib
import os
import pkgutil
import sys

from opwright.tools.benchmarks import suites

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"there is no suite {min(unknown)}; the suites are {', '.join(known)}")
for name in sys.argv[1:] or known:
    for table in importlib.import_module(f"{suites.__name__}.{name}").tables():
        print(table.markdown(), end="\n\n", flush=True)
