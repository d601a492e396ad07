"""Replicas, overlapping shares and distributed checkpoints, in real jobs on gloo."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from support import as_main, wait_until
from test_distributed import by_hand, source_of, torchrun

START = """
    from robustloader import StatefulDataLoader, CheckFailed
    from robustloader._ranks import failure_watcher
    failure_watcher._INTERVAL = 0.15  # the same exchanges on a shorter clock
    from torch.utils.data import DistributedSampler, Subset
    multiprocessing.set_start_method("fork", force=True)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def gathered(value, group=None):
        values = [None] * dist.get_world_size(group)
        dist.all_gather_object(values, value, group)
        return values

    def epoch(loader, pause=0.02):
        return [(time.sleep(pause), dist.barrier(), batch.tolist())[-1] for batch in loader]

    def findings(dataset, *arguments, epochs=1, **options):
        events = []
        loader = DataLoader(dataset, *arguments, on_event=events.append, **options)
        for _ in range(epochs):
            epoch(loader)
        found = [event.details["finding"] + event.details["check"] for event in events if event.kind == "check"]
        return " ".join(sum(gathered(found), []))

    def augmented(key):
        return torch.tensor([key, random.random()], dtype=torch.float64)

    def bad_on(*which, key=37):
        return Rows(200, lambda each: fail() if each == key and rank in which else augmented(each))
