"""What each value of `on_error` does to a batch."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustloader._faults.batch_rules import RULES

REPLACE, SKIP = RULES["replace"], RULES["skip"]


@pytest.mark.parametrize(
    ("on_error", "raises", "drops", "none_is_bad"),
    [("replace", False, False, True), ("skip", False, True, True), ("raise", True, False, False)],
)
def test_the_table(on_error, raises, drops, none_is_bad):
    rules = RULES[on_error]
    assert (rules.raises, rules.may_drop_batches) == (raises, drops)
    assert rules.none_is_bad(has_own_collate=False) == none_is_bad and not rules.none_is_bad(has_own_collate=True)


@pytest.mark.parametrize("on_error", RULES)
def test_a_clean_batch_is_left_alone(on_error):
    assert RULES[on_error].substitutes(3, []) == {} and RULES[on_error].line_up(3, []) == [0, 1, 2]


def test_good_samples_take_turns_to_stand_in():
    assert REPLACE.substitutes(5, [4, 0, 2]) == {0: 1, 2: 3, 4: 1}
    assert REPLACE.line_up(5, [4, 0, 2]) == [1, 1, 3, 3, 1]


@given(st.lists(st.booleans(), max_size=12).filter(any))
def test_replacing_keeps_the_size_and_skipping_the_order(are_good):
    size, good = len(are_good), [at for at, is_good in enumerate(are_good) if is_good]
    bad = set(range(size)) - set(good)
    replaced = REPLACE.line_up(size, bad)
    uses = Counter(replaced)
    assert len(replaced) == size and [replaced[at] for at in good] == good == sorted(uses)
    assert max(uses.values()) - min(uses.values()) <= 1
    assert SKIP.line_up(size, bad) == good and SKIP.substitutes(size, bad) == {}


@pytest.mark.parametrize("rules", [REPLACE, SKIP], ids=["replace", "skip"])
def test_a_batch_with_no_good_sample_is_empty(rules):
    assert rules.substitutes(2, {0, 1}) == {} and rules.line_up(2, {0, 1}) == []
