"""The decisions, with no processes."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustloader._core.backoff import Backoff
from robustloader._core.blame import Blame, Evidence, Verdict
from robustloader._core.faults import Death, Failure, Phase
from robustloader._core.hangs import Pace, Stall
from robustloader._core.loaded_keys import LoadedKeys
from robustloader._core.quarantine import QuarantineList


def death(reason="crash", phase=Phase.LOADING, position=1, **facts):
    return Death(0, 1, "died", reason, phase, 0, position, **{"passed": 1, "place": "here", **facts})


def new_blame(convictions=None):
    return Blame(Counter(convictions), has_delivered=False, forked=False, has_keys=True)


def verdicts(*deaths, convictions=None, can_try_elsewhere=False):
    blame, evidence = new_blame(convictions), Evidence()
    return [blame.judge(each, evidence, each.position, can_try_elsewhere).name for each in deaths]


def test_blame():
    redrawn = ["REDRAW", "REDRAW", "CONVICT"]
    assert verdicts(death(), death(position=2), *[death()] * 3) == ["REDO", "REDO", *redrawn]
    assert verdicts(*[death(None)] * 5) == ["REDO"] * 4 + ["NO_PROGRESS"]
    assert verdicts(*[death("hang", crowded=True)] * 3) == ["REDO", "REDO", "CONVICT"]
    assert verdicts(*[death("hang", draws=True)] * 4) == ["REDO", *redrawn]
    assert verdicts(death("hang"), death("hang", Phase.KNOWN_GOOD), death("hang")) == ["REDO", "OUTAGE", "REDO"]
    assert verdicts(death(), *[death(phase=Phase.KNOWN_GOOD)] * 3, death())[2:] == ["REDO", "OUTAGE", "REDO"]
    assert verdicts(*[death(phase=Phase.BATCH)] * 2, *[death(phase=Phase.SIFTING)] * 3) == ["REDO", "REDO", *redrawn]
    assert verdicts(*[death(phase=Phase.STARTING)] * 2) == ["REDO", "CANNOT_START"]
    unproven = [death("hang", position=position, passed=0) for position in (0, 0, 1, 1, 2, 2)]
    assert verdicts(*unproven)[1::2] == ["CONVICT", "CONVICT", "NOTHING_LOADS"]
    assert verdicts(*unproven[:5], can_try_elsewhere=True)[-1] == "TRY_ELSEWHERE"


@pytest.mark.parametrize(("convicted", "trace", "verdict"), [(2, "a", "REDO"), (3, "a", "CONVICT"), (3, "b", "REDO")])
def test_one_death_is_enough_at_a_stack_with_three_convictions(convicted, trace, verdict):
    assert verdicts(death(trace=trace), convictions={"a": convicted}) == [verdict]


@pytest.mark.parametrize(
    ("place", "is_lock"), [("x.py, in acquire with self.lock:", False), ("multiprocessing/synchronize.py", True)]
)
def test_a_lock_is_told_by_pythons_own_code_and_by_no_name_of_the_users(place, is_lock):
    assert verdicts(death("hang", Phase.KNOWN_GOOD, place=place)) == ["LOCK_HELD" if is_lock else "OUTAGE"]


@pytest.mark.parametrize("form", [int, np.int64, str, lambda number: -number], ids=["int", "numpy", "str", "negative"])
def test_the_keys_that_have_loaded_are_remembered(form):
    keys = LoadedKeys()
    for first in range(0, 10_000, 10):
        keys.add([form(number) for number in range(first, first + 10)])
    assert all(keys.has(form(number), False) for number in (0, 4095, 4096, 9999))
    assert sum(keys.has(form(number), True) for number in range(10_000, 10_100)) < 5  # text goes by its hash


def test_the_short_limit_is_a_tenth_but_allows_for_slow_samples():
    pace = Pace()
    assert [Stall(timeout, False, pace).short_limit() for timeout in ("auto", 5, None)] == [24, 0.5, math.inf]
    pace.note(0.1, now=0)
    assert [Stall(timeout, False, pace).short_limit() for timeout in ("auto", 5, 1)] == [24, 2, 1]


@given(st.data())
def test_any_run_of_deaths_on_one_batch_ends(data):
    blame, evidence, left = new_blame(), Evidence(), {0, 1, 2}
    for _ in range(60):
        phase = data.draw(st.sampled_from([Phase.STARTING, Phase.IDLE, Phase.LOADING, Phase.BATCH, Phase.SIFTING]))
        each = death(
            data.draw(st.sampled_from([None, "crash", "hang"])), phase, data.draw(st.sampled_from(sorted(left)))
        )
        verdict = blame.judge(each, evidence, each.position)
        if verdict is Verdict.CONVICT:
            assert each.reason is not None
            left.remove(each.position)
        if not left or verdict not in (Verdict.REDO, Verdict.REDRAW, Verdict.CONVICT):
            return
    raise AssertionError("it is still restarting")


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


def test_patience_tries_until_the_limit_and_no_longer():
    backoff, now, waits = Backoff(120), 0.0, []
    while (wait := backoff.next_wait(now)) is not None:
        waits.append(wait)
        now += wait
    assert now == pytest.approx(120) and waits[0] <= 0.05 and max(waits) <= 5 and len(set(waits)) > 20


def test_when_a_quarantined_sample_is_due():
    quarantine = QuarantineList()
    for key, reason in enumerate(["error", "hang"]):
        quarantine.admit(key, Failure(reason, "", "", "", None), epoch=1, now=0)
    due = [
        quarantine.screen([0, 1, 0, 2], epoch, now)[1] for epoch, now in [(1, 1), (2, 2), (2, 3), (2, 602), (2, 603)]
    ]
    assert due == [set(), {0}, set(), {0}, set()]
    assert set(quarantine.screen([0, 1, 0, 2], 3, 604)[0]) == {1, 2}


@pytest.mark.parametrize("bad", [7, "seven", (7, 8), [7, 8], {"key": 7}, np.int64(7), np.array([7, 8])], ids=repr)
def test_a_quarantined_key_of_any_kind_is_found_among_plain_ones(bad):
    quarantine = QuarantineList()
    quarantine.admit(bad, Failure("hang", "", "", "", None), epoch=1, now=0)
    assert list(quarantine.screen([1, "two", copy.deepcopy(bad)], 1, 0)[0]) == [2]
    assert quarantine.screen([1, "two", [3]], 1, 0) == quarantine.screen([1, "two"], 1, 0) == ({}, set())
