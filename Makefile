PYTHON ?= $(shell python3 tools/optimized_python.py)
BIN := .venv/bin
INSTALLED := .venv/.installed
VULKAN := $(BIN)/python tools/with_vulkan.py
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
PYTEST := $(BIN)/python -m pytest $(PARALLEL)
OWN_TARGETS := --ignore tests/drivers --ignore tests/vendors --ignore tests/windows
KERNEL_TESTS := tests/kernels -k "not every_config"
LOWEST := .cache/lowest
LOWEST_TESTS := -k "not slow or fake_strides or local_cluster or the_command or the_factors or training_script" \
	tests/pytorch/device/test_training_operators.py::test_autograd_finds_the_factors_that_it_expects \
	tests/execution/test_control_flow.py tests/execution/test_sizes_from_data.py \
	tests/archive tests/cli tests/project/test_ray_example.py tests/pytorch/capture tests/pytorch/dynamo \
	tests/pytorch/test_threads.py $(patsubst %,tests/pytorch/device/test_%.py,device accelerator backward_errors layouts plans selecting) \
	tests/llm/test_chat.py tests/llm/test_generating.py tests/llm/test_settings.py \
	$(patsubst %,tests/llm/server/test_%.py,api tools safety) tests/llm/test_gguf_architectures.py tests/llm/test_checkpoints.py::test_recipes_give_what_transformers_loads \
	tests/llm/test_architectures.py::test_rotary_embeddings_that_a_long_call_has_changed

.PHONY: demo test test-slow test-drivers test-vendors test-windows test-commands test-lowest test-benchmarks fuzz lint conformance models soak benchmark

demo: $(INSTALLED)
	$(VULKAN) $(BIN)/python examples/classify.py

test: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) $(OWN_TARGETS) -m "not slow and not commands and not benchmarks" $(ARGS)

test-slow: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) $(OWN_TARGETS) -m slow $(ARGS)

test-drivers: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) tests/drivers $(ARGS)
	$(VULKAN) --testing --driver lavapipe22 $(PYTEST) $(KERNEL_TESTS) $(ARGS)
	$(VULKAN) --testing --driver swiftshader $(PYTEST) $(KERNEL_TESTS) $(ARGS)

test-vendors: $(INSTALLED)
	$(BIN)/python tools/with_vendor.py --install
	$(VULKAN) --testing $(PYTEST) tests/vendors $(ARGS)

test-windows: $(INSTALLED)
	$(VULKAN) --testing $(BIN)/python tools/with_wine.py $(PYTEST) tests/windows $(ARGS)

test-commands: $(INSTALLED)
	$(VULKAN) --testing $(PYTEST) tests/manual -m commands $(ARGS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python tools/with_vulkan.py --testing $(LOWEST)/bin/python -m pytest $(PARALLEL) $(LOWEST_TESTS) $(ARGS)

test-benchmarks: $(INSTALLED)
	PUMICE_VALIDATE=0 $(BIN)/python -m pytest tests/manual -m benchmarks -rP $(ARGS)

fuzz: $(INSTALLED)
	$(VULKAN) --testing $(BIN)/python tests/conformance/fuzz.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: $(INSTALLED)
	$(VULKAN) $(BIN)/python tests/conformance/report.py $(ARGS)

models: $(INSTALLED)
	$(VULKAN) $(BIN)/python tools/models.py $(ARGS)

soak: $(INSTALLED)
	PYTHONPATH=benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(BIN)/python tools/soak.py $(ARGS)

benchmark: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --group benchmark
	$(BIN)/python benchmarks/compare.py $(ARGS)

.venv/pyvenv.cfg $(LOWEST)/pyvenv.cfg:
	"$(PYTHON)" -m venv $(@D)

$(INSTALLED): pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --group dev --editable ".[serve]"
	touch $@

$(LOWEST)/.installed: pyproject.toml tools/lowest_versions.py | $(LOWEST)/pyvenv.cfg
	$(LOWEST)/bin/python -m pip install --quiet "pip>=25.3" packaging
	$(LOWEST)/bin/python tools/lowest_versions.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --group test --editable ".[llm,ray,serve,torch]" \
		--constraint $(LOWEST)/pins.txt --build-constraint $(LOWEST)/pins.txt
	touch $@
