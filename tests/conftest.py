"""What the unit tests and the system tests share."""

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("schedules")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
