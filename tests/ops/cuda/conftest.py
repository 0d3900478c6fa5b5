"""These tests run under `make test-cuda`, which ends by saying what it did."""

import pytest

_done = []


@pytest.fixture
def did():
    return _done.append


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("CUDA")
    for line in _done:
        terminalreporter.line(line)
