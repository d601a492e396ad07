"""What the unit tests and the system tests share."""

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("schedules")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    reason = "for systems on which a worker takes seconds to start"
    parser.addoption("--one-case", action="store_true", help=f"run one case with workers of each system test, {reason}")
