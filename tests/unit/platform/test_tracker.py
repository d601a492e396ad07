"""Which generators are read before each sample."""

import random

import torch

from robustloader._platform import generators


def load_batch(tracker, draw):
    """Returns whether the state before its last sample could be told."""
    tracker.begin_batch(generators.capture())
    for _ in range(4):
        mark, state = tracker.read and tracker.read(), generators.capture()
        draw()
    told = tracker.state_at(mark)
    assert told in (None, state)
    if tracker.needs_the_end:
        tracker.end_batch()
    return told is not None


def test_the_trainers_draws_are_not_taken_for_the_datasets():
    tracker = generators.Tracker(shares_the_trainers=True)
    for _ in range(3):
        assert load_batch(tracker, lambda: None)
        torch.rand(1)
    assert tracker.read is None
    assert [load_batch(tracker, lambda: torch.rand(1)) for _ in range(3)] == [False, True, True]


def test_a_dataset_that_draws_is_tracked_beside_a_trainer_that_does_not():
    tracker = generators.Tracker(shares_the_trainers=True)
    assert all(load_batch(tracker, random.random) for _ in range(3)) and not tracker.needs_the_end
    assert [load_batch(tracker, lambda: torch.rand(1)) for _ in range(4)] == [False, False, True, True]
