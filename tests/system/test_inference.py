"""Under on_error="auto", a prediction belongs to its row, and validation in a training job goes on."""

import runpy
import textwrap

import pytest
import torch
from commands import command
from support import Generated, Rows, Samples, TorchLoader, as_main, fail, flat, notes_of, segfault
from test_distributed import free_port
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler, WeightedRandomSampler

import robustloader
from robustloader import DataLoader, RemoteError, StatefulDataLoader, WorkerDied
from robustloader._fetch import inference

BATCHES = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.fixture(autouse=True)
def _nothing_has_trained(monkeypatch):
    """As in a new process, whatever other tests have read."""
    monkeypatch.setattr(inference, "_has_trained", False)


def rows(*bad, fault=fail, length=12):
    return Rows(length, lambda key: fault() if key in bad else key)


def outcomes(loader, mode=torch.no_grad):
    """Each batch as a list, or the error in its place."""
    found = []
    with mode():
        batches = iter(loader)
        while True:
            try:
                found.append(next(batches).tolist())
            except StopIteration:
                return found
            except Exception as error:
                found.append(error.with_traceback(None))


def assert_refused(error, key, kind=ValueError):
    assert type(error) is kind, error
    for words in (f"sample {key}", 'on_error="replace"', "health.substituted"):
        assert words in notes_of(error)


def assert_only_the_second_batch_is_refused(loader, mode=torch.no_grad):
    first, error, last = outcomes(loader, mode)
    assert_refused(error, 5)
    assert [first, last] == BATCHES[::2] and loader.health.as_dict()["substituted"] == 0


def assert_goes_on(loader, mode=torch.no_grad):
    with mode():
        values = flat(loader)
    assert len(values) == 12 and set(values) == set(range(12)) - {5}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_bad_sample_is_raised_and_the_iterator_goes_on(mode, workers):
    with DataLoader(rows(5), 4, num_workers=workers, persistent_workers=bool(workers)) as loader:
        for _ in range(2):
            assert_only_the_second_batch_is_refused(loader, mode)
            assert not loader.health.quarantine and loader.health.substituted(1) == []


def test_enable_grad_in_inference_mode_is_not_training():
    with torch.inference_mode():
        assert_only_the_second_batch_is_refused(DataLoader(rows(5), 4), torch.enable_grad)


def test_every_way_to_make_a_loader(workers):
    options = {"dataset": rows(5), "batch_size": 4, "num_workers": workers}
    assert_only_the_second_batch_is_refused(StatefulDataLoader(**options))
    assert_only_the_second_batch_is_refused(robustloader.wrap(TorchLoader(**options)))
    with robustloader.patch():
        assert_only_the_second_batch_is_refused(TorchLoader(**options))


class OwnBatches:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": BatchSampler(SequentialSampler(range(12)), 4, False)},
        {"batch_sampler": BATCHES},
        {"batch_sampler": OwnBatches(BATCHES)},
        {"batch_size": 4, "sampler": list(range(12))},
        {"batch_size": 4, "sampler": DistributedSampler(range(12), 1, 0, shuffle=False)},
    ],
    ids=["batch sampler", "lists", "own batch sampler", "list", "distributed"],
)
def test_loaders_in_order(options, workers):
    assert_only_the_second_batch_is_refused(DataLoader(rows(5), num_workers=workers, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "sampler": DistributedSampler(range(12), 1, 0)},
        {"sampler": WeightedRandomSampler([1e9 if key == 5 else 1 for key in range(12)], 12, replacement=False)},
        {"batch_sampler": OwnBatches(BATCHES[::-1])},
    ],
    ids=["shuffled", "distributed", "bad sample first", "own batch sampler"],
)
def test_a_shuffled_loader_goes_on(options):
    assert_goes_on(DataLoader(rows(5), **options))


def test_a_stream_goes_on():
    assert_goes_on(DataLoader(Generated(lambda: robustloader.guarded(rows(5).load, range(12))), 4))


def test_a_batch_with_no_good_sample_gets_no_spares(workers):
    first, second, last = outcomes(DataLoader(rows(*range(8)), 4, num_workers=workers, retries=0, max_bad=1))
    assert_refused(first, 0)
    assert_refused(second, 4)
    assert "Also bad in this batch: 5-7" in notes_of(second) and last == BATCHES[2]


@pytest.mark.parametrize(
    ("fault", "options", "kind"),
    [
        (lambda: None, {}, TypeError),
        (lambda: -1, {"validate": lambda row: row >= 0}, ValueError),
        (lambda: next(iter(())), {}, RemoteError),
        (segfault, {"num_workers": 1}, WorkerDied),
    ],
    ids=["none", "invalid", "stop", "crash"],
)
def test_other_kinds_of_bad_sample(fault, options, kind):
    first, error, last = outcomes(DataLoader(rows(5, fault=fault), 4, **options))
    assert_refused(error, 5, kind)
    assert [first, last] == BATCHES[::2]


