PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-slow test-models test-lora-models test-split-models test-estimates test-schedulers test-wheel lint bench gpu-report docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q launcher
	touch $@

demo: $(INSTALLED)
	$(BIN)/fmlaunch --config tiny

# Three workers keep two cores busy, since the tests of schedulers mostly wait.
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m 'not schedulers and not slow and not models and not lora_models and not split_models and not estimates'

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

test-models: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 -m models

test-lora-models: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 -m lora_models

test-split-models: $(INSTALLED)
	$(BIN)/pytest -m split_models

test-estimates: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 -m estimates -rP

# Needs root. The first time, it downloads Grid Engine with apt-get and Kubernetes with micromamba, into .venv.
test-schedulers: $(INSTALLED)
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m schedulers

test-wheel: $(INSTALLED)
	tests/check-wheel

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(BENCH)

gpu-report: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_report $(PARTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m launcher.cli.reference > docs/settings.md
