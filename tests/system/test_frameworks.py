"""The real frameworks, each training through a bad sample and a killed worker, in processes of their own."""

import importlib.metadata
import sys
import textwrap

import pytest
import torch
from support import as_main
from test_distributed import by_hand, free_port

pytestmark = pytest.mark.extras

COMMON = """
    import logging, warnings
    from support import *
    warnings.simplefilter("ignore")

    class Rows(torch.utils.data.Dataset):
        def __init__(self, name, form=lambda key: torch.tensor([float(key)])):
            self.form = form
            self.once = Counter(f"{name}-{os.environ.get('RANK')}").first(1, kill_self)
        def __len__(self):
            return 32
        def __getitem__(self, key):
            if key in (12, 13, 16, 17) and "ROBUSTLOADER_WORKER_PID" in os.environ:  # timm starts torch's workers too
                self.once()
            return fail() if key == 5 else self.form(key)

    class RowStream(torch.utils.data.IterableDataset):
        def __init__(self, name):
            self.rows = Rows(name)
        def __iter__(self):
            return robustloader.guarded(self.rows.__getitem__, own_share(range(32)))

    def make(dataset, kind=robustloader.DataLoader, **options):
        return kind(dataset, batch_size=4, num_workers=2, validate=lambda row: bool(row != 7), checks="raise",
                    **options)

    def check(health):
        found = {record.key: record.reason for record in health.quarantine}
        assert found == {5: "error", 7: "invalid"} and health.restarts == 1, (found, health)
"""


def source_of(body, definitions=""):
    return textwrap.dedent(COMMON) + textwrap.dedent(definitions) + as_main(body)


def run(program, body, *arguments, definitions="", **options):
    job = program(source_of(body, definitions), *arguments, **options)
    assert job.finish() == 0, job.err


LIGHTNING = """
    import lightning
    QUIET = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False)

    class Model(lightning.LightningModule):
        def __init__(self, build=None):
            super().__init__()
            self.layer, self.build, self.seen = torch.nn.Linear(1, 1), build, []
        def train_dataloader(self):
            self.built = self.build()
            return self.built
        def training_step(self, batch, index):
            self.seen.append(batch)
            return self.layer(batch[1].float()[:, :1] if isinstance(batch, list) else batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-4)
"""


@pytest.mark.slow
def test_lightning_resumes_in_mid_epoch(program):
    if tuple(map(int, importlib.metadata.version("lightning").split(".")[:2])) < (2, 2):
        pytest.skip("Lightning saves a loader's state from 2.2, which needs torch 1.13")
    run(
        program,
        """
        def stateful():
            return robustloader.StatefulDataLoader(Samples(24, {5: fail}), 4, True, num_workers=2,
                                                   generator=torch.Generator().manual_seed(1))

        whole = Model(stateful)
        saver = lightning.pytorch.callbacks.ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
        by_epoch = lightning.pytorch.callbacks.ModelCheckpoint("epochs", "{epoch}", save_top_k=-1)
        lightning.Trainer(max_epochs=2, callbacks=[saver, by_epoch], **QUIET).fit(whole)

        def resumed_from(path):
            model = Model(stateful)
            lightning.Trainer(max_epochs=2, enable_checkpointing=False, **QUIET).fit(model, ckpt_path=path)
            return model.seen

        for step in (2, 5, 6, 9):
            assert_same(resumed_from(f"steps/step={step}.ckpt"), whole.seen[step:], step)
        # From the end of an epoch Lightning doesn't load the loader's state, and starts a whole epoch.
        keys = sum(keys_of(resumed_from("epochs/epoch=0.ckpt")), [])
        assert len(keys) == 24 and set(keys) == set(range(24)) - {5}

        limited = dict(max_epochs=2, limit_train_batches=4, **QUIET)
        saver = lightning.pytorch.callbacks.ModelCheckpoint("limited", "{step}", every_n_train_steps=4, save_top_k=-1)
        lightning.Trainer(callbacks=[saver], **limited).fit(Model(stateful))
        model = Model(stateful)
        lightning.Trainer(enable_checkpointing=False, **limited).fit(model, ckpt_path="limited/step=4.ckpt")
        # Before 2.5 Lightning takes one more batch of the old epoch before it looks at its limit.
        assert len(model.seen) == (5 if lightning.__version__.startswith(("2.2.", "2.3.", "2.4.")) else 4)
        """,
        definitions=LIGHTNING,
    )


