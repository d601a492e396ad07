"""Whose fault a death is."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustloader._core.blame import Blame, Evidence, Verdict
from robustloader._faults.records import Death, Phase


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


@pytest.mark.parametrize(
    ("reasons", "typical"),
    [("crash crash crash hang", "crash"), ("crash hang crash crash", "crash"), ("crash hang hang", "hang")],
)
def test_a_sample_is_judged_by_how_most_workers_died_on_it(reasons, typical):
    convictions, evidence = Counter(), Evidence()
    blame = Blame(convictions, has_delivered=True, forked=False, has_keys=True)
    found = [blame.judge(death(reason, trace=reason), evidence, 1) for reason in reasons.split()]
    assert found.index(Verdict.CONVICT) == len(found) - 1
    assert evidence.typical_death(1).reason == typical and convictions == {typical: 1}


def test_a_hang_at_a_known_stack_is_recorded_as_that_hang_despite_an_earlier_crash():
    convictions, evidence = Counter(known=100), Evidence()
    blame = Blame(convictions, has_delivered=True, forked=False, has_keys=True)
    hang = death("hang", trace="known")
    assert [blame.judge(each, evidence, 1).name for each in (death(trace="other"), hang)] == ["REDO", "CONVICT"]
    assert evidence.typical_death(1) == hang and convictions == {"known": 101}


def test_one_crash_after_stalls_of_all_workers_gets_a_new_draw():
    stall = death("hang", crowded=True)
    assert verdicts(stall, stall, death()) == ["REDO", "REDO", "REDRAW"]


def test_a_death_that_points_at_a_sample_is_not_counted_among_those_without_progress():
    kills = [death(None)] * 4
    assert verdicts(*kills, *[death("hang")] * 2)[-2:] == ["REDO", "CONVICT"]
    assert verdicts(*kills, death("hang"), death(None))[-1] == "NO_PROGRESS"
    assert verdicts(*kills, death(phase=Phase.BATCH))[-1] == "NO_PROGRESS"


def test_crashes_all_over_a_batch_end_the_run_before_any_sample_is_blamed():
    assert verdicts(*(death(position=at) for at in (30, 4, 17, 9, 2, 22))) == ["REDO"] * 5 + ["NO_PROGRESS"]


@pytest.mark.parametrize(("convicted", "trace", "verdict"), [(2, "a", "REDO"), (3, "a", "CONVICT"), (3, "b", "REDO")])
def test_one_death_is_enough_at_a_stack_with_three_convictions(convicted, trace, verdict):
    assert verdicts(death(trace=trace), convictions={"a": convicted}) == [verdict]


@pytest.mark.parametrize(
    ("place", "is_lock"),
    [
        ("x.py, in acquire with self.lock:", False),
        ("multiprocessing/synchronize.py", True),
        (r"C:\Lib\multiprocessing\synchronize.py", True),
    ],
)
def test_a_lock_is_told_by_pythons_own_code_and_by_no_name_of_the_users(place, is_lock):
    assert verdicts(death("hang", Phase.KNOWN_GOOD, place=place)) == ["LOCK_HELD" if is_lock else "OUTAGE"]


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
