"""Mosaic Streaming and litdata, from local folders, against torch's loader and their own."""

import os
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from support import as_main

LIBRARIES = os.path.join(sys.prefix, "streaming-libraries")
pytestmark = [
    pytest.mark.extras,
    pytest.mark.slow,
    pytest.mark.skipif(not os.path.isdir(LIBRARIES), reason="the Makefile installs these libraries"),
]

COMMON = f"""
    import copy, gc, glob, io, itertools, shutil, warnings
    import pytest
    from support import *
    warnings.simplefilter("ignore")
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    HOME = os.environ["HOME"] = os.getcwd()  # for litdata's cache
    if torch.__version__.endswith("+cpu"):  # torchvision is built for another, and none of its operators is needed
        torch.library.define("torchvision::nms", "(Tensor a, Tensor b, float c) -> Tensor")
        torch.library.define("torchvision::qnms", "(Tensor a, Tensor b, float c) -> Tensor")
    sys.path += [{sys.prefix!r} + "/timm", {LIBRARIES!r}]

    SIZE, OPTIONS = 94, dict(batch_size=4, num_workers=2)
    names = (f"file{{number}}" for number in range(1000))

    def augmented(dataset, sample):
        dataset.loads.bump()
        dataset.faults.get(sample["id"], lambda: None)()
        return {{"id": sample["id"], "noise": torch.rand(()) + random.random()}}

    def equipped(dataset, faults):
        dataset.faults, dataset.loads = faults or {{}}, Counter(next(names))
        return dataset

    def once(fault):
        return Counter(next(names)).first(1, fault)

    def build(kind, dataset, **options):
        seed_all()
        return kind(dataset, **{{**OPTIONS, **options}})

    def epochs_of(loader, epochs=3):
        return [list(loader) for _ in range(epochs)]

    def ids_in(batches):
        return [key for batch in batches for key in batch["id"].tolist()]

    def saved(state):
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    def refuse():
        raise ConnectionResetError("the storage has gone")
"""

MOSAIC = """
    import streaming
    from streaming.base import dataset as library
    from streaming.base.shared import prefix
    TheirLoader = streaming.StreamingDataLoader

    # Its names in shared memory are the host's, and it would give the same to two tests that start together.
    def own_path(number, name, job=os.environ.setdefault("JOB", str(os.getpid()))):
        return f"mosaic{job}_{number:06}_{name}"
    library._get_path = prefix._get_path = own_path

    class Rows(streaming.StreamingDataset):
        def __getitem__(self, key):
            return augmented(self, super().__getitem__(key))

    def write():
        with streaming.MDSWriter(out="data", columns={"id": "int", "pad": "bytes"}, size_limit=2048) as writer:
            for key in range(SIZE):
                writer.write({"id": key, "pad": bytes(150)})

    def rows(faults=None, kind=Rows, **options):
        return equipped(kind(**{"local": "data", "shuffle": True, "batch_size": 4, **options}), faults)

    def spoil():
        os.truncate("data/shard.00003.mds", 10)
"""

LITDATA = """
    import litdata
    from litdata.streaming import Cache
    TheirLoader = litdata.StreamingDataLoader

    class Rows(litdata.StreamingDataset):
        def __getitem__(self, key):
            return augmented(self, super().__getitem__(key))

    def write():
        os.mkdir("data")
        cache = Cache(HOME + "/data", chunk_size=10)
        for key in range(SIZE):
            cache[key] = {"id": key}
        cache.done()
        cache.merge()

    def rows(faults=None):
        return equipped(Rows(HOME + "/data", shuffle=True), faults)

    def spoil():
        path = Path("data/chunk-0-3.bin")
        path.write_bytes(b"\\xff" * path.stat().st_size)
"""

both = pytest.mark.parametrize("library", [MOSAIC, LITDATA], ids=["mosaic", "litdata"])


def source_of(library, body):
    return textwrap.dedent(COMMON) + textwrap.dedent(library) + as_main(body)


@pytest.fixture
def run(program):
    jobs = []

    def run(library, body):
        jobs.append(job := program(source_of(library, "write()\n" + textwrap.dedent(body))))
        assert job.finish() == 0, job.err
        return job

    yield run
    for job in jobs:
        job.close()
        clear_shared_memory(job.pid)


def clear_shared_memory(job):
    """And the lock files, which Mosaic never removes."""
    for folder in ("/dev/shm", tempfile.gettempdir()):
        for path in Path(folder).glob(f"mosaic{job}_*"):
            path.unlink(missing_ok=True)