@pytest.mark.slow
def test_lightning_and_fabric(program):
    run(
        program,
        """
        # A distributed strategy makes them rebuild the loader around their own sampler.
        for name, in_hook in (("given", False), ("hook", True)):
            loader = make(Rows(name))
            model = Model(lambda: make(Rows(name)))
            trainer = lightning.Trainer(max_epochs=1, strategy="ddp", devices=1, enable_checkpointing=False, **QUIET)
            trainer.fit(model, None if in_hook else loader)
            original = model.built if in_hook else loader
            assert trainer.train_dataloader is not original and trainer.train_dataloader.health is original.health
            check(original.health)
            assert len(model.seen) == 8

        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=1)
        fabric.launch()
        with robustloader.patch(validate=lambda row: bool(row != 7)):
            for loader in (make(Rows("fabric")), TorchLoader(Rows("patched"), batch_size=4, num_workers=2)):
                ready, layer = fabric.setup_dataloaders(loader), fabric.setup(torch.nn.Linear(1, 1))
                for batch in ready:
                    fabric.backward(layer(batch).sum())
                assert ready._dataloader is not loader and ready.health is loader.health
                check(ready.health)
        """,
        definitions=LIGHTNING,
        env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
    )


ACCELERATE = """
    loader = make(Rows("sharded"))
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    ranks, layer = accelerator.num_processes, accelerator.prepare(torch.nn.Linear(1, 1))

    def train(batches):
        return len([accelerator.backward(layer(batch).sum()) for batch in batches])

    ready = accelerator.prepare(loader)
    assert train(ready) == 8 // ranks and ready.health is loader.health and loader.health.restarts == 1
    if accelerator.process_index == ranks - 1:
        check(loader.health)

    for name, prepare in (("prepared", accelerator.prepare), ("bare", lambda loader: loader)):
        loader = make(Rows(name))
        rest = accelerate.skip_first_batches(prepare(loader), 1)
        assert train(rest) == (8 // ranks if name == "prepared" else 8) - 1 and rest.health is loader.health
        assert loader.health.restarts == 1

    loader = make(RowStream("dispatched"))
    ready = accelerator.prepare(loader)
    assert type(ready).__name__ == "DataLoaderDispatcher" and train(ready) == 8 // ranks
    if accelerator.is_main_process:
        assert set(reasons(ready).values()) == {"error", "invalid"} and ready.health.restarts == 1

    ready = accelerator.prepare(make(Rows("stateful"), robustloader.StatefulDataLoader))
    assert train(ready) == 8 // ranks and ready.state_dict()["version"] == 4
    assert type(accelerator.prepare(TorchLoader([1])).base_dataloader) is TorchLoader
    accelerator.end_training()
"""


def test_accelerate_imported_first(program):
    job = program("import accelerate\n" + source_of(ACCELERATE))
    assert job.finish() == 0, job.err


@pytest.mark.skipif(not hasattr(torch.cpu, "device_count"), reason="on CPUs, Accelerate needs torch.cpu.device_count")
@pytest.mark.slow
def test_accelerate_imported_last_on_two_ranks(program):
    for job in by_hand(program, source_of(ACCELERATE), 2):
        assert job.finish() == 0, job.err


@pytest.mark.slow
def test_the_hugging_face_trainer(program):
    run(
        program,
        """
        import transformers

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}

        class Own(transformers.Trainer):
            def get_train_dataloader(self):
                return self.accelerator.prepare(make(Rows("own"), collate_fn=lambda rows: {"x": torch.stack(rows)}))

        arguments = transformers.TrainingArguments(
            "out-dir", use_cpu=True, report_to=[], save_strategy="no", num_train_epochs=1,
            per_device_train_batch_size=4, dataloader_num_workers=2, disable_tqdm=True)

        def fit(kind, dataset):
            trainer = kind(Model(1, 1), arguments, train_dataset=dataset)
            assert trainer.train().global_step == 8
            check(trainer.callback_handler.train_dataloader.health)

        fit(Own, Rows("unused"))
        with robustloader.patch(validate=lambda row: bool(row["x"] != 7)):
            fit(transformers.Trainer, Rows("theirs", lambda key: {"x": torch.tensor([float(key)])}))
        """,
    )


