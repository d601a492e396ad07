"""Resuming real jobs of several ranks: by hand under torchrun, and from the checkpoints of three frameworks."""

import textwrap
from importlib.metadata import version  # noqa: F401 (a skipif condition uses it)

import pytest
import torch
from support import as_main
from test_distributed import by_hand, torchrun
from test_frameworks import LIGHTNING

COMMON = """
    import itertools, pickle, warnings
    import torch.distributed as dist
    from support import *
    from robustloader import StatefulDataLoader
    warnings.simplefilter("ignore")

    exchanges = itertools.count()

    def of_all_ranks(value):
        # Not a gather: torch 2.0 deadlocks if the group is destroyed while gloo's thread frees a gather's tensors.
        store = dist.PrefixStore(f"exchange{next(exchanges)}", dist.distributed_c10d._get_default_store())
        store.set(str(dist.get_rank()), pickle.dumps(value))
        return [pickle.loads(store.get(str(rank))) for rank in range(dist.get_world_size())]

    def finish():
        dist.barrier()  # the others may still be reading from the store
        dist.destroy_process_group()

    def assert_ranks_differ(batches):
        first, second = of_all_ranks(torch.cat([rows for _, rows in batches]))
        assert not torch.isin(first, second).any()
"""


def succeed(jobs):
    for job in jobs:
        assert job.finish() == 0, job.err


@pytest.mark.slow
def test_from_three_ranks_to_two_and_then_one(program, tmp_path):
    body = """
        workers, steps, path = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
        dist.init_process_group("gloo")
        seed_all()

        def make(**place):
            sampler = torch.utils.data.DistributedSampler(range(101), **place)
            return StatefulDataLoader(Samples(101), 4, sampler=sampler, num_workers=workers, seeding="sample")

        def pairs_in(batches):
            return [(int(key), row.tolist()) for keys, rows in batches for key, row in zip(keys, rows)]

        loader = make()
        if path.exists():
            saved = torch.load(path)
            loader.load_state_dict(saved["loader"])
        else:
            saved = {"seen": [], "whole": sum(of_all_ranks(pairs_in(make())), [])}
            seed_all()
        saved["seen"] += sum(of_all_ranks(pairs_in(itertools.islice(loader, steps))), [])
        if dist.get_rank() == dist.get_world_size() - 1:
            torch.save({**saved, "loader": loader.state_dict()}, path)
        finish()
    """
    source, path = textwrap.dedent(COMMON) + as_main(body), tmp_path / "checkpoint.pt"
    for ranks, workers, steps in ((3, 2, 3), (2, 3, 4), (1, 0, 99)):
        succeed([program(source, workers, steps, path, launcher=torchrun(ranks))])
    saved = torch.load(path)
    assert sorted(key for key, _ in saved["seen"]) == list(range(101))
    assert len(saved["whole"]) == 102 and all(pair in saved["whole"] for pair in saved["seen"])


needs_lightnings_states = pytest.mark.skipif(
    "tuple(map(int, version('lightning').split('.')[:2])) < (2, 5)",
    reason="before 2.5, Lightning resumes at the end of an epoch in other ways",
)
ON_LIGHTNING = """
    def fit(seeding, ranks=2, path=None, callbacks=()):
        lightning.seed_everything(1, workers=True, verbose=False)
        model = Model(lambda: StatefulDataLoader(Samples(48), 4, num_workers=2, seeding=seeding, retries=1))
        trainer = lightning.Trainer(max_epochs=3, strategy="ddp", devices=1, num_nodes=ranks, callbacks=list(callbacks),
                                    enable_checkpointing=bool(callbacks), **QUIET)
        trainer.fit(model, ckpt_path=path)
        assert trainer.train_dataloader.retries == 1
        return model.seen

    Checkpoint, folder = lightning.pytorch.callbacks.ModelCheckpoint, Path(sys.argv[1])
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0")
"""


@pytest.mark.extras
@needs_lightnings_states
@pytest.mark.slow
def test_lightning_on_two_ranks_and_then_others(program, tmp_path):
    saving = """
        for seeding in ("worker", "sample"):
            by_step = Checkpoint(folder / seeding, "{step}", every_n_train_steps=2, save_top_k=-1)
            whole = fit(seeding, callbacks=[by_step, Checkpoint(folder / seeding, "{epoch}", save_top_k=-1)])
            for name, step in (("step=2", 2), ("step=6", 6), ("step=8", 8), ("epoch=0", 6)):
                rest = fit(seeding, path=folder / seeding / f"{name}.ckpt")
                assert keys_of(rest) == keys_of(whole[step:]), (seeding, name)
                assert_ranks_differ(rest)
                assert not torch.isin(whole[0][1], torch.cat([rows for _, rows in rest])).any()
                if seeding == "sample" or dist.get_rank() == 0:
                    assert_same(rest, whole[step:], name)
        torch.save(sum(keys_of(sum(of_all_ranks(whole[:2]), [])), []), folder / f"first{dist.get_rank()}")
    """
    on_three = """
        rest = of_all_ranks(fit("sample", 3, folder / "sample" / "step=2.ckpt"))
        keys = torch.load(folder / "first0") + [key for rank in rest for batch in keys_of(rank[:3]) for key in batch]
        assert set(keys) == set(range(48)) and len(keys) == 49 and len(rest[0]) == 3 + 4 + 4, keys_of(rest[0])
    """
    definitions = textwrap.dedent(COMMON) + textwrap.dedent(LIGHTNING) + textwrap.dedent(ON_LIGHTNING)
    succeed(by_hand(program, definitions + as_main(saving), 2, tmp_path))
    succeed(by_hand(program, definitions + as_main(on_three), 3, tmp_path))


