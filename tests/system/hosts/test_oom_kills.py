"""Real limits and OOM kills under cgroup v2, in a kernel of the test's own: user-mode Linux."""

import os
import shlex
import subprocess
import sys
import textwrap

import pytest
from support import program_environment

pytestmark = pytest.mark.timeout(900)

INIT = """#!/bin/sh
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /dev/shm
mount -t tmpfs tmpfs /dev/shm
echo +memory > /sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/job
{python}
echo "exit status $?"
echo o > /proc/sysrq-trigger
sleep 60
"""
COMMON = """
    from support import *

    group, hoard, events = Path("/sys/fs/cgroup/job"), [], []
    options = {"batch_size": 4, "num_workers": 2, "multiprocessing_context": "fork", "on_event": events.append}

    def leak(size=4 * MIB):
        hoard.append(np.ones(size, np.uint8))

    def limit(file):
        (group / file).write_text("400M")
        (group / "cgroup.procs").write_text("0")  # only now, or the limit would keep evicting torch's own code

    def count(event):
        return int(dict(line.split() for line in (group / "memory.events").read_text().splitlines())[event])

    expected = clean_run(Samples(400), batch_size=4, num_workers=2)
"""


@pytest.fixture
def in_a_cgroup(tmp_path):
    def run(source):
        script, init = tmp_path / "script.py", tmp_path / "init"
        script.write_text(textwrap.dedent(COMMON) + textwrap.dedent(source))
        settings = [f"PYTHONPATH={program_environment()['PYTHONPATH']}", "TMPDIR=/dev/shm", "OMP_NUM_THREADS=1"]
        init.write_text(INIT.format(python=shlex.join(["env", *settings, sys.executable, str(script)])))
        init.chmod(0o755)
        kernel = ["linux.uml", "mem=2G", "rootfstype=hostfs", "rootflags=/", "ro", f"init={init}"]
        done = subprocess.run(
            [*kernel, f"uml_dir={tmp_path}", "con=null", "con0=null,fd:1"],
            env={**os.environ, "TMPDIR": "/dev/shm"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=800,
            start_new_session=True,  # the kernel signals its process group as it halts
        )
        print(done.stdout, done.stderr)
        assert "exit status 0" in done.stdout

    return run


@pytest.mark.parametrize("file, event", [("memory.max", "oom_kill"), ("memory.high", "high")])
def test_auto_gets_a_leak_through_with_no_kill(in_a_cgroup, file, event):
    in_a_cgroup(f"""
        limit("{file}")
        loader = robust(Samples(400, always=leak), **options)
        assert_same(list(loader), expected)
        assert count("{event}") == 0 and loader.health.restarts >= 3 and not loader.health.quarantine
    """)


def test_with_no_budget_each_kill_is_explained_and_recovered_exactly(in_a_cgroup):
    in_a_cgroup("""
        limit("memory.max")
        loader = robust(Samples(400, always=leak), memory_budget=None, **options)
        assert_same(list(loader), expected)
        explained = [event for event in events if "killed by the kernel's OOM killer" in event.message]
        assert len(explained) == count("oom_kill") == loader.health.restarts >= 3
        assert not loader.health.quarantine
    """)


@pytest.mark.parametrize("budget", ["auto", None])
def test_a_sample_that_takes_all_the_memory_is_quarantined(in_a_cgroup, budget):
    in_a_cgroup(f"""
        def run_away():
            while True:
                leak()

        limit("memory.max")
        loader = robust(Samples(40, {{17: run_away}}), memory_budget={budget!r}, **options)
        assert len(list(loader)) == 10 and reasons(loader) == {{17: "memory"}}
    """)
