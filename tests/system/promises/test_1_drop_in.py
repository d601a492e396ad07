"""With no fault, a program gets what it gets from torch.

Checked by running both loaders from one seed, on samples that draw from all three global generators.
In depth: test_parity.py, test_no_harm.py and test_transport.py.
"""

import pytest
from support import Generated, Large, Samples, assert_same, clean_run, draws, own_share, rng_states, robust

DATASETS = {"map-style": Samples(), "stream": Generated(lambda: ((key, draws()) for key in own_share(range(40))))}


@pytest.mark.parametrize("kind", DATASETS)
def test_the_batches_their_order_and_the_trainers_generators_are_torchs(kind, workers):
    options = {"batch_size": 4, "num_workers": workers, "shuffle": kind == "map-style"}
    expected, states = clean_run(DATASETS[kind], epochs=2, **options), rng_states()
    loader = robust(DATASETS[kind], **options)
    assert_same([*loader, *loader], expected)
    assert_same(rng_states(), states)


def test_a_delivered_batch_never_changes():
    """Every other batch is dropped, so that its memory is used again."""
    kept = [batch for index, batch in enumerate(robust(Large(), batch_size=2, num_workers=2)) if index % 2]
    assert_same(kept, clean_run(Large(), batch_size=2)[1::2])
