import pytest
import torch
from support import opinfo, opinfo_variants

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "dtype"), opinfo.SHARE)
def test_entry(name, dtype):
    """What the docs list stays on the GPU, and nothing leaves it without a word."""
    outcome = opinfo.run_on_vk(name, getattr(torch, dtype), most=2)
    assert outcome.verdict not in ("wrong", "crashed"), outcome.detail
    assert not (outcome.cpu_ops and name in opinfo.ON_GPU), f"{outcome.cpu_ops} ran on the CPU"


@pytest.mark.parametrize(
    ("variant", "name"), [*opinfo_variants.SHARE, ("strides", "nonzero"), ("strides", "fft.rfft2")]
)
def test_variant(variant, name):
    outcome = opinfo.run_on_vk(name, torch.float32, 3, opinfo_variants.VARIANTS[variant])
    assert outcome.verdict == "gpu", outcome.detail


def test_a_trip_to_the_cpu_is_noticed():
    outcome = opinfo.run_on_vk("nextafter", torch.float32, most=1)
    assert (outcome.verdict, outcome.cpu_ops) == ("refused", ["aten.nextafter.default"])
