"""`robustloader run`, on scripts that never mention it."""

import json
import os
import signal
import sys

import pytest
from commands import assert_usage_error, command, events_in
from test_distributed import torchrun

RUN = ["-m", "robustloader", "run"]
TRAIN = """
import os, sys, torch

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, key):
        return os._exit(1) if key == 5 else key

def train(*_):
    loader = torch.utils.data.DataLoader(Data(), 4, num_workers=1)
    sys.stdout.write(f"{torch.cat(list(loader)).tolist()}\\n")
"""
PROTECTED = "[0, 1, 2, 3, 4, 6, 7]\n"
SKIP = [*RUN, "--on-error", "skip", "--log-dir=logs"]
MAIN = 'if __name__ == "__main__":\n    '


def ranks_in(folder):
    return sorted(event["rank"] for event in events_in(folder) if event["kind"] == "quarantine")


def test_the_script_sees_what_python_would_show_it(program):
    source = """
        import json, os, signal, sys
        handlers = [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)]
        facts = [sys.argv[1:], __name__, __spec__, sys.path[0] == os.getcwd(), sys.argv[0] == __file__, handlers]
        print(json.dumps([*facts, sys.path[1:], sys.stdout.write_through, "torch" in sys.modules]))
        sys.exit(42)
    """
    arguments = ["--retries", "3", "--", "-m", "a b", "", "--help"]
    plain = program(source, *arguments, fresh=True)
    under_run = program(source, *arguments, launcher=[*RUN, "--retries", "1"])
    assert plain.finish() == under_run.finish() == 42
    assert plain.out == under_run.out and json.loads(plain.out)[0] == arguments
    assert "no torch DataLoader was found" in under_run.err


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 7), (signal.SIGTERM, -signal.SIGTERM)])
def test_signals_reach_the_script(program, number, status):
    source = "import signal, sys\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))\nprint('ready')\n"
    running = program(source + "import time; time.sleep(100)", launcher=RUN)
    running.wait_for("ready")
    os.kill(running.pid, number)
    assert running.finish() == status


def test_a_module_a_command_and_another_sitecustomize(program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = 'kept'")
    source = "import sitecustomize, sys; print(sitecustomize.theirs, __name__, sys.argv[1:-1])"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    old_launcher = ["-m", "robustloader", "--local-rank=1", "run", "-m", "script", "x"]
    as_module = program(source, launcher=old_launcher, env={"PYTHONPATH": path})
    as_command = program(source, launcher=[*RUN, "env", sys.executable], env={"PYTHONPATH": path})
    assert as_module.finish() == as_command.finish() == 0
    assert (as_module.out, as_command.out) == ("kept __main__ ['--local-rank=1', 'x']\n", "kept __main__ []\n")


def test_no_workers_is_warned_of_and_the_package_may_be_imported_first(program):
    source = """
        from robustloader import guarded
        import torch
        for _ in range(2):
            print(len(list(torch.utils.data.DataLoader([1.0, float("nan")]))))
    """
    done = program(source, launcher=[*RUN, "--on-error=skip", "--validate", "robustloader:all_finite"])
    assert (done.finish(), done.out) == (0, "1\n1\n")
    assert done.err.count("has no workers") == 1 and "was found" not in done.err


@pytest.mark.slow
def test_processes_that_it_spawns_are_protected(program, tmp_path):
    done = program(TRAIN + MAIN + "torch.multiprocessing.spawn(train)", launcher=SKIP)
    assert (done.finish(), done.out) == (0, PROTECTED) and "was found" not in done.err
    assert ranks_in(tmp_path / "program0" / "logs") == [0]


@pytest.mark.parametrize("outside", ["run", "torchrun"])
@pytest.mark.slow
def test_with_torchrun_on_either_side(program, tmp_path, outside):
    done = program(
        TRAIN + MAIN + "train()", launcher=[*SKIP, *torchrun(2)] if outside == "run" else [*torchrun(2), *SKIP]
    )
    assert (done.finish(), done.out) == (0, 2 * PROTECTED) and "was found" not in done.err
    assert len({event["process"] for event in events_in(tmp_path / "program0" / "logs")}) == 2
    assert {event["rank"] for event in events_in(tmp_path / "program0" / "logs")} == {0, 1}


@pytest.mark.extras
@pytest.mark.slow
def test_a_hydra_application_that_changes_its_folder(program, tmp_path):
    source = (
        TRAIN
        + """
import hydra

@hydra.main(version_base=None)
def main(config):
    assert config.rate == 3 and "outputs" in os.getcwd()
    train()
"""
    )
    done = program(source + MAIN + "main()", "+rate=3", "hydra.job.chdir=True", launcher=SKIP)
    assert done.finish() == 0 and PROTECTED in done.out and "Quarantined" in done.out
    assert ranks_in(tmp_path / "program0" / "logs") == [0]


@pytest.mark.slow
def test_raise_on_names_built_in_errors_and_the_scripts_own(program):
    source = """
        import json, torch

        class Data:
            def __len__(self):
                return 4

            def __getitem__(self, key):
                return [lambda: 0, lambda: {}[key], lambda: json.loads(""), lambda: 1 / 0][key]()

        if __name__ == "__main__":
            batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn"))
            for _ in range(4):
                try:
                    print(next(batches).tolist())
                except Exception as error:
                    print(type(error).__name__)
    """
    job = program(source, launcher=[*RUN, "--raise-on", "LookupError,json:JSONDecodeError"])
    assert job.finish() == 0 and job.out.split() == ["[0]", "KeyError", "JSONDecodeError", "[0]"]
    assert_usage_error(command("run", "--raise-on", "KeyErorr", "train.py"), "not a built-in exception")


@pytest.mark.wrong_data
@pytest.mark.slow
def test_checks_is_a_flag(program):
    source = """
        from support import *
        if __name__ == "__main__":
            list(torch_loader(Generated(lambda: range(99)), num_workers=2))
    """
    assert not program(source, launcher=[*RUN, "--checks", "none"]).succeed()
    job = program(source, launcher=[*RUN, "--checks", "raise"])
    assert job.finish() == 1 and "CheckFailed" in job.err
