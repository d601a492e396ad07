"""How far the loader looks ahead."""

from robustloader._core.costs import Cost
from robustloader._core.look_ahead import MOST_BYTES, LookAhead


def after(*seconds, size=1000):
    look_ahead = LookAhead(2)
    for each in seconds:
        look_ahead.note_cost(Cost(1, each, 0, 0, 0, 0, size, each, None))
    return look_ahead


def widened(look_ahead, times):
    for _ in range(times):
        look_ahead.widen(4, look_ahead.window(4))
    return look_ahead.window(4)


def test_it_is_torchs_until_there_is_a_reason():
    assert after().window(4) == after(0.1, 0.1).window(4) == 8 and not after().is_straggling(100)


def test_a_straggler_is_judged_by_the_usual_batch():
    for look_ahead in (after(*[0.1] * 9), after(5, *[0.1] * 9), after(*[0.1] * 9, 5)):
        assert look_ahead.is_straggling(0.4) and not look_ahead.is_straggling(0.2)


def test_it_stays_within_its_memory_or_torchs_depth():
    assert widened(after(0.1), 3) == 20 and widened(after(0.1), 1000) == 256
    assert widened(after(0.1, size=MOST_BYTES // 11), 1000) == 11
    assert widened(after(0.1, size=MOST_BYTES), 1000) == 8


def test_it_shrinks_again_without_stragglers():
    look_ahead = after(0.1)
    widened(look_ahead, 10)
    for _ in range(5000):
        look_ahead.note_delivery(4)
    assert look_ahead.window(4) == 8


def test_quick_batches_are_queued_deeper():
    assert after(0.001).window(2) == 8 and after(0.00001).window(2) == 32
