"""Real jobs on gloo, over loopback."""

import contextlib
import functools
import os
import re
import secrets
import signal
import socket
import textwrap

import pytest
from support import as_main, is_gone, wait_until

COMMON = """
    import itertools, multiprocessing, threading
    import torch.distributed as dist
    from support import *
    from robustloader import DataLoader, RankFailed

    def train(loader, epochs=1):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).double())
        optimizer, steps = torch.optim.SGD(model.parameters(), 0.1), 0
        for epoch in range(epochs):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for _, inputs in loader:
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
                steps += 1
        return steps, [each.detach() for each in model.parameters()]

    def share(dataset, kind=DataLoader, shuffle=True, **options):
        return kind(dataset, sampler=torch.utils.data.DistributedSampler(dataset, shuffle=shuffle), **options)
"""


def source_of(body):
    return textwrap.dedent(COMMON) + textwrap.dedent(body)


def free_port():
    """Below those that the system hands out, one of which another test might get before the job has bound it."""
    while True:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 10000 + secrets.randbelow(20000)))
            return port


def by_hand(program, source, ranks, *arguments):
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    envs = [{**job, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    return [program(source, *arguments, env=env) for env in envs]


def torchrun(ranks, *options):
    place = ["--master_addr=127.0.0.1", f"--master_port={free_port()}", f"--nproc_per_node={ranks}"]
    return ["-m", "torch.distributed.run", *place, *options]


FAULTS = """
    def main(rank=None, port=None, ranks=None):
        if rank is None:
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
        rank, ranks, options = dist.get_rank(), dist.get_world_size(), dict(batch_size=4, num_workers=2)
        multiprocessing.set_start_method("fork", force=True)
        expected = train(share(Samples(64), TorchLoader, **options), 2)
        met = Counter(f"met{rank}")
        mortal = Samples(64, always=lambda: kill_self() if rank % 2 and met.bump() % 13 == 0 else None)
        loader = share(mortal, **options)
        assert_same(train(loader, 2), expected)
        assert (loader.health.restarts > 0) == (rank % 2 == 1)
        for batch_size in (1, 4):
            bad = {1: fail, 1 + ranks: give_none, 1 + 3 * ranks: segfault}
            loader = share(Samples(32, bad), shuffle=False, batch_size=batch_size, num_workers=1)
            assert train(loader)[0] == 32 // ranks // batch_size and len(loader.health.quarantine) == 3 * (rank == 1)
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        if len(sys.argv) == 1:
            main()
        else:
            torch.multiprocessing.spawn(main, (sys.argv[1], int(sys.argv[2])), int(sys.argv[2]))
"""


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "by hand"])
@pytest.mark.slow
def test_kills_change_no_weight_and_bad_samples_no_step(launcher, ranks, program):
    source = source_of(FAULTS)
    if launcher == "by hand":
        jobs = by_hand(program, source, ranks)
    elif launcher == "spawn":
        jobs = [program(source, free_port(), ranks)]
    else:
        jobs = [program(source, launcher=torchrun(ranks))]
    for job in jobs:
        assert job.finish() == 0, job.err


