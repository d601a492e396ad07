"""When a stall is reported, and when it is a hang."""

import math

import pytest

from robustloader._faults.hangs import Activity, Pace, Stall


def test_the_short_limit_is_a_tenth_but_allows_for_slow_samples():
    pace = Pace()
    assert [Stall(timeout, False, pace).short_limit() for timeout in ("auto", 5, None)] == [24, 0.5, math.inf]
    pace.note(0.1, now=0)
    assert [Stall(timeout, False, pace).short_limit() for timeout in ("auto", 5, 1)] == [24, 2, 1]


def seconds_until_killed(stall, activity=Activity.NONE, is_first_sample=False, active_for=math.inf):
    stall.observe("beat", True, 1, 0)
    while stall.seconds < min(stall.limit(), 10_000):
        stall.observe("beat", True, 1, stall.seconds)
        stall.note_activity(activity if stall.seconds <= active_for else Activity.NONE, is_first_sample)
    return stall.seconds


@pytest.mark.parametrize(
    ("activity", "is_first_sample", "seconds"),
    [
        (Activity.NONE, False, 240),
        (Activity.NONE, True, 240),
        (Activity.CPU, False, 240),
        (Activity.CPU, True, 1800),
        (Activity.IO, False, 1800),
        (Activity.IO, True, 1800),
    ],
)
def test_the_automatic_limit_is_known_from_the_start(activity, is_first_sample, seconds):
    assert seconds_until_killed(Stall("auto", False, Pace()), activity, is_first_sample) == seconds
    stall = Stall("auto", False, Pace())
    stall.note_activity(activity, is_first_sample)
    assert (stall.limit(), stall.short_limit()) == (seconds, 24)


def test_a_worker_that_goes_idle_gets_the_idle_limit_from_then():
    assert seconds_until_killed(Stall("auto", False, Pace()), Activity.IO, active_for=100) == 340


def test_progress_ends_the_long_limit():
    stall = Stall("auto", False, Pace())
    stall.note_activity(Activity.IO, False)
    stall.observe("next beat", True, 1, 0)
    assert stall.limit() == 240


def test_a_number_always_holds_and_a_stream_may_wait():
    assert seconds_until_killed(Stall(7, True, Pace()), Activity.IO) == 7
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
