"""`robustloader report`, on the logs of real runs that ended in each way."""

import itertools
import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch
from commands import Forked, assert_usage_error, command, events_in
from old_files import EVENTS, VERSION_1
from support import GIB, MIB, Generated, Rows, Samples, fail, lay_out, segfault, wait_until

from robustloader import DataLoader

HOSTILE = "</pre></td><script>document.title='pwned'</script><img src=x>\x1b[2J\x07$\\frac$ {{7*7}}"


@pytest.fixture
def job(tmp_path):
    """Runs an epoch as a rank of its own, and gives the report."""

    def run(dataset, after_batch=lambda index: None, rank=0, **options):
        def train():
            dataset.robustloader_id = "one"
            os.environ["RANK"] = str(rank)
            loader = DataLoader(dataset, 4, log_dir=tmp_path / "logs", **{"retries": 0, **options})
            for index, _ in enumerate(loader):
                after_batch(index)

        Forked(train).finish()
        done = command("report", tmp_path / "logs", "--json")
        assert (done.status, done.err) == (0, "")
        return done.json

    return run


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_that_ended_well(job):
    assert job(Samples())["outcome"] == job(Samples(), lambda _: sys.exit())["outcome"] == "clean"
    job(Samples(40, {1: fail, 9: fail}))
    report = job(Samples(40, {2: fail, 7: segfault}), rank=3, num_workers=1)
    assert report["outcome"] == "survived" and "this sample is broken" in report["likely_cause"]
    assert re.match(
        r"The run finished. 3 samples \(1-2, 9\) of Samples-\w+ could not be loaded", report["likely_cause"]
    )
    assert "robustloader scan" in report["advice"]
    assert [(each["title"], each["count"], each["ranks"]) for each in report["incidents"][:3]] == [
        ("worker died (crash)", 4, [3]),
        ("bad sample (error)", 3, [0, 3]),
        ("bad sample (crash)", 1, [3]),
    ]


@pytest.mark.parametrize(
    ("dataset", "options", "cause", "advice"),
    [
        (Samples(40, {1: fail, 9: fail}), {"max_bad": 1}, "TooManyBadSamples", "raise max_bad"),
        (Samples(40, {9: fail}), {"on_error": "raise"}, "sample 9", "Fix the error"),
        (Samples(40, always=segfault), {"num_workers": 1}, "WorkerDied", "spawn"),
        (Samples(40, {9: signal.pause}), {"num_workers": 1, "timeout": 1}, "timed out", "timeout"),
    ],
)
@pytest.mark.slow_cases
def test_a_loaders_failure_is_named_with_what_to_do(job, dataset, options, cause, advice):
    report = job(dataset, **options)
    assert report["outcome"] == "failed" and cause in report["likely_cause"] and advice in report["advice"]
    assert job(Samples())["likely_cause"] == report["likely_cause"] + " 1 later run did not fail."


def test_failed_checks_come_first(job, tmp_path):
    for rank in (0, 1):
        report = job(Generated(lambda: range(99)), rank=rank, num_workers=2)
    assert [(each["check"], each["ranks"]) for each in report["findings"]] == [("duplicate_stream", [0, 1])]
    assert report["outcome"] != "clean" and "failed 1 check" in report["likely_cause"] and not report["incidents"]
    opening, finding = command("report", tmp_path / "logs").out.split("\n\n")[:2]
    assert opening.startswith("The run finished. Its pipeline failed 1 check for wrong data: duplicate_stream.")
    assert "failed the check duplicate_stream on ranks 0-1" in finding and "get_worker_info" in finding
    report = job(Generated(lambda: range(99)), num_workers=2, checks="raise")
    assert report["outcome"] == "failed" and "failed check" in report["advice"]


def test_a_killed_trainer_and_whether_memory_ran_out(job, tmp_path, monkeypatch):
    report = job(Samples(), die, num_workers=1)
    assert report["outcome"] == "killed" and "was working until then" in report["likely_cause"]
    host = {"proc/meminfo": f"MemTotal: {16 * GIB >> 10} kB\nMemAvailable: {90 * MIB >> 10} kB"}
    monkeypatch.setattr("robustloader._processes.memory.watch.SYSTEM_ROOT", str(lay_out(tmp_path / "root", host)))

    def until_measured():
        wait_until(lambda: any(each["details"].get("memory_room") for each in events_in(tmp_path / "logs")))
        os.kill(os.getsid(0), signal.SIGKILL)

    report = job(Samples(40, {9: until_measured}), num_workers=1, multiprocessing_context="fork")
    assert "90 MiB of 16 GiB was left" in report["likely_cause"] and "memory_budget" in report["advice"]


