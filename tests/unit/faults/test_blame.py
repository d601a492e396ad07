"""Whose fault a death is."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustloader._faults.blame import Blame, Evidence, Verdict
from robustloader._faults.records import ON_A_SAMPLE, WHOLE_BATCH, Death, Phase


def death(reason="crash", phase=Phase.LOADING, position=1, **facts):
    return Death(0, 1, "died", reason, phase, 0, position, **{"passed": 1, "place": "here", **facts})


def judge(blame, evidence, each):
    suspect = WHOLE_BATCH if each.phase is Phase.BATCH else each.position
    return blame.judge(each, evidence, suspect, each.position if each.phase in ON_A_SAMPLE else None)


def new_blame(convictions=None):
    return Blame(Counter() if convictions is None else convictions, has_delivered=False, forked=True, has_keys=True)


def verdicts(*deaths, convictions=None):
    blame, evidence = new_blame(convictions), Evidence()
    return [judge(blame, evidence, each).name for each in deaths]


CONTROL, REDRAWN = Phase.CONTROL, ["REDRAW", "REDRAW", "CONVICT"]
DEADLOCKS = [death("hang", position=position, passed=0, deadlocked=True) for position in (0, 0, 1, 5)]


@pytest.mark.parametrize(
    ("deaths", "expected"),
    [
        ([death()] * 4, ["REDO", *REDRAWN]),
        ([death("hang")] * 2, ["REDO", "CONVICT"]),
        ([death("hang", draws=True)] * 4, ["REDO", *REDRAWN]),
        ([death("hang", passed=0)] * 2, ["REDO", "REDO"]),
        ([death(None)] * 5, ["REDO"] * 4 + ["NO_PROGRESS"]),
        ([*[death(None)] * 4, *[death("hang")] * 2], ["REDO"] * 5 + ["CONVICT"]),
        ([death("hang"), death("hang", CONTROL), death("hang")], ["REDO", "OUTAGE", "REDO"]),
        ([death(), *[death(phase=CONTROL)] * 3, death()], ["REDO", "REDO", "REDO", "OUTAGE", "REDO"]),
        ([death("hang", position=2, passed=2), death("hang", position=0)], ["REDO", "OUTAGE"]),
        ([death(), death(position=2, passed=2), death()], ["REDO"] * 3),
        ([*[death(phase=Phase.BATCH)] * 2, *[death(phase=Phase.SIFTING)] * 4], ["REDO"] * 3 + REDRAWN),
        ([death(phase=Phase.STARTING)] * 2, ["REDO", "CANNOT_START"]),
        ([death(position=at) for at in (30, 4, 17, 9, 2, 22)], ["REDO"] * 5 + ["NO_PROGRESS"]),
        (DEADLOCKS, ["REDO", "REDO", "FORK_AGAIN", "DEADLOCK"]),
    ],
    ids=[
        *("crashes", "hangs", "hangs that may be the draw's", "hangs with no control", "kills", "kills and hangs"),
        *("a control hangs", "controls crash", "an earlier sample hangs", "it loaded in between", "in collating"),
        *("while starting", "all over a batch", "deadlocks"),
    ],
)
def test_verdicts(deaths, expected):
    assert verdicts(*deaths) == expected


@pytest.mark.parametrize(
    ("reasons", "typical"),
    [("crash crash crash hang", "crash"), ("crash hang", "crash"), ("crash crash hang", "crash")],
)
def test_a_sample_is_judged_by_how_most_workers_died_on_it(reasons, typical):
    convictions, evidence = Counter(), Evidence()
    blame = new_blame(convictions)
    found = [judge(blame, evidence, death(reason, trace=reason)) for reason in reasons.split()]
    assert found.index(Verdict.CONVICT) == len(found) - 1
    assert evidence.typical_death(1).reason == typical and convictions == {typical: 1}


def test_one_death_convicts_nobody_at_a_line_with_many_convictions():
    assert verdicts(death("hang", trace="a"), convictions=Counter(a=100)) == ["REDO"]


@pytest.mark.parametrize(
    ("place", "is_lock"),
    [
        ("x.py, in acquire with self.lock:", False),
        ("multiprocessing/synchronize.py", True),
        (r"C:\Lib\multiprocessing\synchronize.py", True),
    ],
)
def test_a_lock_is_told_by_pythons_own_code_and_by_no_name_of_the_users(place, is_lock):
    assert verdicts(death("hang", Phase.CONTROL, place=place)) == ["LOCK_HELD" if is_lock else "OUTAGE"]


@given(st.data())
def test_any_run_of_deaths_on_one_batch_ends(data):
    blame, evidence, left = new_blame(), Evidence(), {0, 1, 2}
    for _ in range(60):
        phase = data.draw(st.sampled_from([Phase.STARTING, Phase.IDLE, Phase.LOADING, Phase.BATCH, Phase.SIFTING]))
        each = death(
            data.draw(st.sampled_from([None, "crash", "hang"])), phase, data.draw(st.sampled_from(sorted(left)))
        )
        verdict = judge(blame, evidence, each)
        if verdict is Verdict.CONVICT:
            assert each.reason is not None
            left -= left if each.phase is Phase.BATCH else {each.position}
        if not left or verdict not in (Verdict.REDO, Verdict.REDRAW, Verdict.CONVICT):
            return
    raise AssertionError("it is still restarting")
