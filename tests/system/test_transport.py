"""The arena: what it lends, when it reuses, and what it costs."""

import gc
import io
import os
import threading

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BLOCK_NAME, MIB, Large, Rows, Samples, assert_same, clean_run, mapped_blocks, robust, wait_until
from torch.utils import data

from robustloader._transport import loans

BLOCK = 4 * 4 * 16384  # a batch of four of Large's samples
OPTIONS = {"batch_size": 4, "num_workers": 2}


def in_arena(address):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if BLOCK_NAME.search(line)]
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


def through_a_worker(make):
    return next(iter(robust(Samples(1, {0: make}), batch_size=None, num_workers=1, collate_fn=lambda sample: sample)))


@pytest.mark.skipif(torch.__version__ < "1.13", reason="this torch's default_collate has no rules to replace")
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
@pytest.mark.linux_system
def test_collation_writes_straight_into_the_arena(convert):
    def collate(samples):
        images = data.default_collate([convert(image) for image, _ in samples])
        return images, in_arena(images.data_ptr()), len(mapped_blocks())

    for images, written_there, _ in robust(Large(), collate_fn=collate, **OPTIONS):
        assert written_there and in_arena(images.data_ptr())
    assert not in_arena(data.default_collate([torch.ones(99999)]).data_ptr())


@pytest.mark.linux_system
def test_blocks_are_reused():
    seen = set()
    for _ in robust(Large(800), prefetch_factor=2, **OPTIONS):
        seen |= mapped_blocks().keys()
    assert len(seen) <= 12


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[1, 5:9], torch.Tensor.numpy, lambda x: memoryview(x.numpy()[1:]), torch.Tensor.detach],
    ids=["tensor", "view", "array", "memoryview", "detached"],
)
@pytest.mark.slow_cases
def test_a_delivered_batch_never_changes(keep):
    kept = [keep(images) for images, keys in robust(Large(200), **OPTIONS) if keys[0] % 12 == 0]
    expected = [keep(images) for images, keys in clean_run(Large(200), batch_size=4) if keys[0] % 12 == 0]
    assert [each.tolist() for each in kept] == [each.tolist() for each in expected]


@pytest.mark.linux_system
def test_a_view_of_a_numpy_batch_keeps_its_block():
    def collate(samples):
        return np.stack([image.numpy() for image, _ in samples])

    rows = [batch[2, :3] for batch in robust(Large(200), collate_fn=collate, **OPTIONS)]
    assert in_arena(rows[0].ctypes.data)
    assert [row.tolist() for row in rows] == [[key] * 3 for key in range(2, 200, 4)]


def test_a_batch_that_worker_code_keeps_and_changes():
    previous = []

    def mix(samples):
        images, _ = data.default_collate(samples)
        earlier = previous[0][0, 0].item() if previous else None
        for old in previous:
            old.fill_(-1)
        previous[:] = [images]
        return images, earlier

    batches = []
    for images, earlier in robust(Large(80), batch_size=4, num_workers=1, collate_fn=mix):
        batches.append((images.clone(), images, earlier))
        images += 1000
    for index, (first_seen, images, earlier) in enumerate(batches):
        assert first_seen[:, 0].tolist() == list(range(4 * index, 4 * index + 4))
        assert torch.equal(images, first_seen + 1000) and earlier == (4 * index - 4 if index else None)


@pytest.mark.linux_code
def test_each_tensor_has_its_own_storage_and_labels_pin_no_block():
    labels = [keys for _, keys in robust(Large(), **OPTIONS)]
    file = io.BytesIO()
    torch.save(labels[0], file)
    assert file.tell() < 4096 and not mapped_blocks()


