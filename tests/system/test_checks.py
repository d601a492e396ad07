"""The checks for wrong data: each mistake is reported, and its corrected twin is not."""

import contextlib
import http.client
import http.server
import itertools
import multiprocessing
import random
import socket
import threading

import numpy as np
import pytest
import torch
from support import Generated, Rows, Samples, assert_same, clean_run, flat, own_share, robust, warnings_in
from torch.utils import data

from robustloader import CheckFailed, LoaderError, SharedList, StatefulDataLoader

pytestmark = pytest.mark.wrong_data
both_methods = pytest.mark.parametrize("method", ["fork", "spawn"])
GENERATORS = {
    "random": (random.Random, lambda generator: generator.gauss(0, 1)),
    "numpy legacy": (np.random.RandomState, lambda generator: generator.normal()),
    "numpy": (np.random.default_rng, lambda generator: generator.normal()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda generator: torch.randn((), generator=generator).item(),
    ),
}


def findings(dataset, epochs=1, before_epoch=lambda epoch: None, method="fork", **options):
    """The message of each check that failed, by its name."""
    events = []
    options = {"batch_size": 4, "num_workers": 2, "on_event": events.append, **options}
    with robust(dataset, multiprocessing_context=method if options["num_workers"] else None, **options) as loader:
        for epoch in range(epochs):
            before_epoch(epoch)
            for _ in loader:
                pass
    found = [(event.details["check"], event.message) for event in events if event.kind == "check"]
    assert len(dict(found)) == len(found), "each is reported once for a loader"
    return dict(found)


def only(name, found):
    assert list(found) == [name]
    return found[name]


# duplicate_stream


def whole():
    return range(200)


def share():
    return own_share(range(200))


@both_methods
@pytest.mark.slow
def test_every_worker_gives_the_whole_stream(method):
    assert "get_worker_info" in only("duplicate_stream", findings(Generated(whole), method=method))
    assert not findings(Generated(share), method=method)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: range(7), {}),
        (lambda: ({"x": torch.full((3,), key), "name": str(key)} for key in range(99)), {"batch_size": None}),
        (whole, {"stream_recovery": "raise", "batch_size": 64}),
        (whole, {"persistent_workers": True, "num_workers": 3}),
    ],
)
def test_duplicates_in_other_forms(make, options):
    only("duplicate_stream", findings(Generated(make), 2, **options))


