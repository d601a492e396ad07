"""Errors reach the trainer whole, and the log says what happened."""

import dataclasses
import functools
import json
import logging
import sys
import threading
import traceback

import pytest
from support import Samples, fail, keys_of, kill_self, notes_of, robust

import robustloader
from robustloader import DataLoader, LoaderError, RemoteError


class Custom(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} failed with {code}")
        self.path, self.code = path, code


class Slotted(OSError):
    __slots__ = ("shard",)

    def __init__(self, shard):
        super().__init__(5, "no shard", "a.tar")
        self.shard = shard


@dataclasses.dataclass
class Plain(Exception):
    step: int


def raised_by(fault, workers=2):
    with pytest.raises(BaseException) as caught:
        list(robust(Samples(8, {5: fault}), batch_size=4, num_workers=workers, on_error="raise"))
    return caught.value


def raising(error):
    def throw():
        raise error

    return throw


ERRORS = [
    (Custom("a.pkl", code=7), ["path", "code"]),
    (Slotted(3), ["shard", "errno", "filename"]),
    (Plain(4), ["step"]),
    (KeyError("k"), []),
    (FileNotFoundError(2, "missing", "b.pkl"), ["errno", "strerror", "filename"]),
    (ModuleNotFoundError("no nump", name="nump"), ["name"]),
    (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "start", "reason"]),
    (json.JSONDecodeError("cut", "{", 1), ["pos", "doc"]),
]


def throw(index):
    """By its index, since only `fork` could take most of these to the worker."""
    raise ERRORS[index][0]


@pytest.mark.parametrize("index", range(len(ERRORS)), ids=[type(error).__name__ for error, _ in ERRORS])
@pytest.mark.slow_cases
def test_class_attributes_frames_and_note(index):
    error, attributes = ERRORS[index]
    arrived = raised_by(functools.partial(throw, index))
    assert (type(arrived), arrived.args, str(arrived)) == (type(error), error.args, str(error))
    assert [getattr(arrived, name) for name in attributes] == [getattr(error, name) for name in attributes]
    assert [frame.name for frame in traceback.extract_tb(arrived.__traceback__)][-2:] == ["__getitem__", "throw"]
    printed = "".join(traceback.format_exception(type(arrived), arrived, arrived.__traceback__))
    assert "rank 0 worker 1 sample 5" in printed


def test_the_cause_chain_survives_a_link_that_cannot_be_rebuilt():
    def chained():
        try:
            try:
                fail()
            except ValueError:
                raise Custom(threading.Lock(), code=1)  # noqa: B904
        except Custom as error:
            raise KeyError("outer") from error

    arrived = raised_by(chained)
    assert type(arrived) is KeyError and type(arrived.__cause__) is RemoteError
    assert traceback.extract_tb(arrived.__cause__.__context__.__traceback__)[-1].name == "fail"


def test_an_error_that_cannot_be_rebuilt_arrives_as_text():
    class Local(Exception):
        pass

    arrived = raised_by(raising(Local("what went wrong")))
    assert type(arrived) is RemoteError
    assert "Local: what went wrong" in str(arrived) and "in throw" in str(arrived)


def forever():
    forever()


def test_a_recursion_error():
    assert type(raised_by(forever)) is RecursionError


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups are new in Python 3.11")
def test_a_group():
    def throw_both():
        raise ExceptionGroup("both", [Custom("a", code=1), KeyError()])  # noqa: F821

    assert raised_by(throw_both).exceptions[0].code == 1


def test_next_goes_on_after_an_error_with_no_retry(workers, counter):
    tries = counter()
    loader = robust(Samples(6, {2: tries.counting(fail)}), batch_size=2, num_workers=workers, on_error="raise")
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="broken"):
        next(batches)
    assert keys_of(batches) == [[4, 5]]
    assert tries.value == 1 and not loader.health.quarantine


def test_worker_init_fn_raises():
    batches = iter(robust(Samples(), num_workers=2, worker_init_fn=lambda worker: worker and fail()))
    with pytest.raises(ValueError, match="broken") as caught:
        list(batches)
    assert "starting rank 0 worker 1" in notes_of(caught.value)


