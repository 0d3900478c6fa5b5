"""Benchmarks against peers. `python -m opwright.tools.benchmarks [SUITE]...` runs them."""