@pytest.mark.parametrize(
    "make",
    [
        lambda: [0] * 100,
        lambda: own_share(key // 2 % 3 for key in range(200)),
        lambda: (random.random() for _ in range(100)),
        lambda: ["header"] * 3 + own_share(map(str, range(200))),
        lambda: ((key, data.get_worker_info().id) for key in range(100)),
    ],
    ids=["constant", "labels", "random", "same start", "tagged"],
)
@pytest.mark.slow_cases
def test_streams_that_only_look_alike(make):
    assert not findings(Generated(make), 2)


def test_the_three_settings(caplog):
    expected = clean_run(Generated(whole), batch_size=4, num_workers=2)
    assert_same(list(robust(Generated(whole), batch_size=4, num_workers=2, checks=None)), expected)
    assert not warnings_in(caplog)
    assert_same(list(robust(Generated(whole), batch_size=4, num_workers=2)), expected)
    assert len(warnings_in(caplog)) == 1
    loader = robust(Generated(whole), batch_size=4, num_workers=2, checks="raise")
    for _ in range(2):  # a script that catches the error gets it again
        with pytest.raises(CheckFailed, match="duplicate_stream") as raised:
            list(loader)
    assert isinstance(raised.value, LoaderError) and not loader.health.worker_pids
    with pytest.raises(ValueError, match="checks"):
        robust([], checks=True)


# cloned_generator


class Jitter:
    def __init__(self, kind):
        self.kind = kind
        self.seed(0)

    def seed(self, seed):
        self.noise = GENERATORS[self.kind][0](seed % 2**32)

    def __call__(self):
        return GENERATORS[self.kind][1](self.noise)


class Augmented(data.Dataset):
    def __init__(self, kind="numpy", length=64, before=None):
        self.steps, self.length, self.before = {"train": [Jitter(kind)]}, length, before

    @property
    def jitter(self):
        return self.steps["train"][0]

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        if self.before:
            self.before(self, key)
        return key, self.jitter()


def seed_worker(worker):
    data.get_worker_info().dataset.jitter.seed(torch.initial_seed())


@pytest.mark.parametrize(("kind", "method"), [*((kind, "fork") for kind in GENERATORS), ("numpy", "spawn")])
@pytest.mark.slow
def test_workers_hold_copies_of_one_generator(kind, method):
    message = only("cloned_generator", findings(Augmented(kind), method=method))
    assert "dataset.steps['train'][0].noise" in message and "worker_init_fn" in message
    assert not findings(Augmented(kind), 2 if method == "fork" else 1, method=method, worker_init_fn=seed_worker)


def test_clones_that_are_not_drawn_from_in_every_batch():
    rng = np.random.default_rng(0)
    only("cloned_generator", findings(Rows(64, lambda key: torch.rand(()) + (key // 8 % 2 and rng.random()))))


def test_clones_that_draw_at_different_rates():
    def draw_some(dataset, key):
        for _ in range(key % 7):
            dataset.jitter()

    only("cloned_generator", findings(Augmented(before=draw_some), shuffle=True))


def test_each_epoch_starts_from_the_same_copy():
    def by_id(worker):
        data.get_worker_info().dataset.jitter.seed(worker)

    assert "epoch before" in only("cloned_generator", findings(Augmented(), 2, num_workers=1))
    assert "epoch before" in only("cloned_generator", findings(Augmented(), 2, worker_init_fn=by_id))
    assert not findings(Augmented(), 3, worker_init_fn=by_id, persistent_workers=True)
    assert not findings(Augmented(), 3, num_workers=0)


def test_generators_in_a_closure_and_a_collate_fn():
    noise = random.Random(0)
    assert "noise" in only("cloned_generator", findings(Rows(64, lambda key: noise.random())))
    mix = lambda samples: (samples, noise.random())  # noqa: E731
    assert "collate_fn" in only("cloned_generator", findings(range(64), collate_fn=mix))


class ShuffledAlike(data.IterableDataset):
    def __init__(self):
        self.order = random.Random(0)

    def __iter__(self):
        return iter(own_share(self.order.sample(range(200), 200)))


@pytest.mark.slow
def test_generators_that_are_used_rightly():
    unused = Samples(64)
    unused.split = np.random.default_rng(0)
    assert not findings(unused, 2)
    assert not findings(ShuffledAlike(), 2)
    for kind in GENERATORS:
        assert not findings(Augmented(kind, before=lambda dataset, key: dataset.jitter.seed(key)), 2)


class Buffered(data.IterableDataset):
    """Draws for each item, before the split if it has a seed."""

    def __init__(self, seed):
        self.order, self.seed = random.Random(0), seed

    def __iter__(self):
        info, items = data.get_worker_info(), list(range(200))
        if self.seed is None:
            return ((item, self.order.random()) for item in own_share(items))
        self.order.seed(self.seed)
        shuffled = (items.pop(self.order.randrange(len(items))) for _ in range(200))
        return itertools.islice(shuffled, info.id, None, info.num_workers)


def test_a_stream_may_seed_its_workers_alike():
    only("cloned_generator", findings(Buffered(None)))
    dataset = Buffered(0)
    assert not findings(dataset, 2, lambda epoch: setattr(dataset, "seed", epoch + 1))


def test_a_peek_is_not_an_epoch():
    events = []
    loader = robust(Augmented(), batch_size=4, num_workers=1, on_event=events.append)
    list(itertools.islice(loader, 6))
    list(loader)
    assert not events


# stale_dataset


class Curriculum(data.Dataset):
    def __init__(self, shared=None):
        self.epoch, self.shared = 0, shared
        self.transform = Jitter("numpy")
        self.transform.size = 32
        self.weights = np.zeros(4)
        self.paths = ["a", "b"]
        self._cache, self.seen = None, 0

    def __len__(self):
        return 16

    def __getitem__(self, key):
        self._cache = self._cache or {}
        self.seen += 1
        return self.epoch if self.shared is None else self.shared.value


@both_methods
@pytest.mark.slow
def test_persistent_workers_miss_a_change(method):
    dataset = Curriculum()
    found = findings(dataset, 3, lambda epoch: setattr(dataset, "epoch", epoch), method, persistent_workers=True)
    assert "dataset.epoch has changed from 0 to 1" in only("stale_dataset", found)
    dataset = Curriculum(multiprocessing.get_context(method).Value("i"))
    assert not findings(dataset, 3, lambda n: setattr(dataset.shared, "value", n), method, persistent_workers=True)


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("dataset.dataset.transform.size", lambda dataset, epoch: setattr(dataset.transform, "size", epoch)),
        ("dataset.dataset.weights", lambda dataset, epoch: dataset.weights.fill(epoch)),
        ("dataset.dataset.paths", lambda dataset, epoch: dataset.paths.append("c")),
    ],
)
def test_changes_further_in(path, change):
    dataset = Curriculum()
    arguments = data.Subset(dataset, range(8)), 2, lambda epoch: change(dataset, epoch)
    assert path in only("stale_dataset", findings(*arguments, persistent_workers=True))
    assert not findings(*arguments)


def test_an_attribute_that_is_first_set_after_an_epoch():
    dataset = Curriculum()
    found = findings(dataset, 2, lambda epoch: epoch and setattr(dataset, "phase", epoch), persistent_workers=True)
    assert "dataset.phase has changed from unset to 1" in only("stale_dataset", found)


def test_a_list_that_the_trainer_fills_is_a_cache():
    dataset = Curriculum()
    dataset.shards = [None] * 4
    assert not findings(dataset, 3, lambda epoch: dataset.shards.__setitem__(epoch, "open"), persistent_workers=True)


@pytest.mark.skipif(not hasattr(torch, "bits8"), reason="older versions lack these tensors")
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_attributes_that_cannot_be_read():
    class Unready(random.Random):
        def __init__(self):
            pass

    dataset = Curriculum()
    dataset.odd = [torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), Unready(), type("Odd", (), {1: 2})()]
    dataset.bits = torch.zeros(4, dtype=torch.uint8).view(torch.bits8)
    assert not findings(dataset, 2, persistent_workers=True)


def test_changes_that_the_workers_have_too():
    dataset = Curriculum()
    dataset.weights = torch.zeros(4).share_memory_()

    def look_and_change(epoch):
        dataset.weights.fill_(epoch)
        if epoch:
            dataset[0]  # fills the trainer's own cache, and moves its counter

    assert not findings(dataset, 3, look_and_change, persistent_workers=True)


def test_closing_the_loader_passes_a_change_on():
    dataset = Curriculum()
    with robust(dataset, batch_size=16, num_workers=1, persistent_workers=True, checks="raise") as loader:
        for dataset.epoch in range(3):
            loader.close()
            assert flat(loader) == [dataset.epoch] * 16


# repeated_order


def distributed(**options):
    return data.DistributedSampler(range(200), num_replicas=2, rank=0, **options)


@pytest.mark.parametrize(("method", "count"), [("fork", 0), ("fork", 2), ("spawn", 2)])
@pytest.mark.slow
def test_set_epoch_is_forgotten(method, count):
    options = {"method": method, "num_workers": count, "persistent_workers": count > 0, "sampler": distributed()}
    assert "set_epoch" in only("repeated_order", findings(range(200), 3, **options))
    assert not findings(range(200), 3, options["sampler"].set_epoch, **options)


def test_orders_that_are_meant_to_repeat():
    assert not findings(range(200), 3, sampler=distributed(shuffle=False), num_workers=0)
    assert not findings(range(200), 3, sampler=random.sample(range(200), 200), num_workers=0)
    loader = StatefulDataLoader(range(200), 4, sampler=distributed(), checks="raise")
    state = loader.state_dict()
    next(iter(loader))
    first = flat(loader)
    loader.load_state_dict(state)
    assert flat(loader) == first


def test_a_forgotten_epoch_behind_a_batch_sampler():
    batches = data.BatchSampler(distributed(), 8, False)
    only("repeated_order", findings(range(200), 2, batch_size=1, batch_sampler=batches, num_workers=0))


# shared_connection


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.path) - 1))
        self.end_headers()
        self.wfile.write(self.path[1:].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def port():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.handle_error = lambda *_: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server.server_port
        server.shutdown()
        thread.join()


class Remote(data.Dataset):
    def __init__(self, port):
        self.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
        self[0]

    def __len__(self):
        return 16

    def __getitem__(self, key):
        self.connection.request("GET", f"/{key}")
        return int(self.connection.getresponse().read())


@both_methods
@pytest.mark.slow
def test_workers_share_a_keep_alive_connection(method, port):
    dataset = Remote(port)
    message = f"connection to 127.0.0.1:{port} .*dataset.connection.sock.*shared_connection"
    with contextlib.closing(dataset.connection), pytest.raises(CheckFailed, match=message):
        findings(dataset, method=method, checks="raise")
    assert not findings(dataset, method=method)  # closed, so each worker connects for itself


@pytest.mark.extras
def test_workers_share_a_requests_session(port):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        dataset = Rows(16, lambda key: int(session.get(f"http://127.0.0.1:{port}/{key}", timeout=2).text))
        assert not findings(dataset)
        dataset[0]
        with pytest.raises(CheckFailed, match="shared_connection"):
            findings(dataset, checks="raise")


def test_workers_share_a_writable_file(tmp_path):
    dataset = Rows(16, lambda key: (dataset.file.seek(key), dataset.file.read(1))[0])
    (tmp_path / "cache").write_bytes(bytes(16))
    with open(tmp_path / "cache", "r+b") as dataset.file:
        assert "dataset.file" in only("shared_connection", findings(dataset))
    with open(tmp_path / "cache", "rb") as dataset.file:
        assert not findings(dataset)
    logged = Rows(16, lambda key: logged.file.write(f"{key}\n"))
    with open(tmp_path / "log", "a", buffering=1) as logged.file:
        assert not findings(logged)


def test_sockets_and_files_that_workers_leave_alone_or_only_log_to(tmp_path, port):
    dataset = Rows(16, lambda key: key)
    dataset.remote = Remote(port)
    with contextlib.closing(dataset.remote.connection), open(tmp_path / "log", "w") as dataset.log:
        assert not findings(dataset)
    with socket.socket(type=socket.SOCK_DGRAM) as metrics:
        metrics.bind(("127.0.0.1", 0))
        metrics.connect(metrics.getsockname())
        assert not findings(Rows(16, lambda key: metrics.send(b"loaded")))


# copy_on_read


class Annotations(data.Dataset):
    def __init__(self, keep):
        self.classes = list(map(str, range(1000)))
        self.rows = keep({"path": f"{key:0900}.jpg", "label": [key]} for key in range(150_000))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, key):
        return len(self.rows[key]["path"]) + self.rows[key]["label"][0]


