"""A job on two hosts. They are network namespaces, joined only to each other."""

import os
import subprocess
import sys
import textwrap

import pytest
from support import program_environment, wait_until

JOB = """
    import torch.distributed as dist
    from support import *
    from robustloader import LoaderError

    dist.init_process_group("gloo")
    options = {"batch_size": 4, "multiprocessing_context": "fork", "num_workers": 2, "timeout": 5, "lockstep": True}
    print("steps:", len(list(robust(Samples(40 + 8 * dist.get_rank()), **options))))
    try:
        for step, _ in enumerate(robust(Samples(10**9), **options)):
            if step == 10:
                print("training")
    except LoaderError as error:
        print("raised:", error, notes_of(error))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names, made = [f"robustloader-{os.getpid()}-{rank}" for rank in range(2)], []
    try:
        for name in names:
            ip(f"netns add {name}")
            made.append(name)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for rank, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{rank + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in made:
            ip(f"netns delete {name}")


def test_both_ranks_raise_and_exit_when_the_link_is_cut(hosts, tmp_path):
    job = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "wire"}
    outputs, ranks = [tmp_path / name for name in hosts], []
    try:
        for rank, (name, output) in enumerate(zip(hosts, outputs)):
            command = ["ip", "netns", "exec", name, sys.executable, "-u", "-c", textwrap.dedent(JOB)]
            env = {**program_environment(), **job, "RANK": str(rank)}
            with output.open("w") as file:
                ranks.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        wait_until(lambda: all("training" in each.read_text() for each in outputs), 120)
        ip(f"-n {hosts[0]} link set wire down")
        assert [each.wait(60) for each in ranks] == [0, 0]
    finally:
        for each, output in zip(ranks, outputs):
            each.kill()
            each.wait()
            print(output.read_text())
    for output in outputs:
        before, _, error = output.read_text().partition("raised:")
        assert "steps: 10\n" in before
        assert "waiting for the other ranks" in error and "network" in error
