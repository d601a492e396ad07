"""How far the loader looks ahead."""

from robustloader._tuning.look_ahead import MOST_BYTES, LookAhead
from robustloader._tuning.timings import Cost


def after(*seconds, size=1000, batches=1):
    look_ahead = LookAhead(2)
    for each in seconds:
        look_ahead.note_cost(Cost(batches, batches * each, 0, 0, 0, 0, size, each, None))
    return look_ahead


def widened(look_ahead, times):
    for _ in range(times):
        look_ahead.widen(look_ahead.window(4) - 2)
    return look_ahead.window(4)


def test_it_is_torchs_until_there_is_a_reason():
    assert after().window(4) == after(0.1, 0.1).window(4) == 8 and not after().is_straggling(100)


def test_a_straggler_is_judged_by_the_usual_batch():
    for look_ahead in (after(*[0.1] * 9), after(5, *[0.1] * 9), after(*[0.1] * 9, 5)):
        assert look_ahead.is_straggling(0.4) and not look_ahead.is_straggling(0.2)


def test_it_stays_within_its_memory_or_torchs_depth():
    assert widened(after(0.1), 1) == 20 and widened(after(0.1), 10) == 256
    assert widened(after(0.1, size=MOST_BYTES // 11), 10) == 11
    assert widened(after(0.1, size=MOST_BYTES), 10) == 8


def test_it_shrinks_again_without_stragglers():
    look_ahead = after(0.1)
    widened(look_ahead, 1)
    for _ in range(5000):
        look_ahead.note_delivery(4)
    assert look_ahead.window(4) == 8


def test_small_quick_batches_are_queued_deeper_in_a_long_epoch():
    assert after(0.001, batches=300).window(2) == 16 and after(0.00001, batches=300).window(2) == 64
    assert after(0.001, size=1 << 20, batches=300).window(2) == after(0.001, batches=100).window(2) == 4
    assert [after(0.001, batches=300).wanted(2, under_way) for under_way in (15, 10)] == [15, 16]
