PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
VULKAN := $(BIN)/python tools/with_vulkan.py
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-drivers test-commands test-benchmarks lint conformance models soak benchmark

demo: $(INSTALLED)
	$(VULKAN) $(BIN)/python examples/classify.py

test: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) --ignore tests/drivers $(ARGS)

test-drivers: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) tests/drivers $(ARGS)
	$(VULKAN) --testing --driver lavapipe22 $(PYTEST) tests/kernels $(ARGS)
	$(VULKAN) --testing --driver swiftshader $(PYTEST) tests/kernels $(ARGS)

test-commands: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) tests/manual -m commands $(ARGS)

test-benchmarks: $(INSTALLED)
	PUMICE_VALIDATE=0 $(BIN)/python -m pytest tests/manual -m benchmarks -rP $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(INSTALLED)
	$(VULKAN) $(BIN)/python tests/conformance/report.py $(ARGS)

models: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --group models
	$(VULKAN) $(BIN)/python tools/models.py $(ARGS)

soak: $(INSTALLED)
	PYTHONPATH=benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(BIN)/python tools/soak.py $(ARGS)

benchmark: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --group benchmark
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable .
	touch $@
