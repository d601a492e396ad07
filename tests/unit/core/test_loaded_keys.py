"""Remembering which keys have loaded."""

import numpy as np
import pytest

from robustloader._core.loaded_keys import LoadedKeys


@pytest.mark.parametrize("form", [int, np.int64, str, lambda number: -number], ids=["int", "numpy", "str", "negative"])
def test_the_keys_that_have_loaded_are_remembered(form):
    keys = LoadedKeys()
    for first in range(0, 10_000, 10):
        keys.add([form(number) for number in range(first, first + 10)])
    assert all(keys.has(form(number), False) for number in (0, 4095, 4096, 9999))
    assert sum(keys.has(form(number), True) for number in range(10_000, 10_100)) < 5  # text goes by its hash
