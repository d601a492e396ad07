"""Reading the options."""

import inspect
from pathlib import Path

import pytest
from support import (
    GIB,
    MIB,
    Samples,
)

from robustloader import DataLoader
from robustloader._options import Options


def test_the_table_the_signature_and_the_reference_agree():
    parameters = inspect.signature(DataLoader.__init__).parameters
    reference = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
    for name, default in vars(Options()).items():
        assert parameters[name].default == default and f"{name}:" in DataLoader.__doc__
        assert f"| `{name}` | `{default!r}` |".replace("'", '"') in reference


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
