"""A file that is exported once gives PyTorch's answers on every driver."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.drivers import using
from support.saved_cases import CASES, seeded

import pumice

DRIVERS = {"lavapipe26": "Mesa 26", "lavapipe22": "Mesa 22", "swiftshader": "SwiftShader"}


def python(driver, *args):
    environment = using(driver)
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    return subprocess.run([sys.executable, *map(str, args)], env=environment, capture_output=True, text=True)


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
def test_every_acceptance_case(tmp_path):
    for name in CASES:
        case, path = seeded(name), tmp_path / f"{name}.pumice"
        example = copy.deepcopy(case.calls[0])
        pumice.export(case.model, example, path, dynamic_shapes=case.dynamic_shapes, fallback=case.uses_cpu)
    for driver, version in DRIVERS.items():
        done = python(driver, "-m", "support.saved_cases", tmp_path)
        assert done.returncode == 0, f"On {driver}:\n{done.stderr}"
        used, *passed = done.stdout.splitlines()
        assert version in used and passed == list(CASES)


def test_float64_is_refused_where_the_device_lacks_it(tmp_path):
    pumice.export(torch.exp, (torch.ones(3).double(),), path := tmp_path / "double.pumice")
    done = python("swiftshader", "-c", "import pumice, sys; pumice.load(sys.argv[1])", path)
    assert "UnsupportedError" in done.stderr and "cannot compute with float64" in done.stderr
