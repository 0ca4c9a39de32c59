import os
import warnings

import pytest
import torch

import pumice.eager  # noqa: F401
from pumice.pytorch.device import on_cpu, operators

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # which libraries would prefer


@pytest.fixture(autouse=True)
def stays_on_the_gpu(monkeypatch):
    """Running on the CPU is an error, unless a test expects its warning."""
    monkeypatch.setattr(on_cpu, "_announced", set())
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", '"vk" runs|Pumice runs')
        yield
    torch.vk.synchronize()


@pytest.fixture
def waits(device, monkeypatch):
    """Grows whenever the host waits for a result."""
    from pumice.runtime import faults

    seen, wait = [], faults.wait
    monkeypatch.setattr(faults, "wait", lambda *args: seen.append(args) or wait(*args))
    return seen


@pytest.fixture
def plans(monkeypatch):
    """Grows with each plan that is made."""
    made, make = [], operators.make_plan
    monkeypatch.setattr(operators, "make_plan", lambda *args: made.append(make(*args)) or made[-1])
    return made
