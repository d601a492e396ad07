"""Snapshots of the global generators."""

import random

import numpy as np
import pytest
from support import assert_same, draws, rng_states, seed_all

from robustloader._platform import generator_states, generators


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("drawn", [0, 1, 2, 701])
def test_a_snapshot_is_the_whole_state(drawn, public, monkeypatch):
    if public:
        monkeypatch.setattr(generator_states, "_python_offset", lambda: -1)
        monkeypatch.setattr(generator_states, "_gaussian_offset", lambda: -1)
        for name, (kind, generator) in zip(("_read_python", "_read_numpy"), generators.GLOBALS):
            monkeypatch.setattr(generators, name, kind.make_reader(generator))
    seed_all()
    for _ in range(drawn):
        draws()
    expected, snapshot = rng_states(), generators.capture()
    assert generators.capture() == snapshot
    np.random.normal()  # perhaps only the cached Gaussian
    assert generators.capture() != snapshot
    draws()
    generators.restore(snapshot)
    assert_same(rng_states(), expected)


def test_the_quick_way_is_in_use():
    assert all(isinstance(part[0], bytes) for part in generators.capture()[:2])


@pytest.mark.skipif(not hasattr(np.random, "set_bit_generator"), reason="new in numpy 1.24")
def test_another_bit_generator():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        with generators.preserved():
            first = draws()
        assert_same(draws(), first)
    finally:
        np.random.set_bit_generator(before)


def test_both_ways_to_seed_pythons_generator_quickly_agree(monkeypatch):
    def numbers():
        generator = random.Random()
        reseed = generator_states.quick_python_seeder(generator)
        return [(reseed(generator, seed), generator.gauss(0, 1), generator.getstate()) for seed in (1, 2, 1)]

    quick = numbers()
    monkeypatch.setattr(generator_states, "_python_offset", lambda: -1)
    assert quick == numbers() and quick[0] == quick[2] != quick[1]