@pytest.mark.linux_system
def test_a_forked_child_keeps_its_batch():
    batches = iter(robust(Large(400), **OPTIONS))
    images, _ = next(batches)
    find_position, signal = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(find_position, 1)
        os._exit(0 if images[:, 0].tolist() == [0, 1, 2, 3] and len(mapped_blocks()) <= 8 else 1)
    del images
    assert sum(1 for _ in batches) == 99
    os.write(signal, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(find_position), os.close(signal)


@pytest.mark.parametrize("room", [None, 20])
@pytest.mark.linux_code
def test_keeping_every_batch_costs_its_memory_and_no_descriptor(room, monkeypatch):
    if room:
        monkeypatch.setattr(loans, "_MOST_MAPPINGS", room)
    kept, descriptors = [], set()
    for batch in robust(Large(2800), **OPTIONS):
        kept.append(batch[0])
        descriptors.add(psutil.Process().num_fds())
    assert len(descriptors) == 1
    assert [images[3, -1].item() for images in kept] == list(range(3, 2800, 4))
    assert sum(mapped_blocks().values()) <= (room or 700) * BLOCK
    del kept[1:], batch
    assert sum(mapped_blocks().values()) == BLOCK


@pytest.mark.linux_system
def test_idle_persistent_workers_do_not_hold_dropped_batches():
    with robust(Large(400), persistent_workers=True, **OPTIONS) as loader:
        assert len(list(loader)) == 100
        pids = [os.getpid(), *loader.health.worker_pids]
        wait_until(lambda: all(len(mapped_blocks(pid)) < 10 for pid in pids))


@pytest.mark.linux_system
def test_changing_shapes_reuse_a_bounded_arena_that_shrinks_again():
    sizes = np.random.default_rng(0).integers(100_000, 400_000, 600)
    sizes[500:] = 10_000

    def collate(keys):
        return torch.full((sizes[keys[0]],), keys[0], dtype=torch.float32)

    seen, totals = set(), []
    for key, batch in enumerate(robust(range(600), num_workers=1, prefetch_factor=2, collate_fn=collate)):
        assert batch.shape == (sizes[key],) and batch[-1] == key
        seen |= (blocks := mapped_blocks()).keys()
        totals.append(sum(blocks.values()))
    assert len(seen) < 100
    assert max(totals) < 10 * 1_600_000 and totals[-1] < 1_000_000


@pytest.mark.linux_code
def test_a_large_block_grows_to_fit_a_larger_batch():
    sizes = [(5 + step // 4) << 20 for step in range(40)]

    def collate(keys):
        return np.full(sizes[keys[0]], keys[0], np.uint8)

    seen = set()
    for key, batch in enumerate(robust(range(40), num_workers=1, prefetch_factor=1, collate_fn=collate)):
        assert batch.shape == (sizes[key],) and batch.min() == batch.max() == key
        seen |= {inode for inode, size in mapped_blocks().items() if size >= sizes[0]}  # not the heartbeat page
    assert len(seen) <= 3


def test_a_trainer_that_keeps_every_large_batch_is_not_waited_for_for_ever():
    def collate(keys):
        return np.full(6 << 20, keys[0], np.uint8)

    batches = list(robust(range(12), num_workers=1, collate_fn=collate))
    assert [(batch.min(), batch.max()) for batch in batches] == [(key, key) for key in range(12)]


@pytest.mark.linux_system
def test_it_runs_under_an_address_space_limit():
    def limit(_):
        size = psutil.Process().memory_info().vms + (200 << 20)
        psutil.Process().rlimit(psutil.RLIMIT_AS, (size, size))

    before = psutil.Process().memory_info().vms
    loader = robust(Large(80), worker_init_fn=limit, **OPTIONS)
    assert max(psutil.Process().memory_info().vms for _ in loader) - before < 100 << 20
    assert loader.health.restarts == 0


@pytest.mark.linux_code
def test_a_large_block_reserves_nothing_under_an_address_space_limit():
    def limit(_):
        psutil.Process().rlimit(psutil.RLIMIT_AS, (1 << 44, 1 << 44))

    (batch,) = robust([0], num_workers=1, worker_init_fn=limit, collate_fn=lambda _: np.ones(8 << 20, np.uint8))
    assert list(mapped_blocks().values()) == [batch.nbytes]


def test_it_needs_no_memfd_create_or_pidfd_open_from_python(monkeypatch):
    for name in ("memfd_create", "pidfd_open"):
        monkeypatch.delattr(os, name, raising=False)
    assert_same(list(robust(Large(), **OPTIONS)), clean_run(Large(), batch_size=4))


@pytest.mark.slow
def test_a_batch_of_a_million_keys():
    batches = list(robust(range(3_000_000), batch_size=1_000_000, num_workers=2))
    assert torch.equal(torch.cat(batches), torch.arange(3_000_000))


def test_a_batch_of_a_thousand_large_tensors():
    for batch in robust(Large(3000, 8192), batch_size=1000, num_workers=1, collate_fn=list):
        assert all(image[-1] == key for image, key in batch)


@pytest.mark.linux_code
def test_fields_that_find_no_block_of_their_own_pin_none():
    def load(key):
        return [torch.full((8193,), key + field, dtype=dtype) for field in range(70) for dtype in (torch.int16, float)]

    options = {"batch_size": 2, "num_workers": 1}
    assert_same(list(robust(Rows(6, load), **options)), list(data.DataLoader(Rows(6, load), 2)))
    last_fields = [batch[-1] for batch in robust(Rows(2, load), **options)]
    assert last_fields[0][:, -1].tolist() == [69, 70] and not mapped_blocks()


def test_a_deep_prefetch_that_fills_the_sockets():
    loader = robust(range(5000), num_workers=1, prefetch_factor=2000, sample_timeout=2)
    assert torch.cat(list(loader)).tolist() == list(range(5000)) and loader.health.restarts == 0


@pytest.mark.parametrize("size", [8, 80000])
def test_tensors_shared_between_fields_stay_shared(size):
    def make():
        whole = torch.arange(size, dtype=torch.float32)
        return whole, whole, whole[2::2], whole.view(torch.int32)[1:]

    whole, same, even, bits = through_a_worker(make)
    whole[2] = 0
    assert same is whole and even[0] == 0 and bits[1] == 0
    assert even.stride() == (2,) and even[1] == 4


@pytest.mark.usefixtures("forking")  # or the table is in shared memory, and is not copied at all
def test_a_view_leaves_its_large_storage_behind():
    table = torch.arange(4_000_000).view(2000, 2000)
    parts = through_a_worker(lambda: [table[3], table[1990], table[3, 5:9]])
    column = through_a_worker(lambda: table[:, 7])
    assert_same(parts, [table[3], table[1990], table[3, 5:9]])
    assert torch.equal(column, table[:, 7])
    file = io.BytesIO()
    torch.save([parts, column], file)
    assert file.tell() < 100_000


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.arange(50000.0).as_subclass(Tagged)
    tensor.tag = "mine"
    return tensor


UNUSUAL = {
    "subclass": tagged,
    "coo": lambda: torch.eye(300).to_sparse(),
    "parameter": lambda: torch.nn.Parameter(torch.ones(3)),
    "requires_grad": lambda: torch.ones(50000, requires_grad=True),
    "channels_last": lambda: torch.arange(24000.0).view(2, 3, 40, 100).contiguous(memory_format=torch.channels_last),
    "fortran": lambda: np.asfortranarray(np.arange(60000).reshape(200, 300)),
    "records": lambda: np.ones(50000, [("a", "i4"), ("b", "f8")]),
    "masked": lambda: np.ma.masked_less(np.arange(50000), 3).compressed(),
}
if torch.__version__ >= "2.1":
    UNUSUAL["csr"] = lambda: torch.eye(300).to_sparse_csr()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_content_arrives_after_its_worker_has_gone(name):
    arrived, made = through_a_worker(UNUSUAL[name]), UNUSUAL[name]()
    assert_same(arrived, made)
    assert getattr(arrived, "tag", None) == getattr(made, "tag", None)


@pytest.mark.parametrize("size", [8, 80000])
def test_an_array_keeps_the_metadata_of_its_dtype(size):
    labels = {"enum": {"open": 0, "closed": 1}}  # as h5py gives them
    assert through_a_worker(lambda: np.ones(size, np.dtype("i1", metadata=labels))).dtype.metadata == labels


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantised_nested_conjugate_and_meta_tensors():
    def quantise():
        return torch.quantize_per_tensor(torch.linspace(0, 20, 50000), 0.1, 3, torch.quint8)

    arrived, quantised = through_a_worker(quantise), quantise()
    assert arrived.q_scale() == 0.1 and torch.equal(arrived.int_repr(), quantised.int_repr())
    assert through_a_worker(lambda: torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]
    if torch.__version__ >= "2.3":
        nested = through_a_worker(lambda: torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)]))
        assert [part.tolist() for part in nested.unbind()] == [[1, 1], [0, 0, 0]]
        assert through_a_worker(lambda: torch.empty(4, device="meta")).is_meta


