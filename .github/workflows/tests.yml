name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The checks install Chromium and gVisor from Debian's packages.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=4g
    steps:
      - uses: actions/checkout@v4
      # pip would take the CUDA build of torch, which is too large for the runner.
      - run: python -m pip install uv && python -m venv .venv
      - run: uv pip install --python .venv --torch-backend cpu torch==2.13.0
      - run: .ci/run

  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install torch==2.13.0
      - run: python -m pip install ".[test]"
      - run: python -m pytest tests/portable