@both
def test_a_clean_run_is_torchs_and_says_nothing(run, library):
    job = run(
        library,
        """
        for options in ({}, dict(persistent_workers=True), dict(num_workers=0)):
            expected = epochs_of(build(TorchLoader, rows(), **options))
            assert sorted(ids_in(expected[1])) == list(range(SIZE))
            for kind in (robustloader.DataLoader, robustloader.StatefulDataLoader):
                with build(kind, rows(), **options) as loader:
                    assert_same(epochs_of(loader), expected)
                    assert loader.dataset.loads.value == 3 * SIZE
        """,
    )
    assert job.err == ""


@both
@pytest.mark.parametrize("persistent", [False, True])
def test_kills_leave_no_trace(run, library, persistent):
    run(
        library,
        f"""
        OPTIONS["persistent_workers"] = {persistent}
        expected = epochs_of(build(TorchLoader, rows()))
        last = len(expected[0]) - 1
        for moments in ([[0], [], []], [[last - 6], [last], []], [[3, 4], [], [7, 12]], [[], [0, 9], [last - 2]]):
            with build(robustloader.DataLoader, rows()) as loader:
                assert_same([with_kills(loader, each) for each in moments], expected, str(moments))
                assert loader.health.restarts and not loader.health.as_dict().get("inexact_recoveries")

        for batch in (0, 1, last - 1, last):
            with build(robustloader.DataLoader, rows({{ids_in(expected[0][batch:])[0]: once(kill_self)}})) as loader:
                assert_same(epochs_of(loader), expected, str(batch))
                assert loader.health.restarts == 1

        keys, firsts = ids_in(expected[0]), Counter("firsts")
        faults = {{keys[0]: firsts.counting(lambda: None), keys[80]: once(kill_self)}}
        with build(robustloader.DataLoader, rows(faults)) as loader:
            assert_same(list(loader), expected[0])
            assert firsts.value == 1  # the epoch was not read again

        dying = once(kill_self)
        with build(robustloader.DataLoader, rows(), worker_init_fn=lambda _: dying()) as loader:
            assert_same(epochs_of(loader), expected)
        """,
    )


@both
def test_a_kill_after_epochs_that_were_left_early(run, library):
    run(
        library,
        """
        def parts(loader):
            return [list(itertools.islice(loader, batches)) for batches in (3, 24)]

        theirs = build(TorchLoader, rows(), persistent_workers=True)
        expected = [*parts(theirs), list(theirs)]
        with build(robustloader.DataLoader, rows(), persistent_workers=True) as loader:
            assert_same([*parts(loader), with_kills(loader, [2, 5])], expected)
        """,
    )


@both
def test_a_lost_supervisor_and_a_network_error_leave_no_trace(run, library):
    run(
        library,
        """
        expected = epochs_of(build(TorchLoader, rows()), 2)
        loader, batches = build(robustloader.DataLoader, rows()), []
        for batch in loader:
            batches.append(batch)
            if len(batches) == 5:
                kill(loader.health.supervisor_pid)
        assert_same([batches, list(loader)], expected)

        for workers in (2, 0):
            expected = epochs_of(build(TorchLoader, rows(), num_workers=workers), 2)
            faults = {ids_in(expected[0])[at]: Counter(next(names)).first(3, refuse) for at in (1, 50)}
            assert_same(epochs_of(build(robustloader.DataLoader, rows(faults), num_workers=workers), 2), expected)
        """,
    )


@both
@pytest.mark.parametrize("options", [{}, {"persistent_workers": True}, {"num_workers": 0}], ids=str)
def test_a_state_saved_after_a_kill_resumes_exactly(run, library, options):
    run(
        library,
        f"""
        OPTIONS.update({options})
        expected = sum(epochs_of(build(TorchLoader, rows())), [])
        loader, states, done = build(robustloader.StatefulDataLoader, rows({{40: once(kill_self)}} if
                                     OPTIONS["num_workers"] else None)), [], 0
        for epoch in range(2):
            for index, _ in enumerate(loader):
                done += 1
                if index == 6 and OPTIONS["num_workers"]:
                    kill(loader.health.worker_pids[epoch])
                if index in (0, 7, 16, 22, 23):
                    states.append((epoch, done, saved(loader.state_dict()), rng_states()))
            states.append((epoch + 1, done, saved(loader.state_dict()), rng_states()))
        loader.close()

        for epoch, done, state, rng in states:
            with build(robustloader.StatefulDataLoader, rows()) as loader:
                loader.load_state_dict(state)
                torch.set_rng_state(rng[2])
                first = with_kills(loader, [1] if OPTIONS["num_workers"] and done % 24 < 10 else [])
                assert_same(first + sum(epochs_of(loader, 2 - epoch), []), expected[done:], f"after {{done}}")
        """,
    )


