"""Reading limits and OOM kills from sample trees of the kernel's files."""

import psutil
import pytest
from support import GIB, V2_MOUNT, lay_out

from robustloader._platform.limits import Limits

HOST = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 5 kB\nMemAvailable: {40 << 20} kB\n"}
V1_MOUNT = "40 36 0:36 {top} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V1_NONE = 9223372036854771712


def v2(path, limit, used, cache=0, kills=0):
    stat = f"anon 1\nfile {cache + GIB}\nshmem {GIB}\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
    files = {"max": limit, "current": used, "stat": stat, "events": f"max 9\noom 5\noom_kill {kills}\n"}
    return {f"sys/fs/cgroup/{path}/memory.{name}": content for name, content in files.items()}


def v1(path, limit, used, cache=0, kills=0, inherited=None, hierarchy=1):
    stat = f"inactive_file 0\nhierarchical_memory_limit {inherited or limit}\ntotal_inactive_file {cache}\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat, "use_hierarchy": hierarchy}
    files["oom_control"] = f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n"
    return {f"sys/fs/cgroup/memory/{path}/memory.{name}": content for name, content in files.items()}


def member(cgroup, mounts):
    return {**HOST, "proc/self/cgroup": cgroup, "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + mounts}


IN_V2 = member("0::/job/step\n", V2_MOUNT)
IN_V1 = member("4:memory:/job/step\n1:cpu,cpuacct:/\n0::/other\n", V1_MOUNT.format(top="/") + V2_MOUNT)
TREES = {
    "the host alone": (HOST, "host", 64, 40),
    "an old kernel's meminfo": (
        {"proc/meminfo": f"MemTotal: {8 << 20} kB\nMemFree: {1 << 20} kB\nInactive(file): {2 << 20} kB\n"},
        *("host", 8, 3),
    ),
    "v2, less its cache": ({**IN_V2, **v2("job/step", 16 * GIB, 10 * GIB, 4 * GIB)}, "job/step", 16, 10),
    "v2, no limit": ({**IN_V2, **v2("job/step", "max", GIB), **v2("job", "max", GIB)}, "host", 64, 40),
    "v2, a parent's": ({**IN_V2, **v2("job/step", "max", GIB), **v2("job", 8 * GIB, 3 * GIB)}, "job", 8, 5),
    "v2, a fuller parent": ({**IN_V2, **v2("job/step", 8 * GIB, GIB), **v2("job", 32 * GIB, 30 * GIB)}, "job", 32, 2),
    "v2, above the host": ({**IN_V2, **v2("job/step", 128 * GIB, GIB)}, "host", 64, 40),
    "v2, a namespace": ({**member("0::/\n", V2_MOUNT), **v2(".", 4 * GIB, GIB)}, "cgroup", 4, 3),
    "v2, a space in the mount": (
        {
            **member("0::/a:b\n", V2_MOUNT.replace("/sys/fs/cgroup", r"/sys/fs/cgroup/my\040groups")),
            **v2("my groups/a:b", 4 * GIB, GIB),
        },
        *("a:b", 4, 3),
    ),
    "v1, less its cache": ({**IN_V1, **v1("job/step", 16 * GIB, 10 * GIB, 4 * GIB)}, "job/step", 16, 10),
    "v1, no limit": ({**IN_V1, **v1("job/step", V1_NONE, GIB), **v1(".", V1_NONE, 9 * GIB)}, "host", 64, 40),
    "v1, a parent's": (
        {**IN_V1, **v1("job/step", V1_NONE, GIB, inherited=8 * GIB), **v1("job", 8 * GIB, 3 * GIB)},
        *("job", 8, 5),
    ),
    "v1, a parent that isn't charged": (
        {**IN_V1, **v1("job/step", V1_NONE, GIB), **v1("job", 8 * GIB, 3 * GIB, hierarchy=0)},
        *("host", 64, 40),
    ),
    "v1, a container under a parent out of sight": (
        {**member("4:memory:/pod/box\n", V1_MOUNT.format(top="/pod/box")), **v1(".", V1_NONE, GIB, inherited=4 * GIB)},
        *("memory", 4, 3),
    ),
    "damaged files": ({**IN_V2, **v2("job/step", "", "x")}, "host", 64, 40),
}


@pytest.mark.parametrize("tree", TREES)
def test_the_tightest_limit(tree, tmp_path):
    files, name, total, room = TREES[tree]
    limit = Limits(lay_out(tmp_path, files)).tightest()
    assert (limit.total, limit.room) == (total * GIB, room * GIB)
    assert limit.name == "the host's memory" if name == "host" else limit.name.endswith(name)


@pytest.mark.parametrize(
    ("files", "kills"),
    [
        ({**IN_V2, **v2("job/step", "max", 1, kills=2), **v2("job", GIB, 1, kills=7)}, (2, None)),
        ({**IN_V2, "sys/fs/cgroup/job/step/cgroup.procs": 1, **v2("job", GIB, 1, kills=7)}, (7, None)),
        ({**IN_V1, **v1("job/step", GIB, 1, kills=3), "proc/vmstat": "pgfault 9\noom_kill 4\n"}, (3, 4)),
        ({**HOST, "proc/vmstat": "pgfault 9\n"}, (None, None)),
    ],
)
def test_oom_kills(files, kills, tmp_path):
    assert Limits(lay_out(tmp_path, files)).oom_kills() == kills


@pytest.mark.parametrize(("most", "killing"), [("max", 64), (16 * GIB, 16)])
def test_memory_high_is_a_limit_that_does_not_kill(most, killing, tmp_path):
    files = {**IN_V2, **v2("job/step", most, 3 * GIB, GIB), "sys/fs/cgroup/job/step/memory.high": 8 * GIB}
    limits = Limits(lay_out(tmp_path, files))
    assert limits.tightest() == ("the memory.high of cgroup /sys/fs/cgroup/job/step", 8 * GIB, 6 * GIB, False)
    assert limits.tightest(that_kills=True).total == killing * GIB


@pytest.mark.parametrize(("own", "parents", "expected"), [(0, 0, False), (1, 0, True), (0, 1, True)])
def test_a_group_that_is_killed_as_one(own, parents, expected, tmp_path):
    files = {"sys/fs/cgroup/job/step/memory.oom.group": own, "sys/fs/cgroup/job/memory.oom.group": parents}
    assert Limits(lay_out(tmp_path, {**IN_V2, **files})).kills_as_a_group() == expected


def test_no_files_at_all(tmp_path):
    assert Limits(tmp_path).tightest() is None


def test_this_machine():
    limit = Limits().tightest()
    assert 0 < limit.room <= psutil.virtual_memory().total