def test_a_run_that_is_still_going_was_not_killed(tmp_path):
    batches = iter(DataLoader(Samples(), log_dir=tmp_path))
    assert command("report", tmp_path, "--json").json["outcome"] == "running"
    assert len(list(batches)) == 40


def test_the_first_rank_to_fail_is_blamed_and_not_those_that_followed(tmp_path):
    def rank(number):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=number, world_size=2)
        list(DataLoader(Samples(40, {9: fail} if number else {}), max_bad=0, lockstep=True, log_dir=tmp_path))

    assert [each.finish().status for each in [Forked(lambda: rank(0)), Forked(lambda: rank(1))]] == [1, 1]
    cause, advice = command("report", tmp_path).out.splitlines()[:2]
    assert cause.startswith("Likely cause: Rank 1 failed in its loader") and advice.startswith("What to do: Repair")


@pytest.mark.parametrize("call", ["train()", "torch.multiprocessing.start_processes(train, start_method='fork')"])
def test_an_error_outside_the_loader(program, tmp_path, call):
    source = f"""
        import robustloader, torch
        def train(*_):
            for batch in robustloader.DataLoader([1], log_dir={str(tmp_path)!r}):
                raise MemoryError("in the model")
        {call}
    """
    assert program(source).finish() == 1
    cause = command("report", tmp_path, "--json").json["likely_cause"]
    assert "from outside its loaders" in cause and "MemoryError: in the model" in cause


def test_damage_is_named_and_the_rest_is_reported(tmp_path):
    logs = shutil.copytree(VERSION_1, tmp_path / "journaux é")
    whole = command("report", logs).out
    (logs / EVENTS.name).write_bytes(b"oops\n" + EVENTS.read_bytes())
    done = command("report", logs)
    assert (done.status, done.out) == (0, whole) and f"{logs / EVENTS.name}:1: the line is not JSON" in done.err
    (tmp_path / "newer.jsonl").write_text(json.dumps({"format": "robustloader.events", "version": 9}))
    assert_usage_error(command("report", tmp_path), "newer.jsonl:1: it has format version 9")


def test_only_the_page_needs_more_packages(tmp_path):
    def without_them(*flags):
        sys.modules.update(jinja2=None, matplotlib=None)
        sys.modules.pop("robustloader._tools.report.page", None)
        return sys.modules["commands"].main(["report", str(VERSION_1), *flags])

    assert Forked(without_them).finish().status == 0
    assert_usage_error(Forked(lambda: without_them("--html", "a.html"), tmp_path).finish(), "pip install jinja2")


@pytest.fixture
def browser(tmp_path):
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    if not all(programs):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    os.environ.update(SE_AVOID_STATS="true", SE_OFFLINE="true")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
    flags = ["headless", "no-first-run", f"user-data-dir={tmp_path}/profile", *(f"disable-{each}" for each in quiet)]
    flags.append("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1")
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


@pytest.mark.extras
@pytest.mark.slow
def test_the_page_in_chromium_and_that_hostile_text_stays_text(job, browser, tmp_path):
    def load(_, key):
        if key == HOSTILE:
            raise ValueError(HOSTILE)
        return 1

    shutil.copytree(VERSION_1, tmp_path / "logs")
    job(type(HOSTILE, (Generated,), {})(lambda: range(99)), num_workers=2)
    job(type(HOSTILE, (), {"__getitem__": load})(), sampler=["a", HOSTILE], max_bad=0, num_workers=1, rank=2)
    done = command("report", tmp_path / "logs", "--html", tmp_path / "page.html")
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\x07", "\\x07")
    assert (done.status, done.err) == (0, "") and shown in done.out and "\x1b" not in done.out
    browser.get((tmp_path / "page.html").as_uri())

    def find(selector):
        return browser.find_elements("css selector", selector)

    assert browser.title.startswith("robustloader report") and shown in find("#verdict")[0].text
    assert shown in find("section")[1].text and "duplicate_stream" in find("section")[1].text
    assert not find("script, img, link, iframe, [src]") and not browser.get_log("browser")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    for name, label in (("timeline", "worker died (5)"), ("memory", "limit"), ("waiting", "rank 1 Clips")):
        (plot,) = find(f"#{name} svg")
        assert plot.size["width"] > 400 and plot.size["height"] > 100 and label in plot.get_attribute("textContent")
    assert "<script>" in find("#waiting svg")[0].get_attribute("textContent")
    rows = find("#quarantine tr:has(td)")
    assert len(rows) == 6 and "string_at" not in find("#quarantine")[0].text
    for summary in find("#quarantine summary"):
        summary.click()
    assert "string_at" in find("#quarantine")[0].text and f"ValueError: {shown}" in find("#quarantine")[0].text
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_a_trainer_killed_between_epochs_and_one_that_went_on_after_an_error(tmp_path):
    def killed():
        list(DataLoader(Samples(), log_dir=tmp_path / "killed")), die()

    def going_on():
        batches = iter(DataLoader(Samples(9, {0: fail}), on_error="raise", log_dir=tmp_path / "on"))
        with pytest.raises(ValueError):
            next(batches)
        next(batches)

    Forked(killed).finish(), Forked(going_on).finish()
    assert "stops between epochs" in command("report", tmp_path / "killed").out
    assert "No loader failed. The program left its last epoch early" in command("report", tmp_path / "on").out


