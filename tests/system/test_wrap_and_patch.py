"""Protecting loaders that were built as torch's."""

import pickle

import pytest
import torch
from support import Samples, TorchLoader, assert_same, clean_run, fail, keys_of, kill_self, reasons, seed_all

import robustloader
from robustloader import patch, wrap


class Library(TorchLoader):
    """With its own signature, its own `retries`, and an `__iter__` around torch's."""

    def __init__(self, dataset):
        super().__init__(dataset, batch_size=4, num_workers=2)
        self.retries = "theirs"

    def __iter__(self):
        yield from ([*batch, self.retries] for batch in super().__iter__())


class OwnIterator(TorchLoader):
    def __iter__(self):
        return "own".__iter__()


def test_wrap_gives_the_same_batches_and_leaves_the_original(workers):
    options = {"batch_size": 4, "shuffle": True, "num_workers": workers}
    original = TorchLoader(Samples(), **options)
    before = dict(vars(original))
    seed_all()
    assert_same(list(wrap(original, retries=1)), clean_run(Samples(), **options))
    assert vars(original) == before and type(original) is TorchLoader and type(original.timeout) is int


def test_wrap_protects_a_subclass_and_its_copies(counter):
    original = Library(Samples(8, {1: fail, 6: counter().first(1, kill_self)}))
    loader = wrap(original, on_error="skip", retries=0)
    assert isinstance(loader, Library) and isinstance(loader, robustloader.DataLoader)
    assert [(keys.tolist(), extra) for keys, _, extra in loader] == [([0, 2, 3], "theirs"), ([4, 5, 6, 7], "theirs")]
    assert reasons(loader) == {1: "error"} and loader.health.restarts == 1
    rebuilt = type(loader)(loader.dataset)
    assert rebuilt.health is loader.health and keys_of(rebuilt)[0] == [0, 2, 3]
    assert type(loader)(Samples()).health is not loader.health
    twin = pickle.loads(pickle.dumps(wrap(Library(Samples(4, {1: fail})), on_error="skip")))
    assert keys_of(twin) == [[0, 2, 3]] and keys_of(wrap(twin, on_error="replace")) == [[0, 0, 2, 3]]


def test_patch_nests_and_is_undone():
    pristine = dict(vars(TorchLoader))
    earlier = TorchLoader(Samples(4, {1: fail}), batch_size=4)
    with patch(on_error="skip"):
        assert keys_of(earlier) == [[0, 2, 3]] and reasons(earlier) == {1: "error"}
        inner = patch(validate=lambda sample: sample[0] != 2)
        assert keys_of(Library(earlier.dataset)) == [[0, 3]]
        assert keys_of(robustloader.DataLoader(earlier.dataset, 4)) == [[0, 0, 2, 3]]  # it has options of its own
        inner.undo(), inner.undo()
        assert keys_of(Library(earlier.dataset)) == [[0, 2, 3]]
    assert dict(vars(TorchLoader)) == pristine
    with pytest.raises(ValueError, match="broken"):
        list(earlier)


def test_a_patched_loader_with_persistent_workers(counter):
    options = {"batch_size": 4, "num_workers": 2, "persistent_workers": True, "shuffle": True}
    expected = clean_run(Samples(), 2, **options)
    with patch():
        assert_same(clean_run(Samples(40, {9: counter().first(1, kill_self)}), 2, **options), expected)


def test_a_loader_with_its_own_iterator_is_named_and_keeps_working(caplog):
    with patch():
        assert list(OwnIterator(Samples())) == list(wrap(OwnIterator(Samples()))) == list("own")
    assert len(caplog.records) == 1 and "OwnIterator has an iterator of its own" in caplog.text


@pytest.mark.parametrize("protect", [patch, lambda **options: wrap(TorchLoader([1]), **options)])
def test_wrong_options(protect):
    with pytest.raises(TypeError, match="no option 'batch_size'"):
        protect(batch_size=2)
    with pytest.raises(ValueError, match="retries must be"):
        protect(retries=-1)
    assert not hasattr(TorchLoader, "health")
    with pytest.raises(TypeError, match="needs a torch DataLoader"):
        wrap([1, 2])


def test_a_timeout_passed_on_shares_no_quarantine_with_another_dataset():
    first = robustloader.DataLoader(Samples(), num_workers=1, timeout=2.5)
    second = robustloader.DataLoader(torch.ones(3), num_workers=1, timeout=vars(first)["timeout"])
    assert type(first.timeout) is float
    assert second.timeout == 2.5 and second.health is not first.health


def test_patch_replaces_persistent_workers_from_before_it():
    loader = TorchLoader(Samples(4), num_workers=1, persistent_workers=True)
    list(loader)
    with patch():
        assert len(list(loader)) == 4 and len(loader.health.worker_pids) == 1
