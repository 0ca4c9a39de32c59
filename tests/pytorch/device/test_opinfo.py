import warnings

import pytest
import torch
from support import opinfo


@pytest.mark.parametrize(("name", "dtype"), opinfo.SHARE)
def test_entry(name, dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert opinfo.run_on_vk(name, getattr(torch, dtype), most=3) is None