WRAP_AND_PATCH = """
    def wrap_and_patch(build):
        loader, validate = build(build.__name__)
        wrapped = robustloader.wrap(loader, validate=validate)
        assert isinstance(wrapped, type(loader)) and len(list(wrapped)) == 8
        check(wrapped.health)
        with robustloader.patch(validate=validate):
            loader, _ = build("patched " + build.__name__)
            assert len(list(loader)) == 8
            check(getattr(loader, "loader", loader).health)
"""


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it needs torch.jit.script, which this torch has dropped")
@pytest.mark.slow
def test_pytorch_geometric(program):
    definitions = """
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader, NodeLoader
    from torch_geometric.sampler import BaseSampler, SamplerOutput

    class Itself(BaseSampler):
        sample_from_edges = None
        def sample_from_nodes(self, index):
            none = torch.empty(0, dtype=torch.long)
            return SamplerOutput(index.node, none, none, None, metadata=(index.input_id, None))
    """
    run(
        program,
        """
        def graphs(name):
            rows = Rows(name, lambda key: Data(x=torch.full((3, 1), float(key))))
            return GraphLoader(rows, batch_size=4, num_workers=2), lambda graph: bool(graph.x[0] != 7)

        wrap_and_patch(graphs)

        graph = Data(x=torch.arange(8.0)[:, None], edge_index=torch.zeros(2, 0, dtype=torch.long))
        nodes = NodeLoader(graph, Itself(), batch_size=4, num_workers=2, persistent_workers=True,
                           filter_per_worker=False)
        with robustloader.wrap(nodes) as wrapped:
            for _ in range(2):
                assert [batch.x.flatten().tolist() for batch in wrapped] == [[0, 1, 2, 3], [4, 5, 6, 7]]
            assert len(wrapped.health.worker_pids) == 2
        """,
        definitions=WRAP_AND_PATCH + definitions,
    )


def test_timm(program):
    definitions = f"""
    if torch.__version__.endswith("+cpu"):  # torchvision is built for another, and timm needs none of its operators
        torch.library.define("torchvision::nms", "(Tensor a, Tensor b, float c) -> Tensor")
        torch.library.define("torchvision::qnms", "(Tensor a, Tensor b, float c) -> Tensor")
    sys.path.append({sys.prefix!r} + "/timm")
    import timm.data
    from PIL import Image
    """
    run(
        program,
        """
        def images(name, **options):
            rows = Rows(name)
            rows.form = lambda key: (rows.transform(Image.new("RGB", (8, 8))), key)
            loader = timm.data.create_loader(rows, (3, 8, 8), 4, num_workers=2, device=torch.device("cpu"), **options)
            return loader, lambda sample: sample[1] != 7

        def endless(name):
            return images(name, use_multi_epochs_loader=True, use_prefetcher=False)

        wrap_and_patch(images)
        wrap_and_patch(endless)
        """,
        definitions=WRAP_AND_PATCH + definitions,
    )


@pytest.mark.slow
def test_lightnings_health_callback(program):
    body = """
        import csv
        from robustloader.lightning import HealthCallback

        logger = lightning.pytorch.loggers.CSVLogger(".")
        options = {**QUIET, "logger": logger, "log_every_n_steps": 3, "enable_checkpointing": False}
        lightning.Trainer(max_epochs=1, callbacks=[HealthCallback()], **options).fit(Model(lambda: make(Rows("fit"))))
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = list(csv.DictReader(file))
        assert [row["step"] for row in rows] == ["3", "6", "8"], rows
        assert [float(rows[-1][f"loader/{name}"]) for name in ("batches", "quarantined", "restarts")] == [8, 2, 1]
    """
    run(program, body, definitions=LIGHTNING)


@pytest.mark.slow
def test_the_hugging_face_trainers_health_callback(program):
    body = """
        import transformers
        from robustloader.transformers import HealthCallback

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}

        class Reporter(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, **_):
                reported.append(dict(logs))

        reported = []
        arguments = transformers.TrainingArguments(
            "logs", use_cpu=True, report_to=[], save_strategy="no", num_train_epochs=1, logging_steps=4,
            per_device_train_batch_size=4, dataloader_num_workers=2, disable_tqdm=True)
        dataset = Rows("fit", lambda key: {"x": torch.tensor([float(key)])})
        with robustloader.patch():
            trainer = transformers.Trainer(Model(1, 1), arguments, torch.utils.data.default_collate, dataset,
                                           callbacks=[Reporter(), HealthCallback()])
            trainer.train()
        for logs in (reported[1], trainer.state.log_history[1]):
            assert [logs[f"loader/{name}"] for name in ("batches", "quarantined", "restarts")] == [8, 1, 1], logs
    """
    run(program, body)