def test_lockstep(program):
    source = """
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        pair = dist.new_group([0, 2])
        for workers, persistent in ((0, False), (2, False), (2, True)):
            options = dict(num_workers=workers, persistent_workers=persistent, lockstep=True)
            loader = DataLoader(Samples(8 + 4 * rank), 2, **options)
            assert train(loader, 3)[0] == 12
        skipping = DataLoader(Samples(8, {3: fail} if rank == 1 else {}), on_error="skip", lockstep=True)
        assert train(skipping, 2)[0] == 14

        for options, own in (({"on_error": "raise"}, ValueError), ({"max_bad": 0}, robustloader.TooManyBadSamples)):
            seen = []
            try:
                seen.extend(DataLoader(skipping.dataset, num_workers=1, lockstep=True, **options))
            except own if rank == 1 else RankFailed as error:
                assert rank == 1 or ("rank 1 failed" in str(error) and "this sample is broken" in str(error)), error
                seen.append("failed")
            assert seen[3:] == ["failed"]

        def error_of(action):
            try:
                action()
            except Exception as error:
                return error

        unstartable = DataLoader(Generated(fail if rank == 1 else list), lockstep=True)
        assert type(error_of(lambda: list(unstartable))) is (ValueError if rank == 1 else RankFailed)

        stateful = robustloader.StatefulDataLoader(skipping.dataset, max_bad=0, lockstep=True)
        assert error_of(lambda: list(stateful))
        assert stateful.state_dict()["state of any rank"][0]["epoch"]["delivered"] == 3

        loader = DataLoader(Samples(4), lockstep=True)
        batches = iter(loader)
        next(batches)
        assert "out of step" in str(error_of(lambda: next(iter(loader) if rank == 1 else batches)))
        assert len(list(loader)) == 4

        # A collective of the model's that is still under way doesn't get in its way.
        early = dist.all_reduce(torch.ones(1), async_op=True) if rank == 0 else None
        assert len(list(DataLoader(Samples(3 + rank), lockstep=True))) == 3
        early.wait() if rank == 0 else dist.all_reduce(torch.ones(1))

        if rank != 1:
            assert len(list(DataLoader(Samples(9 - rank), lockstep=pair))) == 7
        apart = DataLoader(Samples(2), on_error="skip")
        list(apart), list(apart)

        batches = iter(DataLoader(Samples(), lockstep=True))
        next(batches)
        dist.barrier()
        if rank == 2:
            os._exit(0)
        try:
            next(batches)
        except RankFailed as error:
            print(error)
        os._exit(0)
    """
    for rank, job in enumerate(by_hand(program, source_of(as_main(source)), 3)):
        assert job.finish() == 0, job.err
        assert job.err.count("Pass lockstep=True") == 1
        assert ("another rank has gone" in job.out) == (rank != 2)


def test_when_a_rank_cannot_connect_for_lockstep_all_name_the_cause(program):
    source = """
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        try:
            list(DataLoader(Samples(), lockstep=True))
        except RankFailed as error:
            print(error)
        dist.barrier()
        dist.destroy_process_group()
    """
    for job in by_hand(program, source_of(as_main(source)), 2):
        assert job.finish() == 0, job.err
        assert all(words in job.out for words in ("rank 1 could not connect", "missing0", "GLOO_SOCKET_IFNAME"))


@pytest.mark.parametrize("ended_by", ["timeout", "Ctrl-C"])
@pytest.mark.slow
def test_connecting_for_lockstep_can_be_interrupted(ended_by, program):
    """Rank 1 asks for a batch first and gives up, so rank 0 tries to connect to a rank that never answers."""
    source = """
        from robustloader._ranks import peers

        peers.FIRST_REPORT = 1.0
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        timeout = 3 if rank == 1 or sys.argv[1] == "timeout" else 0
        for turn in (1, 0):
            if turn == rank:
                try:
                    with DataLoader(Samples(), num_workers=1, lockstep=True, timeout=timeout) as loader:
                        batches = iter(loader)
                        wait_until(lambda: batches._runner.wait(batches._tasks, 0.1), 60)
                        next(batches)
                except BaseException as error:
                    print(repr(error), *getattr(error, "__notes__", ()))
            dist.barrier()
        dist.new_group([0, 1])  # needs the store
        dist.barrier()
        dist.destroy_process_group()
    """
    waiting, absent = by_hand(program, source_of(as_main(source)), 2, ended_by)
    if ended_by == "Ctrl-C":
        wait_until(lambda: "GLOO_SOCKET_IFNAME" in waiting.err, 60)
        os.kill(waiting.pid, signal.SIGINT)
    assert waiting.finish() == absent.finish() == 0, waiting.err
    assert "timed out" in absent.out and "waiting for the other ranks" in absent.out
    words = ("timed out", "GLOO_SOCKET_IFNAME") if ended_by == "timeout" else ("KeyboardInterrupt",)
    assert all(word in waiting.out for word in words), waiting.out


FROZEN_RANK = """
    import os, signal, sys, time
    import torch.distributed as dist
    from robustloader import DataLoader

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        try:
            for step, _ in enumerate(DataLoader(range(20), num_workers=1, lockstep=True, timeout=0 if rank else 10)):
                if step == 3 and rank == 1:
                    os.kill(os.getpid(), signal.SIGSTOP)
        except RuntimeError as error:
            print(error, *getattr(error, "__notes__", ()))
        if sys.argv[1] == "stay":
            dist.destroy_process_group()
            print("left")
            time.sleep(200)
"""