@pytest.mark.extras
@needs_lightnings_states
@pytest.mark.slow
def test_lightning_resumes_a_stream_with_the_batch_that_it_had_read_ahead(program, tmp_path):
    body = """
        def fit(workers, path=None, callbacks=()):
            lightning.seed_everything(1, verbose=False)
            stream = Generated(lambda: map(Samples(24).__getitem__, own_share(range(24))))
            model = Model(lambda: StatefulDataLoader(stream, 4, num_workers=workers))
            saving = dict(callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
            lightning.Trainer(max_epochs=2, **saving, **QUIET).fit(model, ckpt_path=path)
            return model.seen

        torch.multiprocessing.set_start_method("fork", force=True)
        Checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
        for workers in (0, 2):
            folder = Path(sys.argv[1]) / str(workers)
            by_step = Checkpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
            whole = fit(workers, callbacks=[by_step])
            for step in (1, 3, 5, 6, 8):
                assert_same(fit(workers, folder / f"step={step}.ckpt"), whole[step:], f"{workers} {step}")
    """
    job = program(textwrap.dedent(COMMON) + textwrap.dedent(LIGHTNING) + as_main(body), tmp_path)
    assert job.finish() == 0, job.err


needs_cpu_ranks = pytest.mark.skipif(
    not hasattr(torch.cpu, "device_count"), reason="on CPUs, Accelerate needs torch.cpu.device_count"
)


@pytest.mark.extras
@needs_cpu_ranks
@pytest.mark.slow
def test_accelerate_on_two_ranks(program, tmp_path):
    body = """
        import accelerate
        from test_streams import Ordered

        def launch(dataset, options, seedable):
            config = accelerate.DataLoaderConfiguration(use_seedable_sampler=seedable)
            accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
            accelerate.utils.set_seed(1, device_specific=not seedable)
            return accelerator, accelerator.prepare(StatefulDataLoader(dataset, 4, num_workers=2, **options))

        def train(loader, first, save):
            seen = []
            for epoch in range(first, 3):
                for step, batch in enumerate(loader):
                    seen.append(batch)
                    save(len(seen), epoch + (step == 3))
                save(f"after {epoch}", epoch + 1)
            return seen

        for number, case in enumerate([
            (Samples(32), {"shuffle": True}, False),
            (Samples(32), {"shuffle": True, "seeding": "sample"}, True),
            (Ordered(Samples(32)), {}, False),
        ]):
            accelerator, loader = launch(*case)
            folder, epochs = Path(sys.argv[1], str(number)), {}

            def save(name, epoch):
                accelerator.save_state(folder / str(name))
                epochs[name] = epoch

            whole = train(loader, 0, save)
            dist.barrier()
            for name, step in ((1, 1), (4, 4), (6, 6), ("after 0", 4)):
                accelerator, loader = launch(*case)
                accelerator.load_state(folder / str(name))
                rest = train(loader, epochs[name], lambda *_: None)
                assert_same(rest, whole[step:], f"case {number}, {name}")
                assert_ranks_differ(rest)

        # A script that skips the batches itself still gets whole epochs afterwards.
        accelerator, loader = launch(Samples(32), {"shuffle": True, "seeding": "sample"}, True)
        accelerator.load_state(Path(sys.argv[1], "1", "1"))
        assert [len(list(each)) for each in (accelerator.skip_first_batches(loader, 1), loader)] == [3, 4]
        accelerator.end_training()
    """
    succeed(by_hand(program, textwrap.dedent(COMMON) + as_main(body), 2, tmp_path))


@pytest.mark.extras
@needs_cpu_ranks
@pytest.mark.slow
def test_the_hugging_face_trainer_on_two_ranks(program, tmp_path):
    for_workers = """
    def collate(samples):
        return dict(zip(("keys", "rows"), torch.utils.data.default_collate(samples)))
    """
    body = """
        import transformers

        class Model(torch.nn.Linear):
            def forward(self, keys, rows):
                seen.append([keys, rows])
                return {"loss": super().forward(rows.float()).sum()}

        class Own(transformers.Trainer):
            def get_train_dataloader(self):
                loader = StatefulDataLoader(Samples(32), 4, True, num_workers=2, collate_fn=collate, seeding="sample")
                return self.accelerator.prepare(loader)

        def fit(kind, folder, step=None):
            arguments = transformers.TrainingArguments(
                folder, use_cpu=True, report_to=[], save_steps=1, save_strategy="no" if step else "steps",
                num_train_epochs=3, per_device_train_batch_size=4, dataloader_num_workers=2, disable_tqdm=True,
                remove_unused_columns=False, ddp_backend="gloo")
            seen.clear()
            trainer = kind(Model(3, 1), arguments, collate, Samples(32))
            trainer.train(step and f"{folder}/checkpoint-{step}")
            dist.barrier()
            return list(seen)

        seen = []
        with robustloader.patch(seeding="sample"):
            for kind in (Own, transformers.Trainer):
                folder = f"{sys.argv[1]}/{kind.__name__}"
                whole = fit(kind, folder)
                for step in (2, 4, 7):
                    rest = fit(kind, folder, step)
                    assert keys_of(rest) == keys_of(whole[step:]), (kind, step)
                    assert_ranks_differ(rest)
        finish()
    """
    succeed(by_hand(program, textwrap.dedent(COMMON + for_workers) + as_main(body), 2, tmp_path))
