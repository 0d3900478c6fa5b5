import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import HealthCheck, settings

# The same examples on every run, and no deadline, since the first one compiles a kernel.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def forget_rules_defined_by_the_test():
    yield
    if module := sys.modules.get("opwright.rewrites.engine.rule"):
        module.users_rules.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that needs kernels on a system that has none. On Linux it must fail."""
    try:
        return (yield)
    except Exception as error:
        if sys.platform != "linux" and "kernels run only on Linux" in str(error):
            pytest.skip("kernels run only on Linux")
        raise
