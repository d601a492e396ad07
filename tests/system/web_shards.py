"""Tar shards, a loopback server for them that has faults, and pipelines in the shapes that people use."""

import contextlib
import http.server
import io
import random
import socket
import tarfile
import threading
import time
from pathlib import Path

import numpy as np

SHARDS, ROWS = 8, 30
EVERY_ROW = list(range(SHARDS * ROWS))
ROW_BYTES = 3584  # two headers, and each file in blocks of 512


def write_shards(folder, shards=SHARDS, rows=ROWS, mode="w"):
    paths = [str(folder / f"{shard}.tar") for shard in range(shards)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, mode, format=tarfile.USTAR_FORMAT) as tar:
            for row in range(rows * shard, rows * shard + rows):
                for suffix, content in (("cls", str(row).encode()), ("bin", bytes(2000))):
                    member = tarfile.TarInfo(f"{row}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    return paths


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, self.path.lstrip("/")
        server.requests.append(name)
        with contextlib.suppress(OSError):  # a reader may leave early
            fault = server.faults[name].pop(0) if server.faults.get(name) else None
            if fault == "503":
                server.go_down()
            if time.monotonic() < server.down_until:
                self.send_error(503, explain=server.excuse)
            else:
                self._send((server.folder / name).read_bytes(), fault)
            self.connection.shutdown(socket.SHUT_RDWR)  # a forked worker may hold the socket too

    def _send(self, data, fault):
        self.send_response(200)
        if fault not in ("cut in a file", "cut between rows"):  # with no length, curl takes a cut for the end
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if fault is None else data[: 12 * ROW_BYTES + 2000 * (fault != "cut between rows")])
        if fault == "quiet":
            self.server.is_closing.wait()


@contextlib.contextmanager
def serving(folder):
    """`faults` has, for a shard's name, what is to become of the next requests for it."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.folder, server.requests, server.faults, server.down_until = Path(folder), [], {}, 0.0
    server.is_closing, server.excuse = threading.Event(), "busy"
    server.go_down = lambda: setattr(server, "down_until", time.monotonic() + 3)
    server.address = f"http://127.0.0.1:{server.server_port}"
    server.urls = lambda flags="-s": [
        f"pipe:curl --noproxy 127.0.0.1 {flags} {server.address}/{shard}.tar" for shard in range(SHARDS)
    ]
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.is_closing.set()
        server.shutdown()
        server.server_close()
        thread.join()


def swallow(_):
    return True


def group_quietly(files):
    sample = {}
    for file in files:
        key, _, suffix = file["fname"].partition(".")
        if sample and sample["__key__"] != key:
            yield sample
            sample = {}
        sample.update({"__key__": key, "__url__": file["__url__"], suffix: file["data"]})
    if sample:
        yield sample


def samples_quietly(shards):
    from webdataset.tariterators import tar_file_expander, url_opener

    return group_quietly(tar_file_expander(url_opener(shards, handler=swallow), handler=swallow, eof_value=None))


class EpochShuffle:
    """A stage of the user's that counts its runs."""

    def __init__(self):
        self.epoch = -1

    def __call__(self, shards):
        self.epoch += 1
        shards = list(shards)
        random.Random(self.epoch).shuffle(shards)
        yield from shards


def is_whole(sample):
    return "bin" in sample


def readme(urls, seed=None, **options):
    import webdataset as wds

    options = {"shardshuffle": SHARDS, "seed": seed, **options}
    return wds.WebDataset(urls, **options).shuffle(100, seed=seed).decode().to_tuple("cls")


def readme_batched(urls, seed=None):
    return readme(urls, seed).batched(4)


def resampled(urls, seed=None):
    return readme(urls, seed, resampled=True, shardshuffle=False).batched(4).with_epoch(25)


def open_clip(urls, seed=None, batches=30):
    import webdataset as wds

    return wds.DataPipeline(
        wds.SimpleShardList(urls),
        EpochShuffle(),
        wds.split_by_node,
        wds.split_by_worker,
        samples_quietly,
        wds.shuffle(bufsize=40, initial=10, seed=seed),
        wds.select(is_whole),
        wds.decode(handler=swallow),
        wds.rename(label="cls"),
        wds.map_dict(label=int),
        wds.to_tuple("label"),
        wds.batched(4, partial=False),
    ).with_epoch(batches)


def rows_of(items):
    """From samples, or batches of any kind."""
    return [int(row) for (rows,) in items for row in np.ravel(rows)]
