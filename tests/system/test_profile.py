"""`robustloader profile`, `run --profile`, and what `report` says of speed."""

import http.server
import os
import threading
import time

import pytest
from commands import Forked, assert_usage_error, command
from support import Rows
from test_report import browser  # noqa: F401

from robustloader import DataLoader

DATA = """
import ctypes, io, os, time, urllib.request
import numpy as np, torch

class Photos:
    def __init__(self):
        from PIL import Image
        self.open, self.file = Image.open, io.BytesIO()
        Image.fromarray(np.random.randint(0, 255, (600, 800, 3), np.uint8)).save(self.file, "JPEG")

    def __len__(self):
        return 48

    def __getitem__(self, key):
        if key == 5:
            ctypes.string_at(0)
        image = self.open(io.BytesIO(self.file.getvalue() if key != 3 else b""))
        pixels = np.asarray(image)
        return torch.tensor(pixels[:8, :8])

def photos():
    return torch.utils.data.DataLoader(Photos(), 4, num_workers=1)

opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

def fetch(key):
    reply = opener.open(f"http://127.0.0.1:{os.environ['PORT']}/{key}")  # <b>$slow$</b>
    return reply.read()

class Remote:
    def __len__(self):
        return 10000

    def __getitem__(self, key):
        return len(fetch(key))

def ticks():
    for number in range(100):
        time.sleep(0.002)
        yield number

class ReadOnce(torch.utils.data.IterableDataset):
    lines = iter(range(40))
    __iter__ = lambda self: self.lines

def few():
    return torch.utils.data.DataLoader(Sleepy(), 2)

class Sleepy:
    __len__ = lambda self: 6
    __getitem__ = lambda self, key: time.sleep(0.02) or key

class Broken(Remote):
    def __getitem__(self, key):
        raise KeyError("no such column")

empty = []
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my_data.py").write_text(DATA)
    return tmp_path


@pytest.fixture
def slow_server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.03)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):  # a trial's workers end in mid-request
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("PORT", str(server.server_port))
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield
        server.shutdown()
        thread.join()


def profile(folder, name, *flags):
    return command("profile", f"my_data.py:{name}", "--duration", 2, *flags, cwd=folder)


@pytest.mark.extras
@pytest.mark.slow
def test_the_line_that_decodes_is_named_past_bad_samples(folder):
    done = profile(folder, "photos", "--json")
    result = done.json
    line = result["lines"][0]
    assert (done.status, line["code"], line["inside"]) == (0, "pixels = np.asarray(image)", "ImagingDecoder.decode")
    assert DATA.splitlines()[line["line"] - 1].strip() == line["code"] and line["share"] > 0.5
    assert result["bad_samples"] == 2 and result["settings"][0]["is_current"]
    assert result["best"] in [each["arguments"] for each in result["settings"]]


@pytest.mark.extras
@pytest.mark.slow
def test_the_line_that_waits_for_a_server_is_named(folder, slow_server, browser):  # noqa: F811
    done = profile(folder, "Remote", "--html", "page.html")
    first_line = done.out.splitlines()[3]
    assert done.status == 0 and "fetch (my_data.py:" in first_line and "opener.open" in done.out.splitlines()[4]
    _, cpu, waiting = (int(share.rstrip("%")) for share in first_line.split()[:3])
    assert waiting > 50 > cpu
    options = eval(f"dict({done.out.splitlines()[-1]})")
    assert options.get("autotune") or options["num_workers"] > 1
    browser.get((folder / "page.html").as_uri())
    assert "<b>$slow$</b>" in browser.find_element("id", "code").text and not browser.get_log("browser")
    for name, words in (("lines", "waiting"), ("settings", "num_workers=0")):
        picture = browser.find_element("css selector", f"#{name} svg")
        assert picture.size["height"] > 50 and words in picture.text


@pytest.mark.slow
def test_a_generator_function(folder):
    result = profile(folder, "ticks", "--json", "--duration", 6).json
    assert result["is_unsplit_stream"] and result["best"] in ("num_workers=0", "num_workers=1")
    assert result["lines"][0]["code"] == "time.sleep(0.002)" and "autotune" not in str(result["settings"])


def test_no_more_workers_are_tried_than_an_epoch_has_batches(folder):
    tried = [eval(f"dict({each['arguments']})") for each in profile(folder, "few", "--json").json["settings"]]
    assert max(each["num_workers"] for each in tried if "autotune" not in each) == 3


def test_a_slow_clock_brings_no_advice_about_flags_that_profile_lacks(folder, monkeypatch):
    monkeypatch.setattr("pyinstrument.stack_sampler.timing_overhead", lambda: {"walltime": 5e-6})
    assert_usage_error(profile(folder, "empty"), "gives no batch")


def test_a_stream_that_can_be_read_only_once_is_not_called_empty(folder):
    done = profile(folder, "ReadOnce")
    assert done.status == 2 and "none when it was read again" in done.err.splitlines()[-1]


@pytest.mark.slow
def test_wrong_targets(folder):
    assert_usage_error(profile(folder, "Missing"), "has no 'Missing'")
    assert_usage_error(profile(folder, "empty"), "gives no batch")
    assert_usage_error(profile(folder, "fetch"), "calling my_data.py:fetch raised TypeError")
    assert_usage_error(command("profile", "my_data.py", cwd=folder), "expected module:name")
    assert_usage_error(profile(folder, "Remote", "--html", "my_data.py"), "would write over")
    done = profile(folder, "Broken")
    assert done.status == 2 and "raised KeyError: 'no such column'" in done.err.splitlines()[-1]


@pytest.mark.slow
def test_run_prints_each_loaders_diagnosis_at_exit(program):
    source = """
        import time, torch

        class Slow:
            __len__ = lambda self: 40
            __getitem__ = lambda self, key: time.sleep(0.02) or key

        for dataset in (Slow(), range(4)):
            list(torch.utils.data.DataLoader(dataset, 4))
    """
    job = program(source, launcher=("-m", "robustloader", "run", "--profile"))
    assert job.finish() == 0 and job.err.count("The trainer waits for data") == 2
    assert "rank 0, Slow:" in job.err and "waiting, not computing" in job.err


def log_of(folder, rank, latency):
    def train():
        os.environ["RANK"] = str(rank)
        for _ in DataLoader(Rows(20, lambda key: time.sleep(latency) or key), log_dir=folder):
            time.sleep(0.2 - latency)

    return Forked(train)


@pytest.mark.extras
@pytest.mark.slow
def test_the_report_names_the_rank_that_the_others_wait_for(tmp_path, browser):  # noqa: F811
    for each in [log_of(tmp_path, rank, 0.18 * (rank == 1)) for rank in range(3)]:
        each.finish()
    done = command("report", tmp_path, "--html", tmp_path / "page.html")
    opening = done.out.splitlines()[:3]
    assert opening[0].startswith("The run finished.") and opening[2].startswith("The other ranks wait for rank 1")
    account = command("report", tmp_path, "--json").json
    assert [each["bottleneck"] for each in account["slowness"]] == ["trainer", "io", "trainer"]
    browser.get((tmp_path / "page.html").as_uri())
    assert "wait for rank 1" in browser.find_element("id", "slow").text and not browser.get_log("browser")
    assert all(f"rank {rank}" in browser.find_element("css selector", "#speed svg").text for rank in range(3))


def test_ctrl_c_is_not_called_a_failure(tmp_path, program):
    source = """
        import signal, sys, robustloader
        for batch in robustloader.DataLoader(range(8), log_dir=sys.argv[1]):
            signal.raise_signal(signal.SIGINT)
    """
    assert program(source, tmp_path / "logs", fresh=True).finish() != 0
    done = command("report", tmp_path / "logs")
    assert done.out.startswith("The run was stopped with Ctrl-C.") and "fail" not in done.out
    assert command("report", tmp_path / "logs", "--json").json["outcome"] == "interrupted"