@both
@pytest.mark.parametrize("way", ["wrap", "patch"])
def test_their_own_loader(run, library, way):
    job = run(
        library,
        f"""
        def protected(dataset, **options):
            loader = build(TheirLoader, dataset, **options)
            return robustloader.wrap(loader) if {way == "wrap"} else loader

        def state_after(loader, batches, moments=()):
            list(loader)
            for index, _ in enumerate(loader):
                if index in moments:
                    kill(loader.health.worker_pids[0])
                if index + 1 == batches:
                    return copy.deepcopy(loader.state_dict())

        for options in ({{}}, dict(persistent_workers=True)):
            expected = epochs_of(build(TheirLoader, rows(), **options))
            state = state_after(build(TheirLoader, rows(), **options), 11)
            theirs = build(TheirLoader, rows(), **options)
            theirs.load_state_dict(copy.deepcopy(state))
            rest = epochs_of(theirs, 2)

            with robustloader.patch() if {way == "patch"} else contextlib.nullcontext():
                loader = protected(rows(), **options)
                assert_same([with_kills(loader, each) for each in ([0, 13], [], [8])], expected)
                assert loader.health.restarts >= 3
                assert state_after(protected(rows(), **options), 11, [2]) == state
                loader = protected(rows(), **options)
                loader.load_state_dict(copy.deepcopy(state))
                assert_same([with_kills(loader, [1]), with_kills(loader, [4])], rest)
        """,
    )
    assert "can't protect" not in job.err and "Exception ignored" not in job.err


@both
def test_a_kill_loses_nothing_out_of_order_or_after_a_skipped_sample(run, library):
    run(
        library,
        """
        loader = build(robustloader.DataLoader, rows(), in_order=False)
        assert sorted(ids_in(with_kills(loader, [3, 10]))) == list(range(SIZE))

        bad = ids_in(build(TorchLoader, rows()))[9]
        for faults, validate in (({}, lambda row: row["id"] != bad), ({bad: fail}, None)):
            loader = build(robustloader.DataLoader, rows(faults), on_error="skip", validate=validate)
            assert sorted([bad, *ids_in(with_kills(loader, [6, 11]))]) == list(range(SIZE))
        """,
    )


@both
def test_their_own_state_counts_skipped_samples(run, library):
    run(
        library,
        """
        expected = list(build(TheirLoader, rows()))
        bad = [*ids_in(expected[2:3]), ids_in(expected[4:])[0]]
        loader = robustloader.wrap(build(TheirLoader, rows()), on_error="skip", max_bad=None,
                                   validate=lambda row: row["id"] not in bad)
        for index, _ in enumerate(loader):
            if index == 5:
                state = copy.deepcopy(loader.state_dict())
        loader = build(TheirLoader, rows())
        loader.load_state_dict(state)
        assert ids_in(loader) == ids_in(expected[7:])
        """,
    )


@both
def test_a_bad_shard_raises(run, library):
    run(
        library,
        """
        dataset = rows()
        spoil()
        loader = build(robustloader.DataLoader, dataset)
        with pytest.raises(Exception) as raised:
            list(loader)
        assert "A shard can't be read" in notes_of(raised.value), raised.value
        assert not loader.health.restarts and not loader.health.quarantine
        """,
    )


