PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint sync gpu

# An easy task. If that run is already in runs/, this reports it, or finishes it.
run: .venv/installed
	$(BIN)/python spo_continuous.py --env_id InvertedPendulum-v5 --total_time_steps 3e5 \
		--eval_every 25000 --resume

test: .venv/installed-dev .venv/robotics
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
	PYTHONPATH=$(CURDIR)/.venv/robotics $(BIN)/python -m pytest tests/scripts/check_robotics.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	rm -rf build/variants && mkdir -p build/variants
	for diff in runtools/new/variants/*.diff; do name=$$(basename $$diff .diff); \
		$(BIN)/python -m runtools.new $$name build/variants/$$name.py || exit 1; done
	$(BIN)/ruff check build/variants/*.py
	$(BIN)/ruff format --check build/variants/*.py
	$(BIN)/mypy build/variants/*.py

# It installs nothing, so that it runs where there is no network.
gpu:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu.py

# make sync FROM=sac.py copies that script's shared definitions into the other four.
# It then seals them, and refreshes the variants' diffs.
sync: .venv/installed-dev
	$(BIN)/python devtools/sync.py $(FROM)
	$(BIN)/ruff check --quiet --select I,F401 --fix *.py
	$(BIN)/ruff format --quiet *.py
	$(BIN)/python -m devtools.seal

# A torch that is already in .venv stays, so another build of it can be put there first.
.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable ".[dev]"
	touch $@

# Its older MuJoCo owns the same files as the newest, so it gets a folder of its own.
.venv/robotics: .venv/installed-dev
	rm -rf $@ $@.partial
	$(BIN)/pip install --target $@.partial gymnasium-robotics "mujoco<3.12"
	mv $@.partial $@
