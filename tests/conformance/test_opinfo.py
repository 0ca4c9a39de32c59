"""A seeded share of what `make conformance` runs."""

import re
from pathlib import Path

import pytest
import torch
from support import opinfo

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
ON_GPU = set(re.findall(r"`([\w.]+)`", PAGE[PAGE.index("## On the GPU") :]))


@pytest.mark.parametrize(("name", "dtype"), opinfo.SHARE)
def test_entry(name, dtype):
    outcome = opinfo.run_entry(name, getattr(torch, dtype), most=4)
    assert outcome.verdict not in ("wrong", "crashed"), outcome.detail
    if dtype == "float32" and name in ON_GPU:
        assert outcome.verdict != "refused", outcome.detail
