"""Real Hugging Face streams over parquet: interleaved, shuffled, tokenized and packed."""

import contextlib
import http.server
import io
import itertools
import multiprocessing
import os
import threading
import time

import pytest
import torch
from support import is_gone, kill, seed_all, wait_until
from torch.utils import data

from robustloader import StatefulDataLoader, StreamBroken

pytestmark = [pytest.mark.extras, pytest.mark.usefixtures("forking")]

SHARDS, ROWS, BUFFER = 12, 100, 20
DOCUMENTS = 2 * SHARDS * ROWS


@pytest.fixture
def datasets(monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)  # 5 s for each source
    return module


@pytest.fixture
def folder(tmp_path, datasets):
    import pyarrow
    import pyarrow.parquet

    for number in range(2 * SHARDS):
        keys = range(1 + ROWS * number, 1 + ROWS * (number + 1))
        table = pyarrow.table({"text": [f"{key} " + "word " * (key % 7) for key in keys]})
        pyarrow.parquet.write_table(table, tmp_path / f"{number}.parquet", row_group_size=25)
    return tmp_path


def tokenize(row):
    """A document's first token is its number, and the others are 0."""
    return {"tokens": [int(word) if word.isdigit() else 0 for word in row["text"].split()]}


class Packed(data.IterableDataset):
    def __init__(self, documents):
        self.documents, self.tokens = documents, []

    def __iter__(self):
        for document in self.documents:
            self.tokens += document["tokens"]
            while len(self.tokens) >= 16:
                row, self.tokens = self.tokens[:16], self.tokens[16:]
                yield torch.tensor(row)

    def state_dict(self):
        return {"documents": self.documents.state_dict(), "tokens": list(self.tokens)}

    def load_state_dict(self, state):
        self.documents.load_state_dict(state["documents"])
        self.tokens = list(state["tokens"])


def pipeline(datasets, place, cache, on_row=lambda: None):
    sources = [
        datasets.load_dataset(
            "parquet",
            data_files=[f"{place}/{number}.parquet" for number in range(first, first + SHARDS)],
            split="train",
            streaming=True,
            cache_dir=str(cache / "cache"),
        )
        for first in (0, SHARDS)
    ]
    shuffled = datasets.interleave_datasets(sources).shuffle(seed=1, buffer_size=BUFFER)
    return Packed(shuffled.map(lambda row: on_row() or tokenize(row), remove_columns=["text"]))


def loader_of(stream, workers=2, **options):
    seed_all()
    return StatefulDataLoader(stream, 4, num_workers=workers, **options)


def documents_in(batches):
    return [token for batch in batches for token in batch.flatten().tolist() if token]


def kill_a_worker(loader):
    kill(pid := loader.health.worker_pids[0])
    wait_until(lambda: is_gone(pid))


def through(loader, step, fault):
    for index, batch in enumerate(loader):
        yield batch
        if index == step:
            fault()


