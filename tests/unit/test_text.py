import pytest

from robustloader._text import size


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (100, "100 B"),
        (4096, "4 KiB"),
        (2**20, "1 MiB"),
        (-3 * 2**19, "-1.5 MiB"),
        (999 * 2**20, "999 MiB"),
        (999.7 * 2**20, "0.976 GiB"),
        (2 * 2**40, "2 TiB"),
    ],
)
def test_a_size_is_given_in_a_unit_that_needs_no_exponent(number, text):
    assert size(number) == text
