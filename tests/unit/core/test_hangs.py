"""When a stall is reported, and when it is a hang."""

import math

from robustloader._core.hangs import Pace, Stall


def test_the_short_limit_is_a_tenth_but_allows_for_slow_samples():
    pace = Pace()
    assert [Stall(timeout, False, pace).short_limit() for timeout in ("auto", 5, None)] == [24, 0.5, math.inf]
    pace.note(0.1, now=0)
    assert [Stall(timeout, False, pace).short_limit() for timeout in ("auto", 5, 1)] == [24, 2, 1]


def seconds_until_killed(stall, busy=False):
    stall.observe("beat", True, 1, 0)
    while stall.seconds < min(stall.limit(), 10_000):
        stall.observe("beat", True, 1, stall.seconds)
        if busy:
            stall.note_busy()
    return stall.seconds


def test_when_a_stall_is_a_hang():
    assert seconds_until_killed(Stall("auto", False, Pace())) == 240
    assert seconds_until_killed(Stall("auto", False, Pace()), busy=True) == 1800
    assert seconds_until_killed(Stall(7, True, Pace()), busy=True) == 7
    assert Stall("auto", True, Pace()).limit() == Stall(None, False, Pace()).limit() == math.inf


def test_a_slow_sample_raises_the_limit_for_a_while():
    pace = Pace()
    pace.note(100, now=0)
    assert seconds_until_killed(Stall("auto", False, pace)) == 2000
    pace.note(1, now=4000)
    assert seconds_until_killed(Stall("auto", False, pace)) == 240


def test_a_stall_is_reported_as_it_goes_and_idleness_is_not():
    stall, reports = Stall(None, False, Pace()), []
    for now in range(1000):
        stall.observe("beat", now >= 700, 1, now)
        if stall.report_is_due():
            reports.append(stall.seconds)
    assert reports == [30, 60, 120, 240]
