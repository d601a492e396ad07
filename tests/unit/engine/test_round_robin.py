"""Which worker gets the next job."""

from robustloader._engine.round_robin import RoundRobin


def take(turns, count, loads=None):
    return [turns.take_turn(loads) for _ in range(count)]


def test_strict_turns_begin_again_with_each_epoch():
    turns = RoundRobin(3)
    assert take(turns, 4) == [0, 1, 2, 0]
    turns.begin_epoch()
    assert take(turns, 2) == [0, 1]
    turns.begin_epoch(first=2)
    assert take(turns, 2) == [2, 0]


def test_an_ended_stream_gets_no_job_until_the_next_epoch():
    turns = RoundRobin(3)
    turns.ended.add(1)
    assert take(turns, 4) == [0, 2, 0, 2]
    turns.ended.update({0, 2})
    assert take(turns, 2) == [None, None]
    turns.begin_epoch()
    assert take(turns, 3) == [0, 1, 2]


def test_a_skipped_worker_gets_a_job_only_if_no_other_can():
    turns = RoundRobin(3)
    turns.skipped.add(0)
    assert take(turns, 3) == [1, 2, 1]
    turns.ended.update({1, 2})
    assert take(turns, 2) == [0, 0]


def test_a_worker_still_passes_in_the_next_epoch():
    turns = RoundRobin(2)
    turns.skipped.add(0)
    turns.begin_epoch()
    assert take(turns, 2) == [1, 1]
    turns.skipped.clear()
    assert take(turns, 2) == [0, 1]


def test_unordered_jobs_go_to_the_least_loaded_that_can_take_them():
    turns = RoundRobin(3)
    assert take(turns, 2, [2, 0, 1]) == [1, 1]
    assert take(turns, 3, [1, 1, 1]) == [2, 0, 1]  # equals take turns
    turns.ended.add(1)
    assert turns.take_turn([2, 0, 1]) == 2
    turns.skipped.add(2)
    assert turns.take_turn([2, 0, 1]) == 0


def test_whether_others_deliver():
    assert not RoundRobin(1).others_deliver(0)
    turns = RoundRobin(3)
    turns.ended.add(1)
    turns.skipped.add(2)
    assert [turns.others_deliver(worker) for worker in range(3)] == [False, True, True]