def test_a_batch_can_be_changed_in_place_and_dropped_on_any_thread():
    held = []
    for images, keys in robust(Large(200), **OPTIONS):
        assert images[:, 0].tolist() == keys.tolist() and images._base is None
        images.mul_(torch.ones(1, requires_grad=True)).sum().backward()
        held.append(images)
        del images
        thread = threading.Thread(target=lambda: (held.clear(), gc.collect()))
        thread.start()
        thread.join()


@pytest.mark.skipif(torch.__version__ < "2.2", reason="this torch's storages keep no attributes")
def test_an_array_outlasts_its_tensors_move_to_shared_memory():
    batches = iter(robust(Large(400), **OPTIONS))
    images, _ = next(batches)
    array = images.numpy()
    images.share_memory_()
    assert sum(1 for _ in batches) == 99 and array[:, 0].tolist() == [0, 1, 2, 3]


def padded(samples, **options):
    return torch.nn.utils.rnn.pad_sequence([image[: 9000 + 99 * key] for image, key in samples], **options)


def filled_in(samples):
    batch = samples[0][0].new_zeros(len(samples), 40000)
    for row, (image, _) in zip(batch, samples):
        row[: len(image)] = image
    return batch


BUILDERS = {
    "stack": lambda samples: torch.stack([image.repeat(3) for image, _ in samples], dim=-1),
    "cat": lambda samples: torch.cat([image.repeat(3).view(6, -1) for image, _ in samples], 1),
    "pad": lambda samples: padded([(image.repeat(4).view(-1, 4), key) for image, key in samples], padding_value=-1),
    "pad batch first": lambda samples: padded(
        [(image.repeat(2, 1).T.long(), key) for image, key in samples], batch_first=True
    ),
    "pad whole rows": lambda samples: padded(
        [(image.repeat(4).view(-1, 4), key) for image, key in samples], batch_first=True
    ),
    "new_zeros": filled_in,
    "full": lambda samples: torch.full((300, 300), samples[0][1]),
}
NOT_STEERED = {
    "channels last": lambda samples: torch.cat(
        [image.repeat(3).view(1, 64, 256, 3).permute(0, 3, 1, 2) for image, _ in samples]
    ),
    "mixed dtypes": lambda samples: torch.cat([samples[0][0].int().repeat(12), samples[1][0].double()]),
    "needs grad": lambda samples: torch.ones(200_000, requires_grad=True),
}


