"""Run the tests on other versions of Python and torch, each pair in an environment of its own.

    python tests/versions.py [PAIR ...] [-- PYTEST_ARGUMENTS]

It needs micromamba, mamba or conda. The package runs uninstalled. The newest torch is pip's, a CUDA build
of several GB, since conda-forge has none for the newest Python, which also needs a C compiler.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
REQUIREMENTS = ROOT / "tests" / "requirements.txt"
TOOLS = """
    numpy multiprocess tblib psutil pyinstrument pytest pytest-timeout pytest-xdist hypothesis
    scikit-learn pillow tqdm jinja2 matplotlib selenium
"""
ENV = {**os.environ, "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
ENV.pop("PYTHONDONTWRITEBYTECODE", None)  # modules are compiled on first use, not by pip


class Pair(NamedTuple):
    python: str
    torch: str
    torchvision: str
    limits: str = ""  # for pip: the releases that work with this pair, which not all of them declare
    from_conda: bool = True

    @property
    def name(self) -> str:
        return f"{self.python}-{self.torch}"


# Without these, pip takes the newest of both and then searches without end for a `datasets` that allows them.
FOR_OLD_DATASETS = "multiprocess==0.70.16 dill==0.3.8"
FOR_3_9 = f"numpy<2 transformers<4.47 accelerate<1.3 {FOR_OLD_DATASETS}"
PAIRS = [
    # lmdb's wheel for every Python lacks the C files that it needs.
    Pair("3.15", "2.16.0", "0.29.2", "--no-binary=lmdb", from_conda=False),
    Pair("3.9", "2.0.0", "0.15.1", f"lightning==2.3.* {FOR_3_9}"),
    Pair("3.9", "1.12.1", "0.13.1", f"lightning==2.1.* {FOR_3_9}"),
    Pair("3.8", "1.13.1", "0.14.1", "lightning==2.2.*"),
]


class Environment:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.prefix = ROOT / f".venv-{pair.name}"
        self.python = self.prefix / "bin" / "python"

    def prepare(self) -> None:
        ready = self.prefix / "ready"
        wanted = f"{self.pair}\n{TOOLS}\n{REQUIREMENTS.read_text()}"
        if not self.python.exists():
            self._create()
        if not ready.exists() or ready.read_text() != wanted:
            self._fill()
            ready.write_text(wanted)

    def test(self, arguments: list[str]) -> bool:
        command = [self.python, "-m", "pytest", "--numprocesses", "4", "--dist", "worksteal", *arguments]
        return subprocess.call(command, cwd=ROOT, env={**ENV, "PYTHONPATH": str(ROOT)}) == 0

    def _create(self) -> None:
        conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if conda is None:
            raise OSError("this needs micromamba, mamba or conda")
        packages = [f"python={self.pair.python}", "pip"]
        if self.pair.from_conda:
            packages += [f"pytorch={self.pair.torch}=cpu*", "numpy<2"]
        else:
            packages.append("hdf5=1.14")  # pip compiles h5py while it has no wheel for this Python
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.check_call([conda, "create", "--yes", "--quiet", "--prefix", self.prefix, *channel, *packages])

    def _fill(self) -> None:
        # The star admits conda-forge's "2.0.0.post104", which pip would otherwise replace with its own.
        self._install(f"torch=={self.pair.torch}.*", *self.pair.limits.split(), *TOOLS.split(), "-r", REQUIREMENTS)
        # As in the Makefile, which says why these are kept apart.
        self._install("--no-deps", "gym==0.17.3", "minerl==0.4.4")
        self._install_apart("minerl-0.3.7", "minerl==0.3.7")
        self._install_apart("timm", "timm", f"torchvision=={self.pair.torchvision}")
        if self.pair.python != "3.8":
            self._install_apart("torchdata", "torchdata==0.11.0")

    def _install_apart(self, folder: str, *packages: str) -> None:
        shutil.rmtree(self.prefix / folder, ignore_errors=True)  # --upgrade would put minerl's data over its code
        self._install("--no-deps", "--target", self.prefix / folder, *packages)

    def _install(self, *arguments: str | Path) -> None:
        command = [self.python, "-m", "pip", "install", "--quiet", "--prefer-binary", "--no-compile", *arguments]
        subprocess.check_call(command, env={**ENV, "READTHEDOCS": "1", "HDF5_DIR": str(self.prefix)})


def verdict_on(pair: Pair, arguments: list[str]) -> str:
    print(f"== Python {pair.python}, torch {pair.torch}", flush=True)
    environment = Environment(pair)
    try:
        environment.prepare()
    except (OSError, subprocess.CalledProcessError) as error:
        return f"FAILED to install: {error}"
    return "passed" if environment.test(arguments) else "FAILED"


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    pairs = {pair.name: pair for pair in PAIRS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", nargs="*", metavar="PAIR", help=f"{', '.join(pairs)}; by default all")
    names = parser.parse_args(arguments[:split]).pairs or list(pairs)
    if not set(names) <= set(pairs):
        parser.error(f"the pairs are {', '.join(pairs)}")
    verdicts = {name: verdict_on(pairs[name], arguments[split + 1 :]) for name in names}
    for name, verdict in verdicts.items():
        print(f"{name}: {verdict}")
    return int(any(verdict.startswith("FAILED") for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