@both_methods
@pytest.mark.slow
def test_workers_copy_a_list_by_reading_it(method):
    options = {"method": method, "batch_size": 1000, "shuffle": True, "num_workers": 3, "memory_budget": "2G"}
    found = findings(Annotations(list), **options)
    if method == "fork":
        message = only("copy_on_read", found)
        assert "dataset.rows, with 150,000 items" in message and "SharedList" in message
    else:  # they inherit nothing
        assert not found
    assert not findings(Annotations(SharedList), **options)


def test_growth_that_is_not_copying():
    dataset, kept = Annotations(list), []

    def load(key):
        kept.append(np.ones(4 << 20, np.uint8))
        return len(dataset)

    assert not findings(Rows(80, load), memory_budget="2G")


# All of them


class Watchful:
    """Fails the test if any of its code runs."""

    def __getattribute__(self, name):
        pytest.fail(f"{name} was read")

    def refuse(self, *_):
        pytest.fail("a method was called")

    __len__ = __iter__ = __eq__ = __hash__ = __repr__ = __bool__ = refuse
    lazy = property(refuse)


class WatchfulList(list):
    __len__ = __iter__ = __getitem__ = __eq__ = __repr__ = Watchful.refuse


class WatchfulDict(dict):
    __len__ = __iter__ = __getitem__ = items = values = __repr__ = Watchful.refuse


