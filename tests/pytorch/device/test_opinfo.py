import warnings

import pytest
import torch
from support import opinfo

from pumice.pytorch.device import on_cpu

pytestmark = pytest.mark.slow


@pytest.fixture
def trips(monkeypatch):
    """The operators that have run on the CPU, with a warning or without."""
    seen, taking_numbers = set(), on_cpu.taking_numbers
    monkeypatch.setattr(
        on_cpu, "taking_numbers", lambda op, args: seen.add(str(op)) or taking_numbers(op, args)
    )
    return seen


@pytest.mark.parametrize(("name", "dtype"), opinfo.SHARE)
def test_entry(trips, name, dtype):
    """What compiles for the GPU stays there on "vk", and nothing leaves it without a word."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert opinfo.run_on_vk(name, getattr(torch, dtype), most=3) is None
    assert not (trips and name in opinfo.ON_GPU), f"{trips} ran on the CPU"
    assert all(any(f'"vk" runs {operator} on' in str(x.message) for x in said) for operator in trips)


def test_a_trip_to_the_cpu_is_noticed(trips):
    with pytest.warns(UserWarning, match="nextafter"):
        opinfo.run_on_vk("nextafter", torch.float32, most=1)
    assert trips == {"aten.nextafter.default"}
