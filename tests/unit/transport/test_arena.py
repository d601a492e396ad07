"""A worker's blocks of shared memory."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from robustloader._transport.arena import Arena
from robustloader._transport.channel import close_all


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 400), st.sampled_from([0, 1]), st.booleans()), max_size=12))
@example([(22, 0, True), (70, 0, True), (78, 0, True)])
def test_a_block_always_has_the_pages_that_were_asked_for(steps):
    arena = Arena(lambda seconds: False)
    arena._filler.fill = lambda *_: None  # gigabytes otherwise
    for quarters, extra, is_returned in steps:
        size = (quarters << 18) + extra
        block = arena.take(size)
        block.lent = True
        close_all(arena.end_batch()[1])
        assert size <= block.size <= block.pages.length
        if is_returned:
            arena.take_back([block.number], [])
