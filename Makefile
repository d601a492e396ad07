PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
CORE_TESTS := $(foreach name,bad_samples deaths lifecycle transport,tests/system/test_$(name).py)
GPU_TOOLS := multiprocess tblib psutil tqdm pyinstrument pytest pytest-timeout hypothesis pillow
GVISOR := runsc --network=none --ignore-cgroups --root .venv/runsc do

.PHONY: programs demo test test-slow test-unit test-unprivileged lint bench test-versions
.PHONY: test-platforms test-hosts test-gvisor test-portable test-wine test-gpu test-recipes

demo: .venv/ready
	$(BIN)/python examples/digits.py

test: .venv/ready-to-test programs
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal -m "not slow"

test-slow: .venv/ready-to-test programs
	$(BIN)/python -m pytest --numprocesses 4 --dist worksteal -m slow
	$(MAKE) test-unprivileged

test-unprivileged: .venv/ready-to-test
	tests/unprivileged.sh $(BIN)/python -m pytest --numprocesses 4 --dist worksteal -p no:cacheprovider $(CORE_TESTS)

test-unit: .venv/ready-to-test
	$(BIN)/python -m pytest tests/unit

lint: .venv/ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# pip has compiled the peers. Under PYTHONDONTWRITEBYTECODE, compiling at each import would add to our memory alone.
bench: .venv-bench/ready .venv-vision/ready
	.venv-bench/bin/python -m compileall -q robustloader
	.venv-bench/bin/python benchmarks/run.py $(ARGS)

# The peers are kept from the tests, whose frameworks behave differently when torchdata is there.
.venv-bench/ready: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet $(TORCH)
	.venv-bench/bin/python -m pip install --quiet --editable . --requirement benchmarks/requirements.txt
	READTHEDOCS=1 .venv-bench/bin/python -m pip install --quiet --no-deps gym==0.17.3 minerl==0.4.4
	touch $@

# The tests on old and new versions of Python and torch. For one pair: make test-versions PAIRS=3.9-2.0.0
test-versions:
	$(PYTHON) tests/versions.py $(PAIRS)

# It needs root on Debian, and micromamba.
test-platforms:
	apt-get update -qq && apt-get install -y -qq iproute2 user-mode-linux runsc wine wine64 >/dev/null
	$(MAKE) test-hosts test-gvisor test-portable test-wine

test-hosts: .venv/ready-to-test
	$(BIN)/python -m pytest tests/system/hosts

# The sandbox keeps its writes to itself. Without --basetemp, pytest would take minutes to clear earlier runs' folders.
# It lists addresses in a random order, so gloo's ranks agree on IPv4 only if the sandbox has no IPv6.
test-gvisor: .venv/ready-to-test
	$(GVISOR) $(BIN)/python -m pytest --basetemp /tmp/robustloader-gvisor --timeout 900 $(CORE_TESTS) </dev/null
	$(GVISOR) sh -c 'ip address del ::1/128 dev lo && $(BIN)/python -m robustloader stress --seed 1 --faults 100' </dev/null

# The code for Windows and macOS, on Linux, where it can fork and so run nearly every core test in minutes.
test-portable: .venv/ready-to-test
	_ROBUSTLOADER_AVOID_LINUX=1 $(BIN)/python -m pytest --numprocesses 4 --dist worksteal $(CORE_TESTS)

test-wine:
	tests/wine.sh --numprocesses 2 --dist worksteal --timeout 900 --one-case tests/portable $(CORE_TESTS)

test-recipes: .venv-recipes/ready
	.venv-recipes/bin/python -m pytest --numprocesses 2 tests/system/recipes

.venv-recipes/ready: pyproject.toml tests/system/recipes/requirements.txt
	$(PYTHON) -m venv .venv-recipes
	.venv-recipes/bin/python -m pip install --quiet --editable ".[test]" --requirement tests/system/recipes/requirements.txt
	.venv-recipes/bin/python -m pip install --quiet --no-deps mosaicml-streaming==0.13.0
	touch $@

# torchvision needs a torch of its own.
.venv-vision/ready: pyproject.toml benchmarks/requirements-real.txt
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable . \
		--requirement benchmarks/requirements-real.txt
	touch $@

# It uses the torch that $(PYTHON) has, which must be a CUDA build, and installs the rest beside it.
test-gpu:
	@$(PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null || \
		{ echo "There is no GPU here, or $(PYTHON) has no CUDA build of torch." >&2; exit 1; }
	[ -e .venv-gpu/ready ] || { $(PYTHON) -m pip install --quiet --target .venv-gpu $(GPU_TOOLS) && touch .venv-gpu/ready; }
	PYTHONPATH=$(CURDIR):$(CURDIR)/.venv-gpu $(PYTHON) -m pytest tests/system/gpu
	PYTHONPATH=$(CURDIR):$(CURDIR)/.venv-gpu $(PYTHON) benchmarks/to_device.py

# For the tests of the report's page and under gVisor. They are installed only in CI; elsewhere those tests are
# skipped without them.
programs:
	[ -z "$$CI" ] || { command -v chromedriver && command -v runsc; } || \
		{ apt-get update -qq && apt-get install -y -qq chromium chromium-driver runsc >/dev/null; }

# torch goes first, so that nothing else picks another build of it.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[examples]"
	touch $@

# torchvision would break transformers beside a CPU torch, so timm is kept apart. So is torchdata, as said above.
# minerl pins packages that no longer install, and READTHEDOCS stops it from building Minecraft.
.venv/ready-to-test: .venv/ready tests/requirements.txt tests/streaming-libraries.txt
	$(BIN)/python -m pip install --quiet --editable ".[report,test,lint]" --requirement tests/requirements.txt
	rm -rf .venv/minerl-0.3.7 .venv/timm .venv/torchdata .venv/streaming-libraries
	READTHEDOCS=1 $(BIN)/python -m pip install --quiet --no-deps gym==0.17.3 minerl==0.4.4
	READTHEDOCS=1 $(BIN)/python -m pip install --quiet --no-deps --target .venv/minerl-0.3.7 minerl==0.3.7
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/timm timm torchvision==0.28.0
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/torchdata torchdata==0.11.0
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/streaming-libraries -r tests/streaming-libraries.txt
	touch $@