@pytest.mark.extras
@pytest.mark.slow
def test_shuffled_streams_of_datasets_and_webdataset(program):
    source = """
        import datasets, webdataset
        from test_checks import findings

        table = datasets.Dataset.from_dict({"x": list(range(400))})
        for shard in range(4):
            with webdataset.TarWriter(f"{shard}.tar") as tar:
                for key in range(shard, 400, 4):
                    tar.write({"__key__": str(key), "cls": key})
        for persistent in (False, True):
            options = {"persistent_workers": persistent, "checks": "raise"}
            findings(table.shuffle(0).with_format("torch"), 3, shuffle=True, **options)
            halves = [table.shard(2, half).to_iterable_dataset(4) for half in range(2)]
            for stream in (table.to_iterable_dataset(4), datasets.interleave_datasets(halves, [0.5, 0.5], seed=0)):
                stream = stream.shuffle(seed=0, buffer_size=20)
                findings(stream, 3, stream.set_epoch, **options)
            shards = webdataset.WebDataset("{0..3}.tar", shardshuffle=4, seed=0)
            findings(shards.shuffle(20).decode().to_tuple("cls"), 3, **options)
    """
    job = program(source)
    assert job.finish() == 0, job.err


def test_no_code_of_the_users_is_run(workers):
    dataset = Augmented()
    dataset.parts = Watchful(), WatchfulList([Watchful()] * 100), WatchfulDict(a=Watchful())
    dataset.one, dataset.many, dataset.named = dataset.parts

    def change(epoch):
        dataset.epoch = epoch

    found = findings(dataset, 2, change, num_workers=workers, persistent_workers=workers > 0)
    assert set(found) == ({"cloned_generator", "stale_dataset"} if workers else set())
