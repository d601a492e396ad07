"""All 10,000 seeded schedules of faults."""

import pytest
from schedules import Schedules


@pytest.mark.slow
class TestSchedules(Schedules):
    share = 1
