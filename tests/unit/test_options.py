"""Reading the options."""

import pytest
from support import (
    GIB,
    MIB,
    Samples,
)

from robustloader import DataLoader


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ("512MiB", 512 * MIB),
        ("8G", 8 * GIB),
        ("1.5 gb", 1_500_000_000),
        (" 100 ", 100),
        ("2Ki", 2048),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes(budget, expected):
    loader = DataLoader(Samples(), memory_budget=budget)
    assert loader._protection().options.checked().budget_bytes == expected and loader.memory_budget is budget