def test_a_fault_that_passes_raises_nothing(counter, workers):
    loader = DataLoader(Samples(12, {5: counter().first(2, fail)}), 4, num_workers=workers)
    with torch.no_grad():
        assert [keys.tolist() for keys, _ in loader] == BATCHES


def test_replace_never_raises(workers):
    loader = DataLoader(rows(5), 4, num_workers=workers, on_error="replace")
    assert_goes_on(loader)
    assert loader.health.substituted(1) == [1]


@pytest.mark.parametrize(("fault", "kind"), [(fail, ValueError), (segfault, None)], ids=["error", "crash"])
def test_a_sample_in_quarantine_raises(fault, kind):
    loader = DataLoader(rows(5, fault=fault), 4, num_workers=1, on_error="replace")
    assert_goes_on(loader)
    loader.on_error = "auto"
    first, error, last = outcomes(loader)
    assert isinstance(error, kind or robustloader.LoaderError) and "on_error" in notes_of(error)
    assert [first, last] == BATCHES[::2]


def test_a_sample_that_a_scan_accepted_raises(tmp_path):
    (tmp_path / "marked.py").write_text(
        "class Data:\n"
        "    robustloader_id = 'v1'\n"
        "    def __len__(self): return 12\n"
        "    def __getitem__(self, key): return 1 / 0 if key == 5 else key\n"
    )
    assert command("scan", "marked.py:Data", "--log-dir", "logs", "--accept", "--json", cwd=tmp_path).json["accepted"]
    dataset = runpy.run_path(str(tmp_path / "marked.py"))["Data"]()
    first, error, last = outcomes(DataLoader(dataset, 4, log_dir=tmp_path / "logs"))
    assert_refused(error, 5, RemoteError)
    assert "ZeroDivisionError" in str(error) and "in quarantine" in notes_of(error) and [first, last] == BATCHES[::2]


def test_validation_after_training_goes_on_with_a_warning(workers, caplog):
    list(DataLoader(rows(), 4, shuffle=True))
    assert_goes_on(DataLoader(rows(5), 4, num_workers=workers))
    (warning,) = [record.getMessage() for record in caplog.records if record.kind == "notice"]
    assert "predictions" in warning and "health.substituted" in warning and "skip" not in warning


def test_a_loop_in_order_with_gradients_goes_on():
    assert_goes_on(DataLoader(rows(5), 4), torch.enable_grad)


def test_an_unchanged_script(tmp_path):
    (tmp_path / "predict.py").write_text(
        "import torch\n"
        "class Data:\n"
        "    def __len__(self): return 12\n"
        "    def __getitem__(self, key): return 1 / 0 if key == 5 else key\n"
        "with torch.no_grad():\n"
        "    list(torch.utils.data.DataLoader(Data(), 4))\n"
    )
    done = command("run", "predict.py", cwd=tmp_path)
    assert done.status == 1 and "ZeroDivisionError" in done.err and 'on_error="replace"' in done.err, done.err


# The frameworks

COMMON = """
    import contextlib, warnings
    from support import *
    from robustloader import DataLoader
    warnings.simplefilter("ignore")

    def load(key):
        return fail() if key == 5 else {"x": torch.tensor([float(key)])}

    def keys():
        return robustloader.guarded(load, own_share(range(12)))

    def items():
        return map(load, own_share(range(12)))

    ROWS = Rows(12, load)
    DATASETS = [ROWS, Generated(keys), Generated(items)]

    @contextlib.contextmanager
    def refused():
        try:
            yield
        except ValueError as error:
            assert "broken" in str(error) and 'on_error="replace"' in notes_of(error), notes_of(error)
        else:
            raise AssertionError("nothing was raised")
"""


def run(program, body, **options):
    job = program(textwrap.dedent(COMMON) + as_main(body), **options)
    assert job.finish() == 0, job.err