@pytest.mark.slow
def test_a_rank_can_exit_while_a_frozen_rank_owes_its_vote(program):
    """In a Python of its own, since the order in which modules are cleared at exit matters."""
    waiting, frozen = by_hand(functools.partial(program, fresh=True), FROZEN_RANK, 2, "exit")
    assert waiting.process.wait(120) == 0, waiting.err
    assert "timed out" in waiting.out and "busy or stuck" in waiting.out and not is_gone(frozen.pid)


@pytest.mark.slow
def test_a_rank_that_thaws_learns_that_the_other_has_left_the_job(program):
    waiting, frozen = by_hand(program, FROZEN_RANK, 2, "stay")
    waiting.wait_for("left")
    os.kill(frozen.pid, signal.SIGCONT)
    frozen.wait_for("another rank has gone")


@pytest.mark.slow
def test_a_failure_after_another_rank_has_timed_out_on_the_vote_hangs_no_rank(program, tmp_path):
    source = """
        from robustloader._ranks import lockstep

        lockstep._SECONDS_FOR_CAUSES = 1
        dist.init_process_group("gloo")
        rank = dist.get_rank()

        def load(key):
            if key == 3 and rank == 2:
                wait_until(lambda: os.path.exists(sys.argv[1]), 60)
                raise ValueError("damaged")
            return key

        options = dict(num_workers=1, multiprocessing_context="fork", on_error="raise", lockstep=True)
        batches = iter(robust(Rows(6, load), **options))
        for step in range(6):
            batches._timeout = 0.5 if (rank, step) == (0, 3) else 0
            try:
                print("batch", int(next(batches)))
            except Exception as error:
                print("raised", type(error).__name__, error)
                if step == 3:
                    open(sys.argv[1], "w").close()
                    dist.barrier()
                    if rank == 0:  # it has yet to hear how that vote ended
                        try:
                            next(batches)
                        except RuntimeError as late:
                            print("later", late)
        dist.barrier()
    """
    impatient, healthy, failing = ranks = by_hand(program, source_of(as_main(source)), 3, str(tmp_path / "timed out"))
    assert [each.process.wait(100) for each in ranks] == [0, 0, 0], [each.err for each in ranks]
    assert "timed out" in impatient.out and "later rank 2 failed: ValueError: damaged" in impatient.out
    assert "raised RankFailed another rank failed" in healthy.out and "raised ValueError" in failing.out
    assert "batch 4" in impatient.out and "batch 4" in healthy.out and "batch 5" in failing.out


def test_looking_for_notices_does_not_make_a_file_store_longer(program):
    source = """
        from robustloader._ranks.failure_watcher import Post, SharedNotices

        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        notices = SharedNotices(robustloader._platform.torch_internals.job_store("notices"))
        for posts in ([], [Post(0, "why", False)]):
            list(map(notices.post, posts))
            before = os.path.getsize("store")
            assert notices.read() == notices.read() == posts and os.path.getsize("store") == before
    """
    job = program(source_of(as_main(source)))
    assert job.finish() == 0, job.err


def names_the_cause(text, rank):
    return re.search(rf"exiting, since rank {rank} is leaving.*this sample is broken.*sample {rank + 4}", text)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.slow
def test_a_rank_that_fails_and_sticks_at_exit_ends_the_others(failing, program):
    source = f"""
        dist.init_process_group("gloo")
        if dist.get_rank() == {failing}:
            threading.Thread(target=time.sleep, args=[999]).start()
        train(share(Samples(40, {{{failing + 4}: fail}}), shuffle=False, num_workers=1, on_error="raise"))
    """
    jobs = by_hand(program, source_of(as_main(source)), 2)
    wait_until(lambda: "Traceback" in jobs[failing].err, 120)
    other = jobs[1 - failing]
    assert other.process.wait(30) == 1 and names_the_cause(other.err, failing), other.err


@pytest.mark.extras
@pytest.mark.slow
def test_a_hydra_application_under_fabric(program):
    source = """
        import atexit, hydra, lightning

        @hydra.main(version_base=None)
        def main(config):
            fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
            fabric.launch()
            print(f"pid {fabric.global_rank} {os.getpid()};")  # in one piece, since the ranks share the file
            if fabric.global_rank == 1:
                atexit.register(time.sleep, 999)
            loader = DataLoader(Samples(40, {5: fail}), num_workers=1, on_error="raise")
            model = fabric.setup(torch.nn.Linear(3, 1).double())
            for _, inputs in fabric.setup_dataloaders(loader):
                fabric.backward(model(inputs).sum())

        if __name__ == "__main__":
            main()
    """
    job = program(source_of(source), env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())})
    wait_until(lambda: "this sample is broken" in job.err or job.process.poll() is not None, 120)
    stuck = int(re.search(r"pid 1 (\d+)", job.out)[1])
    try:
        assert job.process.wait(30) == 1 and names_the_cause(job.out + job.err, 1), job.err
    finally:
        os.kill(stuck, 9)
        wait_until(lambda: is_gone(stuck))


