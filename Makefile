PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
VULKAN := $(BIN)/python tools/with_vulkan.py

.PHONY: demo test lint conformance models benchmark

demo: $(INSTALLED)
	$(VULKAN) $(BIN)/python examples/classify.py

test: $(INSTALLED)
	$(VULKAN) --testing $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(INSTALLED)
	$(VULKAN) $(BIN)/python tests/conformance/report.py $(ARGS)

models: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --group models
	$(VULKAN) $(BIN)/python tools/models.py

benchmark: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --group benchmark
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable .
	touch $@