@pytest.mark.extras
@pytest.mark.slow
def test_lightning(program):
    run(
        program,
        """
        import lightning, pytorch_lightning

        def model_of(library):
            class Model(library.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.layer, self.checked = torch.nn.Linear(1, 1), 0
                def training_step(self, batch, index):
                    return self.layer(batch["x"]).sum()
                def validation_step(self, batch, index):
                    self.checked += len(batch["x"])
                test_step = validation_step
                def predict_step(self, batch, index):
                    return batch["x"][:, 0]
                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters(), 1e-4)
            return Model()

        QUIET = dict(accelerator="cpu", devices=1, max_epochs=1, logger=False, enable_progress_bar=False,
                     enable_model_summary=False, enable_checkpointing=False)

        def predictions_raise():
            for workers in (0, 2):
                for dataset in DATASETS:
                    with refused():
                        trainer.predict(model, DataLoader(dataset, 4, num_workers=workers))
                with robustloader.patch(), refused():
                    trainer.predict(model, TorchLoader(ROWS, 4, num_workers=workers))

        def validation_goes_on():
            model.checked = 0
            trainer.validate(model, DataLoader(ROWS, 4), verbose=False)
            trainer.test(model, DataLoader(ROWS, 4, num_workers=2), verbose=False)
            assert model.checked == 24

        model, trainer = model_of(pytorch_lightning), pytorch_lightning.Trainer(**QUIET)
        validation_goes_on()
        model, trainer = model_of(lightning), lightning.Trainer(**QUIET)
        validation_goes_on()
        predictions_raise()

        # A distributed strategy rebuilds each loader around its own sampler.
        model, trainer = model_of(lightning), lightning.Trainer(strategy="ddp", **QUIET)
        trainer.fit(model, DataLoader(ROWS, 4, True), DataLoader(ROWS, 4, num_workers=2))
        assert model.checked == 8 + 12  # the sanity check, and the validation
        predictions_raise()
        validation_goes_on()
        for dataset in DATASETS:
            loader = DataLoader(dataset, 4, on_error="replace")
            assert len(flat(trainer.predict(model, loader))) == 12 and loader.health.substituted(1) == [1]

        class Predicts(pytorch_lightning.Callback):
            def on_train_end(self, *_):
                pytorch_lightning.Trainer(**QUIET).predict(model_of(pytorch_lightning), DataLoader(ROWS, 4))

        with refused():
            trainer = pytorch_lightning.Trainer(callbacks=[Predicts()], limit_val_batches=0, **QUIET)
            trainer.fit(model_of(pytorch_lightning), DataLoader(ROWS, 4, True))

        # A loop that catches the error gets no substitute later, though a run of bad keys spans two batches.
        class Catches(lightning.LightningModule):
            def predict_step(self, *_):
                stream = Generated(lambda: robustloader.guarded(lambda k: fail() if k in (3, 4) else k, range(12)))
                loader = DataLoader(stream, 4)
                batches = iter(loader)
                with refused():
                    next(batches)
                with contextlib.suppress(robustloader.LoaderError):
                    raise AssertionError(next(batches))
                assert flat(batches) == [8, 9, 10, 11] and loader.health.substituted(0) == []
                return "checked"

        assert lightning.Trainer(**QUIET).predict(Catches(), TorchLoader([0])) == ["checked"]
        """,
        env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
    )


@pytest.mark.extras
@pytest.mark.slow
def test_accelerate_and_the_hugging_face_trainer(program):
    run(
        program,
        """
        import accelerate, transformers

        accelerate.PartialState(cpu=True)
        for workers in (0, 2):
            for shuffle in (False, True):
                loader = DataLoader(Rows(24, lambda key: load(key % 4 + 2 * (key >= 16))), 4, shuffle,
                                    num_workers=workers, retries=0)
                shard = accelerate.data_loader.prepare_data_loader(loader, num_processes=2, process_index=1)
                for ready in (shard, accelerate.skip_first_batches(shard, 1)):
                    with torch.no_grad(), contextlib.nullcontext() if shuffle else refused():
                        list(ready)

        class Model(torch.nn.Linear):
            def forward(self, x):
                self.checked += len(x) * (not self.training)
                return {"loss": super().forward(x).sum(), "rows": x}

        class Own(transformers.Trainer):
            @torch.no_grad()
            def predict(self, dataset):
                return self.evaluation_loop(self.get_test_dataloader(dataset), "Prediction")

        def trainer_of(workers, kind=transformers.Trainer):
            arguments = transformers.TrainingArguments(
                "out-dir", use_cpu=True, report_to=[], save_strategy="no", num_train_epochs=1, disable_tqdm=True,
                per_device_train_batch_size=4, per_device_eval_batch_size=4, dataloader_num_workers=workers,
                eval_on_start=True, eval_strategy="epoch")
            model = Model(1, 1)
            model.checked = 0
            return kind(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)

        def predictions_raise(trainer):
            for dataset in DATASETS:
                with refused():
                    trainer.predict(dataset)

        with robustloader.patch():
            with torch.no_grad():  # so that nothing has been read with gradients on
                trainer = trainer_of(0)
                trainer.evaluate()
                assert trainer.model.checked == 12
            for workers in (0, 2):
                trainer = trainer_of(workers)
                predictions_raise(trainer)
                trainer.model.checked = 0
                assert trainer.train().global_step == 3
                trainer.evaluate()
                assert trainer.model.checked == 3 * 12  # at the start, after the epoch, and just now
                predictions_raise(trainer)
            predictions_raise(trainer_of(0, Own))
        with robustloader.patch(on_error="replace"):
            trainer.model.checked = 0
            trainer.predict(ROWS)
            assert trainer.model.checked == 12
        """,
    )