@pytest.mark.skipif(torch.__version__ < "2", reason="this torch has no function modes")
@pytest.mark.parametrize("name", [*BUILDERS, *NOT_STEERED])
@pytest.mark.linux_system
@pytest.mark.slow_cases
def test_what_a_collate_fn_builds_is_steered_into_the_arena_and_is_still_torchs(name):
    build = {**BUILDERS, **NOT_STEERED}[name]

    def collate(samples):
        batch = build(samples)
        return batch, in_arena(batch.data_ptr())

    batches, steered = zip(*robust(Large(40), batch_size=4, num_workers=1, collate_fn=collate))
    assert_same(list(batches), clean_run(Large(40), batch_size=4, collate_fn=build))
    assert steered == (False, *[name in BUILDERS] * 9)


@pytest.mark.skipif(torch.__version__ < "2", reason="this torch has no function modes")
@pytest.mark.linux_system
def test_large_samples_are_steered_from_the_first_batch():
    def collate(samples):
        return in_arena(torch.stack([image for image, _ in samples]).data_ptr())

    assert list(robust(Large(32), batch_size=16, num_workers=1, collate_fn=collate)) == [True, True]


@pytest.mark.linux_system
def test_a_collate_fns_temporaries_share_blocks():
    def collate(samples):
        batch = torch.empty(0)
        for image, _ in samples:
            batch = torch.cat([batch, image.repeat(4)])
        return batch, len(mapped_blocks())

    batches, blocks = zip(*robust(Large(120), batch_size=60, num_workers=1, collate_fn=collate))
    expected = clean_run(Large(120), batch_size=60, collate_fn=lambda samples: collate(samples)[0])
    assert_same(list(batches), expected)
    assert blocks[0] < 30  # of 60 temporaries, all larger than the last


def test_a_model_in_a_collate_fn_takes_the_path_that_it_takes_with_torch():
    layer = torch.nn.TransformerEncoderLayer(128, 2, 16, batch_first=True)
    encoder, padding = torch.nn.TransformerEncoder(layer, 1).eval(), (torch.arange(128) > 99).expand(8, -1)

    def collate(samples):
        with torch.no_grad():
            return encoder(torch.stack([image.view(128, 128) for image, _ in samples]), src_key_padding_mask=padding)

    options = {"batch_size": 8, "num_workers": 1, "collate_fn": collate}
    assert_same(list(robust(Large(24), **options)), clean_run(Large(24), **options))


GROWTH = {
    "resize_": lambda tensor: tensor.resize_(600, 512),
    "resize_as_": lambda tensor: tensor.resize_as_(torch.empty(600, 512)),
    "a view": lambda tensor: tensor[1:].resize_(600, 512),
    "out": lambda tensor: torch.rand(600, 512, out=tensor.resize_(0)),
    "outs": lambda tensor: torch.sort(torch.rand(600, 512), out=(tensor.resize_(0), torch.empty(0).long())).values,
}


