#!/usr/bin/env bash
# Runs pytest with these arguments under Wine, with the Windows builds of Python and torch.
# It needs micromamba, and Debian's wine and wine64.
set -euo pipefail
cd "$(dirname "$0")/.."
for program in micromamba wine; do
    command -v $program >/dev/null || { echo "this needs $program" >&2; exit 1; }
done
folder=$PWD/.venv-wine
export WINEPREFIX=$folder/prefix WINEDEBUG=-all
# Microsoft's C++ runtime, which comes with Python here. With Wine 8's own, torch crashes after any error that it raises.
# Its debugger would hold up each crash for seconds.
export WINEDLLOVERRIDES="vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d"

install() {
    python3 -m pip install --quiet --no-warn-conflicts --platform win_amd64 --python-version 3.11 --only-binary=:all: \
        --target "$folder/python/Lib/site-packages" "$@"
}

if [ ! "$folder/ready" -nt tests/wine.sh ]; then
    rm -rf "$folder"
    micromamba create --yes --quiet --prefix "$folder/python" --platform win-64 --override-channels -c conda-forge python=3.11
    # pip picks dependencies for this system, not for Windows, so torch's and colorama are named here.
    install --no-deps torch==2.5.1
    # numpy 2 calls a C function that Wine 8 lacks.
    install 'numpy<2' filelock typing-extensions sympy networkx jinja2 fsspec colorama \
        multiprocess tblib psutil tqdm pyinstrument pytest pytest-timeout pytest-xdist hypothesis cloudpickle
    winecfg -v win10
    touch "$folder/ready"
fi
unset PYTHONDONTWRITEBYTECODE # or each worker would compile torch again
# Python can't start under Wine with a file as its standard output, hence the pipe.
PYTHONPATH=$(winepath --windows "$PWD") wine "$folder/python/python.exe" -m pytest "$@" </dev/null 2>&1 | cat
