"""A seeded share of what `make conformance` runs."""

import random
import re
from pathlib import Path

import pytest
import torch
from support import opinfo

PAGE = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
ON_GPU = set(re.findall(r"`([\w.]+)`", PAGE[PAGE.index("## On the GPU") :]))
SHARES = {
    "float32": 36,
    "float16": 10,
    "bfloat16": 6,
    "float64": 4,
    "int64": 8,
    "int32": 4,
    "int8": 4,
    "uint8": 4,
    "bool": 6,
}


def share(dtype, count):
    names = [name for name, x in opinfo.ENTRIES.items() if getattr(torch, dtype) in x.supported_dtypes("cpu")]
    return [(name, dtype) for name in random.Random(dtype).sample(sorted(names), count)]


@pytest.mark.parametrize(("name", "dtype"), [pair for item in SHARES.items() for pair in share(*item)])
def test_entry(name, dtype):
    outcome = opinfo.run_entry(name, getattr(torch, dtype), most=4)
    assert outcome.verdict not in ("wrong", "crashed"), outcome.detail
    if dtype == "float32" and name in ON_GPU:
        assert outcome.verdict != "refused", outcome.detail