@pytest.mark.parametrize("name", GROWTH)
def test_a_collate_fn_may_grow_its_own_tensor(name):
    def collate(samples):
        tensor = torch.stack([image.repeat(2) for image, _ in samples]).view(512, 512)
        row = tensor.detach()[7]
        grown = GROWTH[name](tensor)
        grown[7, :9] = -1
        return grown[:500].clone(), row.clone()

    options = {"batch_size": 8, "num_workers": 1, "collate_fn": collate}
    assert_same(list(robust(Large(40), on_error="raise", **options)), clean_run(Large(40), **options))


def test_a_collate_fn_may_grow_a_tensor_that_it_kept_from_an_early_batch():
    kept = []

    def collate(samples):
        kept[:] = kept or [torch.zeros(200_000)]
        return kept[0].resize_(200_000 + samples[0][1] // 80).fill_(samples[0][1])

    batches = robust(Large(120), batch_size=8, num_workers=1, collate_fn=collate, on_error="raise")
    assert [(len(batch), batch[-1]) for batch in batches] == [(200_000 + key // 80, key) for key in range(0, 120, 8)]


def test_a_tensor_that_an_array_views_cannot_grow_as_with_torch():
    def collate(samples):
        tensor = torch.zeros(200_000)
        return tensor.numpy(), tensor.resize_(300_000).numel()

    with pytest.raises(RuntimeError, match="not resizable"):
        next(iter(robust(Large(8), batch_size=8, num_workers=1, collate_fn=collate, on_error="raise")))


def test_a_collate_fn_that_grows_a_storage_passes_on_its_retry():
    def collate(samples):
        tensor = torch.zeros(200_000)
        (tensor.untyped_storage() if torch.__version__ >= "2" else tensor.storage()).resize_(MIB)
        return tensor.fill_(samples[0][1])

    options = {"batch_size": 8, "num_workers": 1, "collate_fn": collate}
    assert_same(list(robust(Large(40), **options)), clean_run(Large(40), **options))


def test_a_steered_tensor_that_the_collate_fn_reuses_never_changes_after_delivery():
    kept = []

    def collate(samples):
        kept[:] = kept if samples[0][1] > 8 else [torch.zeros(200_000)]
        return kept[0].fill_(samples[0][1])

    batches = list(robust(Large(60), batch_size=4, num_workers=1, collate_fn=collate))
    assert [batch.unique().tolist() for batch in batches] == [[key] for key in range(0, 60, 4)]


@pytest.mark.parametrize("size", [(2 << 20) - 1, 2 << 20, (5 << 20) + 3])
@pytest.mark.linux_code
def test_sizes_around_a_huge_page(size):
    arrived = through_a_worker(lambda: np.arange(size).astype(np.uint8))
    assert np.array_equal(arrived, np.arange(size).astype(np.uint8))
    assert arrived.ctypes.data % (2 << 20) == 0


FIELDS = st.sampled_from(
    [
        *(lambda key, kind=kind: kind(key % 2) for kind in (int, float, bool, str, np.bool_, np.uint8, np.int16)),
        *(lambda key, kind=kind: kind(key) for kind in (np.int32, np.int64, np.float32, np.float64)),
        lambda key: key if key % 2 else key / 3,
        lambda key: key / 3 if key % 2 else key,
        lambda key: np.array(key, np.float32),
        lambda key: np.full((2, 3), key / 7, np.float32).T,
        lambda key: np.full(3, key, np.float32 if key % 2 else np.float64),
        lambda key: np.full(3, key, np.int16 if key % 2 else np.int64),
        lambda key: np.zeros((0, 2)),
        lambda key: np.full(5000, key),
        lambda key: torch.tensor(key),
        lambda key: torch.full((2, 1, 3), key / 7, dtype=torch.bfloat16).transpose(0, 2),
        lambda key: torch.full((9000,), key / 7),
        lambda key: b"bytes",
    ]
)


def _sequence_of(kind):
    return lambda parts: lambda key: kind([part(key) for part in parts])


SAMPLES = st.recursive(
    FIELDS,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(_sequence_of(kind)) for kind in (list, tuple, lambda x: dict(enumerate(x))))
    ),
)


@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize("workers", [0, 1])
def test_any_mixture_of_fields_is_collated_as_torch_does(workers):
    makers = []
    settings(max_examples=150)(given(SAMPLES)(lambda maker: makers.append(maker)))()
    samples = [maker(key) for maker in makers for key in range(3)]
    options = {"batch_size": 3, "num_workers": workers}
    assert_same(list(robust(samples, **options)), clean_run(samples, **options))


@pytest.mark.parametrize(
    "sample",
    [1, np.ones(2), np.array(1.5), np.ones((1, 4, 1, 1)), np.ones((2, 2, 3)).T, np.full(3, 255, np.uint8).view(bool)],
)
@pytest.mark.slow_cases
def test_with_no_workers_a_batch_has_torchs_strides_and_device_and_can_grow(sample):
    (batch,), (theirs,) = robust([sample] * 2, batch_size=2), clean_run([sample] * 2, batch_size=2)
    assert_same(batch, theirs)
    assert batch.resize_(1000).numel() == 1000
    if torch.__version__ >= "2":
        batches = iter(robust([sample] * 2, batch_size=2))
        with torch.device("meta"):
            assert next(batches).is_meta


@pytest.mark.skipif(torch.__version__ < "1.13", reason="this torch's default_collate has no rules to replace")
@pytest.mark.parametrize("kind", [int, list, np.ndarray, torch.Tensor])
def test_with_no_workers_a_rule_is_followed_whenever_the_user_sets_it(kind, monkeypatch):
    loader = robust([{int: 1, list: [2], np.ndarray: np.ones(2), torch.Tensor: torch.ones(2)}] * 4, batch_size=2)
    batches = iter(loader)
    next(batches)
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, kind, lambda batch, collate_fn_map: "theirs")
    assert next(batches)[kind] == next(iter(loader))[kind] == "theirs"


