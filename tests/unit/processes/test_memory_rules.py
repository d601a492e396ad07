"""Warnings of growing memory."""

from robustloader._processes.memory.rules import Trend


def warnings_over(sizes, limit):
    trend, warned = Trend(), []
    for second, size in enumerate(sizes):
        trend.note(second, size)
        if trend.warning_is_due(limit - size):
            warned.append((size, round(trend.rate)))
    return warned


def test_when_growth_calls_for_a_warning():
    assert warnings_over(range(0, 16_000, 2), 16_000)[:3] == [(4000, 2), (10002, 2), (13002, 2)]
    assert warnings_over([0, 9000, *[9000] * 500], 16_000) == []  # a cache that filled at once
    assert warnings_over([min(10 * second, 3000) for second in range(5000)], 16_000) == []
