"""All 10,000 seeded schedules of faults."""

from schedules import Schedules


class TestSchedules(Schedules):
    share = 1