"""
END = "\ndist.barrier()\n"


def script(body):
    return source_of(as_main(textwrap.dedent(START) + textwrap.dedent(body) + END))


def succeed(jobs):
    for job in jobs:
        assert job.finish() == 0, job.err
    return jobs


@pytest.mark.wrong_data
@pytest.mark.slow
def test_when_replicas_have_diverged(program):
    body = """
        def after_seeding(*arguments, **options):
            seed_all(next(seeds))
            return findings(*arguments, num_workers=2, **options)

        class Opaque:
            def __init__(self, content):
                self.content = content
            def tolist(self):
                return []

        import functools
        seeds = itertools.count()
        for key in (0, 37):
            text = after_seeding(bad_on(1, key=key), 4)
            assert "diverged_replicas" in text and f"batch {key // 4} of epoch 1" in text and "is broken" in text, text
        assert "diverged_replicas" in after_seeding(bad_on(0), 4, on_error="skip", seeding="sample")
        assert not after_seeding(bad_on(0, 1), 4, shuffle=True, epochs=2)
        assert not after_seeding(bad_on(1), 4, checks=None)
        assert not after_seeding(Rows(200, lambda key: fail() if (key, rank) == (37, 1) else key + 1000 * rank), 4)
        begins_alike = Rows(200, lambda key: fail() if (key, rank) == (37, 1) else key + 1000 * rank * (key > 20))
        assert not after_seeding(begins_alike, 4)
        def buried(samples):
            return functools.reduce(lambda inner, _: [inner], range(8), samples)

        own_keys = range(100 * rank, 100 * rank + 100)
        assert not after_seeding(bad_on(0), 4, sampler=own_keys, collate_fn=lambda each: Opaque(buried(each)))
        for bad, key in (((1,), 37), ((0, 1), 0)):  # after a peek on one rank
            events = []
            loader = DataLoader(bad_on(*bad, key=key), 4, on_event=events.append)
            if rank == 0:
                next(iter(loader))
            seed_all(next(seeds))
            epoch(loader)
            assert any(gathered(any(event.kind == "check" for event in events))) == (len(bad) == 1)
        for bad in ((1,), ()):  # the same loader again, once it is repaired
            seed_all()
            assert bool(findings(bad_on(*bad), 4)) == bool(bad)
    """
    succeed(by_hand(program, script(body), 2))


@pytest.mark.wrong_data
@pytest.mark.slow
def test_replicas_that_are_rolled_back_rebuilt_or_given_one_state(program):
    body = """
        def make(dataset=bad_on(0, 1), **options):
            seed_all()
            sampler = DistributedSampler(dataset, 1, 0)
            return StatefulDataLoader(dataset, 4, sampler=sampler, num_workers=1, checks="raise", **options)

        loader = make(lockstep=True)
        state = loader.state_dict()
        for number in range(2):
            loader.load_state_dict(state)
            seed_all(number)
            epoch(loader)

        loader, resumed = make(), make()
        list(itertools.islice(batches := iter(loader), 5))
        resumed.load_state_dict(gathered(loader.state_dict())[0])
        assert f"state of rank {rank}" in resumed.state_dict()
        assert epoch(resumed) == epoch(batches)

        events = []
        for number in range(12):
            seed_all(number)
            epoch(DataLoader(bad_on(1, key=19), 4, sampler=range(20), on_event=events.append))
        assert any(gathered(any(event.kind == "check" for event in events)))
    """
    succeed(by_hand(program, script(body), 2))


@pytest.mark.slow
def test_a_rank_whose_collective_has_raised_is_left_to_save_its_work(program):
    body = """
        failure_watcher._STUCK_FOR = 1
        batches = iter(DataLoader(bad_on(1), on_error="raise"))
        try:
            for _ in range(99):
                dist.all_reduce(next(batches))
        except RuntimeError:
            time.sleep(4)
            print("saved", flush=True)
            os._exit(0)
    """
    healthy, failed = by_hand(program, script(body), 2)
    assert failed.finish() == 1 and healthy.finish() == 0 and "saved" in healthy.out


@pytest.mark.parametrize("when", ["before", "as it connects"])
@pytest.mark.slow
def test_a_loader_that_starts_when_the_stores_host_goes(program, when):
    body = f"""
        from robustloader._platform import torch_internals
        if rank == 1:
            is_there = torch_internals.job_store_is_there
            dist.barrier()
            wait_until(lambda: not is_there())
            if {when != "before"}:
                torch_internals.job_store_is_there = lambda: True
            print(flat(DataLoader(range(3))), flush=True)
        else:
            dist.barrier()
            time.sleep(0.5)  # for the other rank to leave the barrier
        os._exit(0)
    """
    _, late = succeed(by_hand(program, script(body), 2))
    assert "[0, 1, 2]" in late.out and (when != "before" or "c10d" not in late.err)


@pytest.mark.parametrize("options", ["seeding='sample'", "autotune=True"])
def test_ranks_get_the_same_numbers_for_the_same_keys_only(program, options):
    body = f"""
        for keys in (range(12), range(12 * rank, 12 * rank + 12), [f"{{rank}}{{key}}" for key in range(12)]):
            seed_all()
            rows = Rows(24, lambda _: random.random())
            one, other = gathered(flat(DataLoader(rows, 4, sampler=keys, num_workers=rank, {options})))
            assert len({{*one, *other}}) == 12 * len(set(map(tuple, gathered(keys))))
            seed_all()
            assert flat(DataLoader(rows, 3, sampler=keys, {options})) == (one, other)[rank]
    """
    succeed(by_hand(program, script(body), 2))


@pytest.mark.wrong_data
@pytest.mark.slow
def test_when_ranks_overlap(program):
    body = """
        class Listed:
            def __init__(self, entries):
                self.entries = entries
            def __len__(self):
                return len(self.entries)
            def __getitem__(self, key):
                return key

        def found(entries, wrap=lambda each: each, **options):
            dataset = wrap(Listed(entries))
            return findings(dataset, 4, sampler=DistributedSampler(dataset, **options))

        def shuffled(entries, seed):
            return random.Random(seed).sample(list(entries), len(entries))

        names = [f"{number}.jpg" for number in range(300)]
        assert "has seed 1" in found(names[:200], seed=rank)
        assert not found(names[:202], seed=rank, shuffle=False)
        assert "Listed.entries has the same samples" in found(shuffled(names[:204], rank))
        assert "overlapping_ranks" in found(np.array(shuffled(names[:206], rank)), shuffle=False)
        assert not found(shuffled(names[:208], 5))
        assert not found([f"/host{rank}/{name}" for name in names[:210]])
        assert not found(shuffled([number % 5 for number in range(212)], rank))
        assert "Subset.indices" in found(names, lambda each: Subset(each, shuffled(range(300), rank)[:280]))

        rows = range(214)
        sampler, events = DistributedSampler(rows), []
        loader = DataLoader(rows, 4, sampler=sampler, on_event=events.append)
        if rank == 0:
            next(iter(loader))
        for number in (5, 6, 7):
            assert not any(gathered(len(events)))
            sampler.set_epoch(number - (number == 7 and 4 * rank))
            epoch(loader)
        assert any(gathered(len(events)))
    """
    succeed(by_hand(program, script(body), 2))


MESH = """
    from torch.distributed.device_mesh import init_device_mesh
    import torch.distributed.checkpoint as dcp

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    share, replicas = mesh["data"].get_local_rank(), mesh["tensor"].get_group()

    def make(dataset, kind=DataLoader, seed=0, **options):
        seed_all(share)
        sampler = None if isinstance(dataset, Generated) else DistributedSampler(dataset, 2, share, seed=seed)
        return kind(dataset, 4, sampler=sampler, num_workers=2, **options)