@both
def test_a_kill_under_spawn(run, library):
    run(
        library,
        """
        OPTIONS["persistent_workers"] = True
        expected = epochs_of(build(TorchLoader, rows()), 2)
        with build(robustloader.DataLoader, rows(), multiprocessing_context="spawn") as loader:
            assert_same([list(loader), with_kills(loader, [5])], expected)
        """,
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_mosaic_a_kill_at_the_barrier(run, persistent):
    run(
        MOSAIC,
        f"""
        OPTIONS["persistent_workers"] = {persistent}
        expected = epochs_of(build(TorchLoader, rows()))

        def dying(step, call):
            calls = Counter(next(names))

            def die_after(self, *arguments):
                result = getattr(Rows, step)(self, *arguments)
                return kill_self() if calls.bump() == call else result

            return type("Dying", (Rows,), {{step: die_after}})

        for step, call in (("_resume_incr_epoch", 1), ("_share_work", 1), ("_attach_work", 2), ("_get_work", 3)):
            with build(robustloader.DataLoader, rows(kind=dying(step, call))) as loader:
                assert_same(epochs_of(loader), expected, step)
                assert loader.health.restarts

        dataset = rows()
        for _ in range(3):  # these are dropped before or during their meetings
            iter(build(robustloader.DataLoader, dataset))
            gc.collect()
        assert sorted(ids_in(build(robustloader.DataLoader, dataset))) == list(range(SIZE))
        assert not glob.glob(f"/dev/shm/mosaic{{os.getpid()}}_*epoch_[sd]*")
        """,
    )


def test_mosaic_a_download_that_is_cut_short(run):
    run(
        MOSAIC,
        """
        expected = epochs_of(build(TorchLoader, rows()), 2)
        download = streaming.Stream._download_file

        def loader_with(fault):
            def faulty(self, name, *arguments):
                if name == "shard.00004.mds":
                    fault()
                return download(self, name, *arguments)

            streaming.Stream._download_file = faulty
            return build(robustloader.DataLoader, rows(remote=HOME + "/data", local=next(names)))

        for fault in (once(kill_self), Counter("refusals").first(3, refuse)):
            assert_same(epochs_of(loader_with(fault), 2), expected)
        with pytest.raises(ValueError, match="broken"):  # torch's loader would end the epoch short, or hang
            list(loader_with(fail))

        streaming.Stream._download_file = download
        os.remove("data/shard.00004.mds")
        with pytest.raises(ValueError) as raised:
            list(build(robustloader.DataLoader, rows()))
        assert "A shard can't be read" in notes_of(raised.value)
        """,
    )


def test_mosaic_behind_the_users_own_iter_is_loud(run):
    run(
        MOSAIC,
        """
        def wrapped():
            inner = rows()
            return Generated(lambda: inner)

        expected = epochs_of(build(TorchLoader, wrapped()), 2)
        loader = build(robustloader.DataLoader, wrapped())
        assert_same(epochs_of(loader, 2), expected)
        with pytest.raises(robustloader.StreamBroken, match="Mosaic"):
            with_kills(loader, [3])
        """,
    )


def test_mosaic_a_kill_in_one_of_two_ranks(program, tmp_path):
    source = source_of(
        MOSAIC,
        """
        rank, os.environ["LOCAL_WORLD_SIZE"] = int(os.environ["RANK"]), "2"
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
        if rank == 0:
            write()
            shutil.move("data", sys.argv[1])
        torch.distributed.barrier()
        expected = epochs_of(build(TorchLoader, rows(local=sys.argv[1] + "/data")))
        loader = build(robustloader.DataLoader, rows(local=sys.argv[1] + "/data"))
        assert_same([with_kills(loader, [1, 4] if epoch == rank else []) for epoch in range(3)], expected)
        assert loader.health.restarts == 2

        class Dying(Rows):
            def _resume_incr_epoch(self):
                place = super()._resume_incr_epoch()
                return kill_self() if torch.utils.data.get_worker_info().id else place

        with pytest.raises(robustloader.LoaderError) as raised:  # a rank may hear of the other's failure first
            list(build(robustloader.DataLoader, rows(kind=Dying, local=sys.argv[1] + "/data")))
        assert "barrier" in str(raised.value), raised.value
        torch.distributed.barrier()
        """,
    )
    name = f"{os.getpid()}ranks"
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "JOB": name} for rank in range(2)]
    jobs = [program(source, tmp_path, env=place) for place in places]
    try:
        assert [job.finish() for job in jobs] == [0, 0], [job.err for job in jobs]
    finally:
        clear_shared_memory(name)


@pytest.mark.wrong_data  # it seeds its choice of datasets alike in every epoch
def test_litdata_combined_datasets_are_exact_or_loud(run):
    run(
        LITDATA,
        """
        def combined():
            return build(TheirLoader, litdata.CombinedStreamingDataset([rows(), rows()], seed=3))

        expected, loader = epochs_of(combined()), robustloader.wrap(combined())
        assert_same(epochs_of(loader, 2), expected[:2])
        with contextlib.suppress(robustloader.StreamBroken):
            assert_same(with_kills(loader, [9]), expected[2])
        """,
    )
