"""A seeded share of what `make conformance` runs."""

import pytest
import torch
from support import opinfo, opinfo_variants

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "dtype"), opinfo.SHARE)
def test_entry(name, dtype):
    outcome = opinfo.run_entry(name, getattr(torch, dtype), most=4)
    assert outcome.verdict not in ("wrong", "crashed"), outcome.detail
    if dtype == "float32" and name in opinfo.ON_GPU:
        assert outcome.verdict != "refused", outcome.detail


@pytest.mark.parametrize(("variant", "name"), opinfo_variants.SHARE)
def test_variant(variant, name):
    outcome = opinfo.run_entry(name, torch.float32, 4, opinfo_variants.VARIANTS[variant])
    assert outcome.verdict == "gpu", outcome.detail
