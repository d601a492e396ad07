"""The ladder's rules, as a table. The clock is a number."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustloader._faults.ladder import Attempt, Cause, Patience, Situation, Step, next_step

VERDICTS = (Step.QUARANTINE, Step.SET_ASIDE, Step.SPLIT, Step.WAIT_FOR_STORAGE)
LOAD, CONTROLS, WAIT, REDRAW = "LOAD", "CONTROLS", "WAIT_FOR_SAMPLE", "REDRAW"


def climb(cause=Cause.OTHER, drew=False, controls=None, seconds=0.0, kinds=("a",), **facts):
    """The moves for a sample that always fails, and the time that they take. Each try takes `seconds`."""
    attempts, moves, now, kinds = [], [], 0.0, itertools.chain(kinds, itertools.repeat(kinds[-1]))
    while not moves or moves[-1].step not in VERDICTS:
        moves.append(move := next_step(attempts, Situation(**facts), now))
        now += move.pause + seconds
        is_control = move.step is Step.CONTROLS
        attempts.append(
            Attempt(move.step, controls) if is_control else Attempt(move.step, cause, next(kinds), drew, now)
        )
        assert len(moves) < 200
    return moves, now


def steps(**case):
    """Repeated waits count as one."""
    names = [move.step.name for move in climb(**case)[0]]
    return [name for name, before in zip(names, ["", *names]) if not name == before == WAIT]


CHECKED = [LOAD, LOAD, CONTROLS, LOAD]
AFTER_A_DEATH = [LOAD, CONTROLS, LOAD]
TABLE = {
    "2 more retries": ({"retries": 4}, [LOAD] * 4 + [CONTROLS, LOAD, "QUARANTINE"]),
    "3 the controls fail": ({"controls": Cause.OTHER}, [LOAD, LOAD, CONTROLS, "WAIT_FOR_STORAGE"]),
    "3 before 4": (
        {"controls": Cause.OTHER, "cause": Cause.UNREACHABLE, "wait": 5},
        [*CHECKED[:3], "WAIT_FOR_STORAGE"],
    ),
    "3 a control hangs": ({"cause": Cause.HANG, "controls": Cause.HANG}, [LOAD, CONTROLS, "WAIT_FOR_STORAGE"]),
    "3 controls crash": ({"cause": Cause.CRASH, "controls": Cause.CRASH}, [LOAD, *[CONTROLS] * 3, "WAIT_FOR_STORAGE"]),
    "3 again for a new failure": ({"kinds": "aab"}, [*CHECKED, LOAD, CONTROLS, LOAD, "QUARANTINE"]),
    "3 no control yet": ({"has_controls": False}, [LOAD] * 3 + ["SET_ASIDE"]),
    "3 the search goes on": ({"has_controls": False, "is_searching": True}, [LOAD, LOAD, "SET_ASIDE"]),
    "3 a batch": ({"is_batch": True, "drew": True}, [*CHECKED, "SPLIT"]),
    "4 unreachable": ({"cause": Cause.UNREACHABLE, "wait": 5}, [*CHECKED, WAIT, "QUARANTINE"]),
    "4 no patience left": ({"cause": Cause.UNREACHABLE}, [*CHECKED, "QUARANTINE"]),
    "4 reachable": ({"wait": 5}, [*CHECKED, "QUARANTINE"]),
    "4 no control yet": (
        {"cause": Cause.UNREACHABLE, "wait": 5, "has_controls": False},
        [*[LOAD] * 3, WAIT, "SET_ASIDE"],
    ),
    "4 before 5": (
        {"cause": Cause.UNREACHABLE, "wait": 5, "drew": True, "convictions": 3},
        [*CHECKED, WAIT, *[REDRAW] * 8, "QUARANTINE"],
    ),
    "5 it draws": ({"drew": True}, [*CHECKED, *[REDRAW] * 32, "QUARANTINE"]),
    "5 at a bad line": ({"drew": True, "convictions": 3}, [*CHECKED, *[REDRAW] * 8, "QUARANTINE"]),
    "5 slow failures": ({"drew": True, "seconds": 10}, [*CHECKED, *[REDRAW] * 3, "QUARANTINE"]),
    "5 a crash": ({"cause": Cause.CRASH, "drew": True}, [*AFTER_A_DEATH, REDRAW, REDRAW, "QUARANTINE"]),
    "6 an error": ({}, [*CHECKED, "QUARANTINE"]),
    "6 a hang": ({"cause": Cause.HANG, "retries": 5}, [*AFTER_A_DEATH, "QUARANTINE"]),
    "6 one failure convicts nobody": ({"retries": 0, "convictions": 99}, [LOAD, CONTROLS, LOAD, "QUARANTINE"]),
    "6 the one try of an epoch": (
        {"is_quarantined": True, "cause": Cause.UNREACHABLE, "wait": 5},
        [LOAD, "QUARANTINE"],
    ),
}


@pytest.mark.parametrize("name", TABLE)
def test_the_table(name):
    case, expected = TABLE[name]
    assert steps(**case) == expected


@pytest.mark.parametrize(("facts", "pauses"), [({}, True), ({"convictions": 2}, True), ({"convictions": 3}, False)])
def test_three_convictions_end_the_pauses(facts, pauses):
    assert (climb(**facts)[1] > 0) == pauses


@pytest.mark.parametrize("wait", [0.1, 5, 40])
def test_a_wait_lasts_as_long_as_it_is_allowed_and_looks_every_second(wait):
    moves, seconds = climb(Cause.UNREACHABLE, wait=wait, convictions=3)
    assert seconds == pytest.approx(wait) and max(move.pause for move in moves) <= 1


def test_a_wait_takes_no_time_from_the_new_draws():
    unlucky, down = Attempt(Step.LOAD, Cause.OTHER, "a", True), Attempt(Step.LOAD, Cause.UNREACHABLE, "b", True)
    redraw, controls = unlucky._replace(step=Step.REDRAW), Attempt(Step.CONTROLS)
    before = [unlucky, controls, unlucky, down._replace(step=Step.REDRAW), controls, down]
    after = [unlucky._replace(step=Step.WAIT_FOR_SAMPLE, ended=9), *[redraw._replace(ended=9)] * 5]
    assert next_step([*before, *after], Situation(wait=10), 9).step is Step.REDRAW


def test_failed_waits_double_until_recovery_timeout_is_spent():
    patience, waits = Patience(), []
    while wait := patience.next_wait(120):
        waits.append(wait)
        patience = patience.after_failed_wait(patience.as_of + 7, patience.as_of + 7 + wait)
    assert waits == [5, 10, 20, 40, 45]


def test_waits_side_by_side_count_once():
    assert Patience().after_failed_wait(100, 105).after_failed_wait(101, 106).after_failed_wait(100, 105).spent == 6


@given(
    st.lists(st.sampled_from("abc"), min_size=1, max_size=50),
    st.sampled_from([Cause.OTHER, Cause.UNREACHABLE, Cause.CRASH, Cause.HANG]),
    st.booleans(),
    st.integers(0, 4),
    st.integers(0, 5),
)
def test_a_conviction_rests_on_failures_before_and_after_the_controls(kinds, cause, drew, retries, convictions):
    names = steps(kinds=kinds, cause=cause, drew=drew, retries=retries, convictions=convictions, wait=5)
    assert names[0] == LOAD and names[-1] == "QUARANTINE" and CONTROLS in names and names[-2] != CONTROLS
