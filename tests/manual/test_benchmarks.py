"""The docs' commands that need an NVIDIA GPU. `make test-benchmarks` runs these, and shows their output.

Each script checks its own results. Here they must run to the end and report everything; no time is judged.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import workloads

pytestmark = pytest.mark.benchmarks


def figures(printed):
    """The rows of its tables that have a number."""
    return re.findall(r"^\| [^|]+ \| \d.*", printed, re.MULTILINE)


def test_whole_models(checkout):
    line = 'make benchmark ARGS="--float32 --tune --peers --json figures.json"'
    printed, written = checkout.run(line), json.loads((checkout.folder / "figures.json").read_text())
    assert len(figures(printed)) == len(written) == len(workloads.WORKLOADS) + 2
    assert sum("ncnn" in row and "ONNX Runtime" in row for row in written) == 4


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        (".venv/bin/python benchmarks/generating.py --llama-cpp FOLDER", 6),
        (".venv/bin/python benchmarks/gguf_models.py --llama-cpp FOLDER", 4),
        (".venv/bin/python benchmarks/serving.py --llama-cpp FOLDER", 4),
    ],
)
def test_generating(checkout, line, rows):
    program = shutil.which("llama-bench")
    assert program, "llama.cpp's Vulkan build must be on the PATH"
    (checkout.folder / "FOLDER").symlink_to(Path(program).parent)
    assert len(figures(checkout.run(line))) == rows


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("make benchmark ARGS=heavy", 5),
        ('make benchmark ARGS="kernels --tune"', 4),
        (".venv/bin/python benchmarks/single_kernels.py", 7),
        (".venv/bin/python benchmarks/convolutions.py", 14),
        (".venv/bin/python benchmarks/winograd.py", 6),
        (".venv/bin/python benchmarks/operators.py", 20),
        (".venv/bin/python benchmarks/compiling.py", 2),
        (".venv/bin/python benchmarks/restarting.py", 5),
        (".venv/bin/python benchmarks/scaling.py --jobs 2", 6),
        (".venv/bin/python benchmarks/device.py", 6),
        (".venv/bin/python benchmarks/everyday.py", 4),
        (".venv/bin/python benchmarks/images.py", 5),
        (".venv/bin/python benchmarks/training.py", 3),
        (".venv/bin/python benchmarks/without_matrices.py", 3),
    ],
)
def test_a_table(checkout, line, rows):
    assert len(figures(checkout.run(line))) == rows


def test_loading(checkout):
    assert re.search(r"First result: \d", checkout.run(".venv/bin/python benchmarks/loading.py"))


def test_soak(checkout):
    assert checkout.run("make soak").count("calls are bit-identical") == 4