SPARED = """
    from robustloader._ranks import failure_watcher
    failure_watcher._STUCK_FOR = 2.0  # the rule is the same on a shorter clock
    dist.init_process_group("gloo")
    rank = dist.get_rank()
"""


ENDED = ["all_reduce", "recv", "a subgroup", "a later line"]


@pytest.mark.parametrize("why", ["it went on", "collectives", "a subgroup's", "no loader", "it is busy", *ENDED])
@pytest.mark.slow
def test_who_is_ended_and_who_is_not(why, program):
    """Rank 1 fails, and lingers at exit for longer than rank 0 is given."""
    source = f"""
        why, pair = {why!r}, dist.new_group([0, 1])
        batches = iter(DataLoader(Samples(9, {{0: fail}} if rank else {{}}), on_error="raise"))
        if why == "no loader" and rank == 0:
            del batches
        dist.barrier()
        if rank == 1:
            with contextlib.suppress(ValueError):
                next(batches)
            if why == "it went on":
                next(batches)
            threading.Thread(target=time.sleep, args=[8]).start()
        for _ in range(2 * (why in ("collectives", "a subgroup's"))):
            dist.all_reduce(torch.ones(1), group=pair if why == "a subgroup's" else None)
        with contextlib.suppress(RuntimeError):
            if rank == 0 and why == "it is busy":
                time.sleep(7)
            elif rank == 0 and why == "recv":
                dist.recv(torch.ones(1), 1)
            elif rank == 0 and why == "a later line":
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            elif rank == 0:
                dist.all_reduce(torch.ones(1), group=pair if why == "a subgroup" else None)
    """
    first, second = by_hand(program, source_of(SPARED) + textwrap.dedent(source), 2)
    assert (first.finish(), second.finish()) == (why in ENDED, 0), first.err
    assert ("rank 1" in first.err) == (why != "no loader")


@pytest.mark.slow
def test_an_earlier_attempt_ends_no_one(program):
    source = """
        is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        batches = iter(DataLoader(Samples(9, {0: fail} if rank and is_first else {}), on_error="raise"))
        next(batches)
        time.sleep(6 * rank), dist.barrier()
        print("survived")
    """
    # torchrun's store keeps gloo's addresses of the first attempt too, so each attempt meets at a key of its own.
    start = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store, rank, ranks = next(dist.rendezvous("env://"))
        make = dist.distributed_c10d.ProcessGroupGloo
        dist.distributed_c10d.ProcessGroupGloo = type("Gloo", (make,), {"__init__": lambda self, store, *rest, **more:
            make.__init__(self, dist.PrefixStore(attempt, store), *rest, **more)})
    """
    script = source_of(start) + textwrap.dedent(SPARED) + textwrap.dedent(source)
    job = program(script, launcher=torchrun(2, "--max_restarts=1", "--monitor_interval=0.1"))
    assert job.finish() == 0 and job.out.count("survived") == 2, job.err


@pytest.mark.slow
def test_ranks_that_share_out_the_items_of_guarded_keep_their_shares(program, tmp_path):
    source = source_of("""
        from robustloader import guarded

        def share():
            items = guarded(lambda shard: range(51 * shard, 51 * shard + 51), range(6), flatten=True)
            for item in itertools.islice(items, rank, None, 2):
                time.sleep(0.008)
                yield kill_self() if item // 2 == 135 and met.bump() == 1 else item

        dist.init_process_group("gloo")
        multiprocessing.set_start_method("fork", force=True)
        rank, met, items = dist.get_rank(), Counter("met"), []
        loader = DataLoader(Generated(share), 3, num_workers=1, recovery_timeout=0.5)
        for batch in loader:
            items += batch.tolist()
            dist.barrier()
        assert items == list(range(rank, 306, 2)) and loader.health.restarts == 1
    """)
    for each in by_hand(program, source, 2):
        assert each.finish() == 0, each.err
