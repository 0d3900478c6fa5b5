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


@pytest.fixture(scope="session")
def _interpreting(tmp_path_factory):
    from opwright.ops.cuda import compilation
    from tests.ops.cuda.interpreting import InterpretingDriver

    driver = InterpretingDriver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setattr(compilation, "compile_for", driver.compile_for)
        yield driver


@pytest.fixture
def driver(_interpreting):
    """It takes the real driver's place for good, so tests on a GPU need a process of their own."""
    _interpreting.launched.clear()
    _interpreting.streams.clear()
    return _interpreting


@pytest.fixture
def fresh_driver(driver, tmp_path, monkeypatch):
    """Its `compiled` holds what this test's nodes need, whatever earlier tests have compiled."""
    from opwright.ops.bridge import kernel_cache

    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(kernel_cache, "_addresses", {})
    monkeypatch.setattr(driver, "compiled", [])
    return driver