def test_a_loaders_own_network_error_is_not_taken_for_another_ranks(tmp_path):
    logs = shutil.copytree(VERSION_1, tmp_path / "logs")
    (logs / EVENTS.name).write_bytes(EVENTS.read_bytes().replace(b"No such file", b"gloo NCCL Connection reset"))
    (routine,) = logs.glob("*rank0*routine*")
    routine.write_bytes(b"".join(routine.read_bytes().splitlines(True)[:3]))
    assert command("report", logs).out.startswith("Likely cause: Rank 1 failed in its loader")


def test_a_bad_file_is_given_with_its_range_of_keys(job, tmp_path):
    gone = tmp_path / "episode7.h5"
    account = job(Samples(80, dict.fromkeys([*range(20, 50), 61], gone.read_bytes)), max_bad=None)
    (incident,) = (each for each in account["incidents"] if each["kind"] == "quarantine")
    assert incident["files"] == [{"file": str(gone), "count": 31, "keys": "20-49, 61"}]
    assert f"Keys 20-49, 61 in {gone}" in command("report", tmp_path / "logs").out


def test_bad_files_are_those_that_are_known_and_still_bad(tmp_path):
    paths = [tmp_path / f"a {number}.json?w=500" for number in range(20)]
    for number, path in enumerate(paths):
        path.write_text("{" if number in (3, 5, 8) else "1")

    def load(key):
        if key == 11:
            raise ValueError("no file is at fault")
        with open(paths[key]) as file:
            return json.load(file)

    loader = DataLoader(Rows(20, load), 4, shuffle=True, log_dir=tmp_path / "logs")
    list(loader), paths[5].write_text("1"), list(loader)
    done = command("report", tmp_path / "logs", "--bad-files")
    assert (done.status, done.out) == (0, f"{paths[3]}\n{paths[8]}\n") and "not known for 1 bad sample" in done.err


def test_a_file_that_pillow_quotes_is_known(tmp_path):
    image = pytest.importorskip("PIL.Image")
    paths = [str(tmp_path / f"{number}.png") for number in range(8)]
    for path in paths:
        image.new("L", (2, 2)).save(path)
    (tmp_path / "3.png").write_text("no picture")
    list(DataLoader(Rows(8, lambda key: image.open(paths[key]).load()[0, 0]), 4, True, log_dir=tmp_path / "logs"))
    assert command("report", tmp_path / "logs", "--bad-files").out == f"{paths[3]}\n"


def test_two_loaders_samples_are_kept_apart(tmp_path):
    for length, bad in ((40, 3), (30, 4)):
        list(DataLoader(Samples(length, {bad: fail}), 4, shuffle=True, log_dir=tmp_path / "logs"))
    incidents = [each for each in command("report", tmp_path / "logs", "--json").json["incidents"] if each["loader"]]
    assert sorted([sample["key"] for sample in each["samples"]] for each in incidents) == [["3"], ["4"]]


@pytest.mark.parametrize(
    "sampler, steps, opening",
    [(None, 10, "The run finished."), (itertools.count(), 10, "The run has ended"), (None, 9, "No loader failed. The")],
)
def test_a_loop_that_counts_its_own_steps(tmp_path, sampler, steps, opening):
    def train():
        list(itertools.islice(DataLoader(Rows(40, int), 4, sampler=sampler, log_dir=tmp_path / "logs"), steps))

    Forked(train).finish()
    assert command("report", tmp_path / "logs", "--json").json["likely_cause"].startswith(opening)