def saved(loader):
    torch.save(loader.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assert_lost_about_a_buffer(documents, clean, recoveries):
    assert recoveries and len(documents) == len(set(documents))
    assert len(clean) - len(set(documents)) <= recoveries * 2 * BUFFER + 8  # and a packer's row


@pytest.mark.parametrize("step", [3, 90])
@pytest.mark.slow
def test_a_kill_is_exact_and_later_epochs_are_whole(step, datasets, folder):
    with loader_of(pipeline(datasets, folder, folder), persistent_workers=True) as loader:
        clean = [documents_in(loader) for _ in range(3)]
    assert len(clean[0]) > 0.98 * DOCUMENTS
    with loader_of(pipeline(datasets, folder, folder), persistent_workers=True) as loader:
        killed = [documents_in(through(loader, step, lambda: kill_a_worker(loader))) for _ in range(2)]
        assert [*killed, documents_in(loader)] == clean
        assert loader.health.restarts == 2 and not loader.health.as_dict()["inexact_recoveries"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_resume_is_exact(workers, datasets, folder):
    first, second = (loader_of(pipeline(datasets, folder, folder), workers) for _ in range(2))
    batches = iter(first)
    list(itertools.islice(batches, 90))
    second.load_state_dict(saved(first))
    assert documents_in(second) == documents_in(batches)
    assert len(documents_in(second)) > 0.98 * DOCUMENTS


@pytest.mark.parametrize("fault", ["kill", "resume"])
@pytest.mark.slow
def test_past_an_affordable_replay_about_a_buffer_is_lost(fault, datasets, folder, caplog):
    def slow():
        return loader_of(pipeline(datasets, folder, folder, lambda: time.sleep(0.002)), recovery_timeout=1)

    clean, loader = documents_in(loader_of(pipeline(datasets, folder, folder))), slow()
    if fault == "kill":
        documents = documents_in(through(loader, 100, lambda: kill_a_worker(loader)))
    else:
        documents = documents_in(itertools.islice(batches := iter(loader), 100))
        state, loader = saved(loader), slow()
        del batches
        loader.load_state_dict(state)
        documents += documents_in(loader)
    assert_lost_about_a_buffer(documents, clean, loader.health.as_dict()["inexact_recoveries"])
    assert "buffers held are lost" in caplog.text
    assert len(documents_in(loader)) > 0.98 * DOCUMENTS


@pytest.mark.slow
def test_recycling_for_a_leak(datasets, folder):
    leaked = []
    clean = documents_in(loader_of(pipeline(datasets, folder, folder), 1))
    stream = pipeline(datasets, folder, folder, lambda: leaked.append(os.urandom(200_000)))
    loader = loader_of(stream, 1, memory_budget="300MB", on_event=(events := []).append)
    documents = documents_in(loader)
    assert [event for event in events if event.kind == "recycle"]
    assert_lost_about_a_buffer(documents, clean, loader.health.as_dict()["inexact_recoveries"])


@pytest.mark.slow
def test_recycling_is_exact_if_a_replay_does_not_leak(datasets, folder):
    def leaky(rows):
        leaked.append(os.urandom(2_000_000))
        return torch.stack(rows)

    leaked, stream = [], pipeline(datasets, folder, folder)
    loader = loader_of(stream, 1, collate_fn=leaky, memory_budget="200MB", on_event=(events := []).append)
    assert documents_in(loader) == documents_in(loader_of(stream, 1))
    assert [event for event in events if event.kind == "recycle"]


SHUFFLED = {
    "alone": lambda shuffle, mix, one, _: shuffle(one),
    "mixed": lambda shuffle, mix, *both: shuffle(mix(both)).map(tokenize),
    "in batches": lambda shuffle, mix, one, _: shuffle(one).map(dict, batched=True, batch_size=7),
    "then mixed": lambda shuffle, mix, *both: mix(list(map(shuffle, both))).filter(bool),
    "after a map": lambda shuffle, mix, one, _: shuffle(one.map(tokenize)).map(dict),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHUFFLED)
def test_going_on_from_a_shuffled_state_repeats_nothing(shape, datasets, folder, workers):
    def make():
        files = [[f"{folder}/{number}.parquet" for number in range(first, first + 4)] for first in (0, 4)]
        options = {"split": "train", "streaming": True, "cache_dir": str(folder / "cache")}
        sources = [datasets.load_dataset("parquet", data_files=each, **options) for each in files]
        mix = lambda parts: datasets.interleave_datasets(list(parts))  # noqa: E731
        stream = SHUFFLED[shape](lambda each: each.shuffle(seed=1, buffer_size=BUFFER), mix, *sources)
        return loader_of(stream.select_columns(["text"]), workers, recovery_timeout=0)

    def texts(batches):
        return [text for batch in batches for text in batch["text"]]

    whole = len(texts(make()))
    for step in (11, 24, 38, 57):
        first, second = make(), make()
        before = texts(itertools.islice(batches := iter(first), step))
        second.load_state_dict(saved(first))
        del batches
        both = before + texts(second)
        assert whole - 5 * BUFFER * max(1, workers) <= len(both) == len(set(both))


def test_a_bad_shard_raises(datasets, folder):
    stream = pipeline(datasets, folder, folder)
    (folder / "5.parquet").write_bytes((folder / "5.parquet").read_bytes()[:500])
    with pytest.raises((StreamBroken, ValueError), match="Parquet magic bytes"):
        list(loader_of(stream, 1))


@contextlib.contextmanager
def serving(folder, trouble):
    """While `trouble` holds a name, requests meet it. A drop or a silence comes once."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = (folder / self.path[1:]).read_bytes()
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            part = body[int(first) : int(last or len(body)) + 1]
            self.send_response(503 if "503" in trouble else 206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            return part

        def do_GET(self):
            part, once = self.do_HEAD(), trouble & {"drop", "silence"}
            trouble.difference_update(once)
            with contextlib.suppress(ConnectionError):
                self.wfile.write(part[:10] if once else part)
                if "silence" in once:
                    self.rfile.read()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def read_through(fault, folder):
    """In a process of its own, since fsspec keeps a thread and its connections."""
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = datasets.config.STREAMING_READ_RETRY_INTERVAL = 0
    trouble = set()

    def strike():
        trouble.add(fault)
        threading.Timer(3, trouble.discard, ["503"]).start()

    with serving(folder, trouble) as url:
        stream = pipeline(datasets, url, folder)
        clean = documents_in(loader_of(stream, 1))
        loader = loader_of(stream, 1, prefetch_factor=1, sample_timeout=5)
        assert documents_in(through(loader, 5, strike)) == clean and len(clean) > 0.98 * DOCUMENTS
    assert not trouble and not loader.health.as_dict()["inexact_recoveries"]


@pytest.mark.parametrize("fault", ["503", "drop", "silence"])
@pytest.mark.slow
def test_a_fault_of_the_network_is_exact(fault, folder):
    process = multiprocessing.get_context("fork").Process(target=read_through, args=(fault, folder))
    process.start()
    process.join()
    assert process.exitcode == 0
    process.close()