"""


@pytest.fixture
def on_a_mesh(program):
    pytest.importorskip("torch.distributed.device_mesh")
    return lambda body: program(script(textwrap.dedent(MESH) + textwrap.dedent(body)), launcher=torchrun(4))


@pytest.mark.wrong_data
@pytest.mark.slow
def test_a_mesh_keeps_its_replicas_alike_through_faults(on_a_mesh):
    body = """
        for seeding in ("worker", "sample"):
            loads, down = Counter(f"loads{seeding}{rank}"), Path(f"down{seeding}{rank}")

            def load(key):
                number = loads.bump()
                if number % 31 == 0 and rank in (1, 2):
                    kill_self()
                if number == 50 and rank == 3:
                    down.touch()
                if down.exists() and time.time() < down.stat().st_mtime + 1:
                    raise ConnectionError("the storage is down")
                return fail() if key in (37, 38) else augmented(key)

            loader = make(Rows(200, load), seeding=seeding, checks="raise")
            for number in range(2):
                loader.sampler.set_epoch(number)
                one, other = gathered(epoch(loader), replicas)
                assert one == other and len(one) == 25
            assert loader.health.restarts or rank not in (1, 2)

        events = []
        epoch(make(bad_on(3, key=list(make(range(200)).sampler)[9]), on_event=events.append))
        checks = [event.details["check"] for event in events if event.kind == "check"]
        assert checks == ["diverged_replicas"] * (rank == 2)

        for length, seeds, is_wrong in ((202, [0, 1, 0, 1], False), (204, [0, 0, 1, 1], True)):
            events = []
            epoch(make(range(length), seed=seeds[rank], on_event=events.append))
            assert any(gathered(len(events))) == is_wrong, events
    """
    job = on_a_mesh(body)
    assert job.finish() == 0, job.err


@pytest.mark.wrong_data
@pytest.mark.parametrize("place", [9, -1])
@pytest.mark.slow
def test_with_lockstep_a_replicas_own_bad_sample_ends_the_job(on_a_mesh, place):
    body = f"""
        try:
            epoch(make(bad_on(3, key=list(make(range(200)).sampler)[{place}]), lockstep=True))
        except (CheckFailed, RankFailed) as error:
            assert type(error) is (CheckFailed if rank == 2 else RankFailed)
            assert "rank 3" in str(error) and "this sample is broken" in str(error) and "diverged" in str(error)
        else:
            raise AssertionError("the epoch ended")
    """
    job = on_a_mesh(body)
    assert job.finish() == 0, job.err


@pytest.mark.slow
def test_a_mesh_resumes_from_distributed_checkpoints(on_a_mesh):
    body = """
        def items():
            return map(augmented, own_share(range(share, 80, 2)))

        def rest_of(loader, batches):
            return [batch.tolist() for batch in itertools.chain(batches, loader)]

        saves = [dcp.save, lambda *arguments, **options: dcp.async_save(*arguments, **options).result()]
        cases = itertools.product([Rows(80, augmented), Generated(items)], [3, None], saves)
        for number, (dataset, steps, save) in enumerate(cases):
            first, second = (make(dataset, StatefulDataLoader, checks=None) for _ in range(2))
            list(itertools.islice(batches := iter(first), steps))
            save({"loader": first, "nested": {"state": first.state_dict()}}, checkpoint_id=f"checkpoint{number}")
            rest = rest_of(first, batches)
            if number % 2:
                dcp.load({"loader": second}, checkpoint_id=f"checkpoint{number}")
            else:
                dcp.load(saved := {"nested": {"state": second.state_dict()}}, checkpoint_id=f"checkpoint{number}")
                second.load_state_dict(saved["nested"]["state"])
            assert rest_of(second, second if steps else ()) == rest, number
    """
    job = on_a_mesh(body)
    assert job.finish() == 0, job.err


@pytest.mark.slow
def test_a_distributed_checkpoint_on_another_number_of_ranks(program, tmp_path):
    pytest.importorskip("torch.distributed.device_mesh")
    body = f"""
        import json
        import torch.distributed.checkpoint as dcp

        folder, rows = {str(tmp_path)!r}, range(120)
        keyed = StatefulDataLoader(rows, 2, sampler=DistributedSampler(rows))
        stream = StatefulDataLoader(Generated(lambda: rows[rank::ranks]), 2)
        if ranks == 3:
            seen = flat(itertools.islice(keyed, 4))
            next(iter(stream))
            dcp.save(dict(keyed=keyed, stream=stream), checkpoint_id=folder)
        else:
            partly = dict(planner=dcp.DefaultLoadPlanner(allow_partial_load=True)) if ranks > 3 else dict()
            for name, loader, options, words in [
                ("stream", stream, partly, "world size was 3"),
                *[("keyed", keyed, dict(), "state of rank 3")] * (ranks > 3)
            ]:
                try:
                    dcp.load({{name: loader}}, checkpoint_id=folder, **options)
                except BaseException as error:
                    assert words in str(error), error
                else:
                    raise AssertionError(name)
            dcp.load(dict(keyed=keyed), checkpoint_id=folder, **partly)
            seen = flat(keyed)
        print(json.dumps(seen))
    """
    before, *afters = (
        [key for job in succeed(by_hand(program, script(body), ranks)) for key in json.loads(job.out.splitlines()[-1])]
        for ranks in (3, 2, 4)
    )
    assert all(sorted(before + after) == list(range(120)) for after in afters)


@pytest.mark.slow
def test_a_mesh_whose_failed_rank_sticks_at_exit_ends_within_a_minute(program):
    pytest.importorskip("torch.distributed.device_mesh")
    body = """
        if rank == 3:
            threading.Thread(target=time.sleep, args=[999]).start()
        for batch in make(Rows(200, lambda key: fail() if rank == 3 else key), on_error="raise"):
            for name in ("tensor", "data"):
                dist.all_reduce(torch.ones(1), group=mesh[name].get_group())
    """
    *healthy, failed = by_hand(program, script(textwrap.dedent(MESH) + textwrap.dedent(body)), 4)
    wait_until(lambda: "Traceback" in failed.err, 120)
    wait_until(lambda: all(job.process.poll() for job in healthy), 60)
    assert all("this sample is broken" in job.err for job in healthy)


def test_a_backend_with_no_store_is_left_alone(program):
    body = """
        dist.get_backend = lambda: "mpi"
        dist.distributed_c10d._get_default_store = lambda: os._exit(11)
        assert len(list(DataLoader(Generated(lambda: robustloader.guarded(int, range(8))), 2))) == 4
        try:
            iter(DataLoader(range(8), lockstep=True))
        except ValueError as error:
            print(error)
    """
    assert all("MPI" in job.out for job in succeed(by_hand(program, script(body), 2)))


@pytest.mark.linux_system
@pytest.mark.slow
@pytest.mark.parametrize("of_torchrun, share", [("", 1), ("LOCAL_WORLD_SIZE=2 LOCAL_RANK=0", 0.5)])
def test_the_cores_that_slurm_gives_to_a_wrapping_script(of_torchrun, share):
    """They are the rank's own, unless the script starts several."""
    if len(cores := os.sched_getaffinity(0)) < 2:
        pytest.skip("there is no mask to narrow")
    srun = {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NTASKS": "2", "SLURM_STEP_ID": "0"}
    rank = f"{sys.executable} -c 'from robustloader._tuning import cpus; print(cpus.cores().share)'"
    command = ["taskset", "-c", str(min(cores)), "bash", "-c", f"{of_torchrun} {rank}; true"]
    assert float(subprocess.check_output(command, env={**os.environ, **srun}, timeout=100)) == share