@pytest.mark.skipif(torch.__version__ < "1.13", reason="this torch's default_collate has no rules to replace")
@pytest.mark.parametrize("kind", [int, list, np.ndarray])
def test_a_rule_that_the_user_set_is_followed(kind):
    def set_rule(_):
        data._utils.collate.default_collate_fn_map[kind] = lambda batch, collate_fn_map: "theirs"

    samples = [{int: 1, list: [2], np.ndarray: np.ones(2)}] * 2
    (batch,) = robust(samples, batch_size=2, num_workers=1, worker_init_fn=set_rule)
    assert batch[kind] == "theirs"


class TaggedArray(np.ndarray):
    pass


ODD_ONES = {
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    "parameter": torch.nn.Parameter,
    "frozen parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    "requires_grad": torch.Tensor.requires_grad_,
    "wider": torch.Tensor.double,
    "narrower": torch.Tensor.short,
    "complex": lambda tensor: tensor.to(torch.complex64),
    "array": torch.Tensor.numpy,
    "wider array": lambda tensor: tensor.double().numpy(),
    "narrower array": lambda tensor: tensor.short().numpy(),
    "array subclass": lambda tensor: tensor.numpy().view(TaggedArray),
    "masked array": lambda tensor: np.ma.masked_less(tensor.numpy(), 1),
}
COLLATES = {
    "default": None,
    "calls the default": lambda samples: data.default_collate(samples),
    "stacks": lambda samples: torch.stack([torch.as_tensor(sample["x"][0]) for sample in samples]).detach(),
}


@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize("size", [70_000, 3])
@pytest.mark.parametrize(("collate", "workers"), [*((name, 1) for name in COLLATES), ("default", 0)])
@pytest.mark.slow_cases
def test_an_odd_tensor_or_array_anywhere_in_a_batch_gives_what_torch_gives(collate, workers, size):
    cases = [(usual, odd, at) for usual in (torch.clone, torch.Tensor.numpy) for odd in ODD_ONES for at in range(3)]

    class Mixtures:
        def __len__(self):
            return 3 * len(cases)

        def __getitem__(self, key):
            usual, odd, at = cases[key // 3]
            return {"x": [(ODD_ONES[odd] if key % 3 == at else usual)(torch.arange(size) % 100 / 3)]}

    def results(loader):
        batches = iter(loader)
        for _ in cases:
            try:
                yield next(batches)
            except (RuntimeError, TypeError, AttributeError) as error:
                yield type(error)
        assert not list(batches)

    options = {"batch_size": 3, "num_workers": workers, "collate_fn": COLLATES[collate]}
    ours = list(results(robust(Mixtures(), on_error="raise", **options)))
    for case, *pair in zip(cases, ours, list(results(data.DataLoader(Mixtures(), **options)))):
        assert_same(*pair, str(case))