@pytest.mark.parametrize(
    ("name", "values", "form"),
    [
        ("on_error", ["ignore", None, ["skip"]], '"replace", "skip" or "raise"'),
        ("max_bad", [-1, 1.5, True, "1%", float("nan")], "a share of the epoch"),
        ("retries", [-1, 1.0, None, True], "an int"),
        ("validate", ["finite"], "a function"),
        ("sample_timeout", [0, -1, "never", False], '"auto"'),
        ("recovery_timeout", [-1, "long", None], "seconds"),
        ("memory_budget", [0, -1, "lots", "8X", "G", True, float("inf")], "512MiB"),
        ("stream_recovery", ["restore", None], '"replay"'),
        ("lockstep", [None, 1, "yes"], "process group"),
        ("log_dir", ["", 3, True, "a\0b"], "the path of a folder"),
        ("on_event", [[]], "a function"),
    ],
)
def test_a_wrong_option(name, values, form):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} must be .*{form}"):
            DataLoader(Samples(), **{name: value})


def test_the_errors_share_a_base():
    errors = [
        getattr(robustloader, name)
        for name in ("WorkerDied", "TooManyBadSamples", "RemoteError", "StreamBroken", "RankFailed")
    ]
    assert all(issubclass(error, LoaderError) for error in errors) and issubclass(LoaderError, RuntimeError)


def test_one_warning_and_one_traceback_for_each_cause(caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setenv("RANK", "3")
    list(robust(Samples(12, {1: fail, 6: fail, 9: fail}), batch_size=4, num_workers=2, shuffle=False))
    first, second, third = [record.getMessage() for record in caplog.records if "Quarantined" in record.getMessage()]
    assert first.startswith("rank 3 worker 0 sample 1: ValueError: this sample is broken. Quarantined; replaced by")
    assert "Traceback" in first
    assert [record.levelname for record in caplog.records if record.kind == "quarantine"] == ["WARNING", "INFO", "INFO"]
    assert "\n" not in second + third and third.endswith("(number 3 of this kind)")
    assert {record.name for record in caplog.records} == {"robustloader"}


def test_users_text_stays_text(caplog):
    key = "100%s \x1b[2J\nrank 9: forged"
    list(robust(Samples(faults={key: raising(ValueError(key))}), sampler=["a", key], batch_size=2))
    assert "\x1b" not in caplog.text
    assert "forged" in caplog.records[0].getMessage().splitlines()[0]


def test_events_and_numbers(counter):
    events = []
    dataset = Samples(12, {1: fail, 6: counter().first(1, kill_self)})
    loader = robust(dataset, batch_size=4, num_workers=2, on_event=events.append)
    memory = [loader.health.as_dict()["worker_memory_bytes"] for _ in loader]
    by_kind = {event.kind: event for event in events}
    assert (by_kind["quarantine"].worker, by_kind["quarantine"].key, by_kind["quarantine"].rank) == (0, 1, 0)
    assert by_kind["quarantine"].details["reason"] == "error"
    assert by_kind["restart"].worker == 1 and "SIGKILL" in by_kind["restart"].message
    numbers = loader.health.as_dict()
    assert (numbers["batches"], numbers["quarantined"], numbers["substituted"], numbers["restarts"]) == (3, 1, 1, 1)
    assert numbers["wait_seconds"] > 0 and min(memory) > 0


def test_a_broken_callback_costs_no_batch(caplog):
    loader = robust(Samples(8, {1: fail, 5: fail}), batch_size=4, on_event=lambda event: 1 / 0)
    assert len(list(loader)) == 2
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 1


def test_importing_is_light(program):
    source = "import sys, robustloader; print('torch' in sys.modules); robustloader.DataLoader"
    source += "; print({'multiprocess', 'sklearn'} & set(sys.modules))"
    assert program(source, fresh=True).succeed() == "False\nset()\n"
