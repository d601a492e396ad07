"""Every test has a deadline (see pyproject.toml) and fails if it leaves a process, descriptor or block.

It also fails if a check for wrong data reports a pipeline that is correct.
"""

import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.resource_sharer
import multiprocessing.resource_tracker
import os
import signal
import threading
import time
import types
from multiprocessing.reduction import ForkingPickler

import preloaded
import psutil
import pytest
import torch
from support import Counter, Program, is_fork_server, mapped_blocks, program_environment

from robustloader._platform import libc
from robustloader._platform.system import is_linux

os.environ.update(GLOO_SOCKET_IFNAME="lo", DO_NOT_TRACK="1", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every script would compile the package again
_LARGE_IMPORTS = ("test_guarded", "test_minerl", "test_webdataset", "test_webdataset_adapter")
PRELOADED = [
    "support",
    "pytest",
    "hypothesis.strategies",
    "dill",
    "robustloader._api.loader",
    "robustloader._engine.pool",
]


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(config, items):
    """Those that import large packages into this process go last, since every later fork pays for them."""
    items.sort(key=lambda item: item.path.stem in _LARGE_IMPORTS and "extras" in item.keywords)
    kept = list(filter(_applies_here, items))
    costly = [item for item in kept if "slow_cases" in item.keywords and "slow" not in item.keywords]
    for item in set(costly) - set(_one_case_of_each(costly)):
        item.add_marker("slow")
    kept = _one_case_of_each(kept) if config.getoption("one_case") else kept
    if len(kept) < len(items):
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept


def _applies_here(item):
    needs_linux = "linux_system" in item.keywords or {"forking", "program"} & set(item.fixturenames)
    return (is_linux() or "linux_code" not in item.keywords) and (psutil.LINUX or not needs_linux)


def _one_case_of_each(items):
    """Cases with no workers are quick, and all stay."""
    firsts = {}
    for item in items:
        is_inline = hasattr(item, "callspec") and item.callspec.params.get("workers") == 0
        firsts.setdefault(item if is_inline or item.path.parent.name != "system" else item.function, item)
    return list(firsts.values())


def _local_code_by_value(pickler, obj):
    """Lets the tests' closures and local classes reach spawned workers."""
    if isinstance(obj, (type, types.FunctionType)) and str(obj.__module__).startswith(("test_", "support")):
        import cloudpickle

        return cloudpickle.loads, (cloudpickle.dumps(obj),)
    return NotImplemented


@pytest.fixture(scope="session", autouse=True)
def _session():
    torch.set_num_threads(1)
    if psutil.WINDOWS:
        ForkingPickler.reducer_override = _local_code_by_value
        yield
        return
    import resource  # Windows lacks it

    libc.adopt_orphans()  # so that a leaked grandchild still counts as ours
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if multiprocessing.get_start_method() == "forkserver":  # or each supervisor would take seconds to start
        multiprocessing.set_forkserver_preload(PRELOADED)
    multiprocessing.resource_tracker.ensure_running()  # these two stay for good
    multiprocessing.forkserver.ensure_running()
    multiprocessing.Value("i")  # and so does its heap's file
    gc.collect()
    gc.freeze()  # makes each test's collection quick
    with preloaded.serving(program_environment()):
        yield


def _descriptors():
    found = set()
    for name in os.listdir("/proc/self/fd") if psutil.LINUX else ():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(f"/proc/self/fd/{name}"))
    return {target for target in found if not target.startswith("/proc/")}


def _leftovers(processes, descriptors):
    multiprocessing.resource_sharer.stop()  # torch's loader starts it
    gc.collect()
    left = []
    for child in set(psutil.Process().children(recursive=True)) - processes:
        with contextlib.suppress(psutil.NoSuchProcess, ChildProcessError):
            if child.status() == psutil.STATUS_ZOMBIE:
                os.waitpid(child.pid, os.WNOHANG)  # an orphan, which only we can reap
            else:
                left.append(child)
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("robustloader")]
    return [*left, *(_descriptors() - descriptors), *threads]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    item.has_failed = getattr(item, "has_failed", False) or report.failed


@pytest.fixture(autouse=True)
def _nothing_left_behind(request, _session):
    processes, descriptors, blocks = set(psutil.Process().children(recursive=True)), _descriptors(), mapped_blocks()
    yield
    if request.node.has_failed:  # its traceback holds the loader
        return
    ended = time.monotonic()
    while left := _leftovers(processes, descriptors):
        are_pythons = all(isinstance(each, psutil.Process) and is_fork_server(each.pid) for each in left)
        if time.monotonic() - ended > (30 if are_pythons else 2):
            break
        time.sleep(0.02)
    for process in left:
        if isinstance(process, psutil.Process):
            process.kill()
    assert not left
    assert not mapped_blocks().keys() - blocks.keys()
    gc.freeze()  # again, for the libraries that this test imported


@pytest.fixture(autouse=True)
def _no_false_alarm(request, caplog):
    """So every pipeline in the suite tests the checks for wrong data."""
    yield
    if "wrong_data" not in request.keywords:
        assert not [record.message for record in caplog.get_records("call") if getattr(record, "kind", "") == "check"]


@pytest.fixture
def forking():
    """For a test whose subject is what `fork` inherits. From Python 3.14 it is not the default."""
    default = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(default, force=True)


@pytest.fixture
def counter(tmp_path):
    """Makes counters that every process shares."""
    paths = (tmp_path / f"counter{number}" for number in range(1000))
    return lambda: Counter(next(paths))


@pytest.fixture
def program(tmp_path, request):
    """Runs a script as a job of its own."""
    started = []

    def start(source, *arguments, **options):
        started.append(Program(tmp_path / f"program{len(started)}", source, *arguments, **options))
        return started[-1]

    yield start
    for each in started:
        each.close()
    if "wrong_data" not in request.keywords:
        assert not [line for each in started for line in each.err.splitlines() if "(check: " in line]


@pytest.fixture(params=[0, 2], ids=["inline", "workers"])
def workers(request):
    return request.param
