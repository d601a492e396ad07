"""The code in docs/recipes.md, with the real libraries and real faults. `make test-recipes` runs it."""

import re
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)
PAGE = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (.+)\n\n```\w+\n((?s:.*?))```", PAGE, re.MULTILINE))
COMMON = """
    import itertools, pytest
    from support import *

    def with_a_kill(loader):
        seed_all()
        batches = with_kills(loader, [2])
        assert loader.health.restarts >= 1
        return batches
"""
# What comes before each recipe, and after it.
SCRIPTS = {
    "torchvision": (
        """
        from PIL import Image
        from torchvision.datasets import ImageFolder
        from torchvision.datasets.folder import default_loader
        from torchvision.transforms import Compose, RandomCrop, ToTensor
        os.makedirs("pictures/a")
        for key in range(160):
            Image.effect_noise((64, 64), 50).save(f"pictures/a/{key:03}.jpg")
        transform = Compose([RandomCrop(32), ToTensor()])
        """,
        """
        plain = ImageFolder("pictures", transform)
        assert_same(with_a_kill(loader), clean_run(plain, batch_size=16, shuffle=True, num_workers=2))
        os.truncate("pictures/a/007.jpg", 900), os.remove("pictures/a/100.jpg")
        assert len(list(loader)) == 10 and set(reasons(loader)) == {7, 100} and dataset.loader.cache_info().hits > 150
        """,
    ),
    "LeRobot": (
        """
        from lerobot.datasets.lerobot_dataset import LeRobotDataset
        camera = {"dtype": "video", "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
        features = {"observation.images.top": camera, "action": {"dtype": "float32", "shape": (2,), "names": None}}
        recorder = LeRobotDataset.create("me/robot", 10, features, root="robot", vcodec="h264")
        recorder.meta.update_chunk_settings(video_files_size_in_mb=0.001)  # a file for each episode
        for episode in range(4):
            for step in range(20):
                frame = np.random.randint(0, 255, (64, 64, 3), np.uint8)
                recorder.add_frame({"observation.images.top": frame, "action": np.ones(2, np.float32), "task": "reach"})
            recorder.save_episode()
        recorder.finalize()
        """,
        """
        assert_same(with_a_kill(loader), clean_run(dataset, batch_size=8, shuffle=True, num_workers=2))
        os.truncate(dataset.root / dataset.meta.get_video_file_path(2, "observation.images.top"), 100)
        assert len(list(loader)) == 10 and set(reasons(loader)) == set(range(40, 60))
        """,
    ),
    "webdataset": (
        """
        import webdataset as wds
        for shard in range(4):
            with wds.TarWriter(f"shard-{shard}.tar") as writer:
                for key in range(40 * shard, 40 * shard + 40):
                    writer.write({"__key__": str(key), "cls": key})
        """,
        """
        assert sorted(sum(keys_of(with_a_kill(loader)), [])) == list(range(160))
        Path("shard-1.tar").write_bytes(b"no archive" * 200)
        assert sorted(sum(keys_of(loader), [])) == [*range(40), *range(80, 160)]
        assert list(reasons(loader)) == ["shard-1.tar"]
        """,
    ),
    "Hugging Face datasets": (
        """
        import json
        from datasets import load_dataset
        for part in range(4):
            lines = [json.dumps({"id": 40 * part + at}) for at in range(40)]
            Path(f"part-{part}.jsonl").write_text("\\n".join(lines))
        """,
        """
        assert_same(with_a_kill(loader), clean_run(rows, batch_size=4, num_workers=2))
        Path("part-2.jsonl").write_text("{broken")
        with pytest.raises((robustloader.StreamBroken, ValueError)):
            list(loader)
        """,
    ),
    "Mosaic Streaming and litdata": (
        """
        from streaming import MDSWriter, StreamingDataLoader, StreamingDataset
        with MDSWriter(out="shards", columns={"id": "int"}, size_limit=512) as writer:
            for key in range(160):
                writer.write({"id": key})
        """,
        """
        assert sorted(flat(batch["id"] for batch in with_a_kill(loader))) == list(range(160))
        assert not loader.health.as_dict()["inexact_recoveries"]
        """,
    ),
    "lhotse": (
        """
        import soundfile
        from lhotse import CutSet, Recording
        from lhotse.dataset import DynamicBucketingSampler, UnsupervisedWaveformDataset
        for key in range(60):
            soundfile.write(f"{key}.wav", np.random.uniform(-1, 1, 8000 + 100 * key), 16000)
        cuts = CutSet.from_cuts(Recording.from_file(f"{key}.wav").to_cut() for key in range(60))
        """,
        """
        clean = [batch["audio"] for batch in clean_run(loader.dataset, batch_size=None, sampler=sampler, num_workers=2)]
        assert_same([batch["audio"] for batch in with_a_kill(loader)], clean)
        Path("7.wav").write_bytes(b"no sound")
        sampler.set_epoch(1)
        batches = list(loader)
        assert len(batches) == len(list(sampler)) and len(loader.health.quarantine) == 1
        assert "7" not in [cut.id for batch in batches for cut in batch["cuts"]]
        """,
    ),
    "A replay buffer": (
        """
        paths = [f"{key}.npy" for key in range(200)]
        for key, path in enumerate(paths):
            np.save(path, key)
        os.truncate("7.npy", 20)
        """,
        """
        seen = set()
        for index, batch in enumerate(itertools.islice(loader, 150)):
            seen.update(batch.tolist())
            if index == 20:
                kill(loader.health.worker_pids[0])
        assert seen == set(range(200)) - {7} and loader.health.restarts == 1
        assert ["7.npy" in str(record.key) for record in loader.health.quarantine] == [True]
        """,
    ),
    "Prediction": (
        """
        dataset, model = Rows(40, lambda key: fail() if key in (3, 20) else key), torch.square
        """,
        """
        assert results == {key: key**2 for key in range(40) if key not in (3, 20)} and set(reasons(loader)) == {3, 20}
        """,
    ),
}
IN_A_KERNEL = """
    from jupyter_client.manager import KernelManager
    manager = KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(100)
        for cell in ("from support import *", sys.argv[1], "assert flat(loader) == [key**2 for key in range(40)]"):
            reply = client.execute_interactive(cell, timeout=200)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
"""


def succeed(program, folder, *parts, arguments=()):
    source = "\n".join(map(textwrap.dedent, (COMMON, *parts)))
    job = program(source, *arguments, env={"HF_HOME": str(folder / "hub"), "HF_DATASETS_OFFLINE": "1"})
    assert job.finish() == 0, job.err[-5000:]


def test_every_recipe_is_run():
    assert set(RECIPES) == {*SCRIPTS, "Notebooks", "Ultralytics"}  # the last in test_ultralytics.py


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_recipe(program, tmp_path, name):
    before, after = SCRIPTS[name]
    succeed(program, tmp_path, before, RECIPES[name], after)


def test_notebooks(program, tmp_path):
    succeed(program, tmp_path, IN_A_KERNEL, arguments=[RECIPES["Notebooks"]])
