"""Tensors past 2^31 elements are right or refused, whether or not they ever reach memory."""

import pytest
import torch
from support.oracle import assert_same

import pumice

SIDE = 1 << 16
TOO_LARGE = {
    "result": lambda x: x[:, None] + x,
    "sum": lambda x: (x[:, None] * x).sum(),
    "reshape": lambda x: (x[:, None] * x).reshape(SIDE // 2, 2 * SIDE).amax(1),
    "slice of a reshape": lambda x: (x[:, None] * x).flatten()[-3:],
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_refused_when_compiling(name):
    with pytest.raises(pumice.UnsupportedError, match=r"too large: .* 2\^31"):
        pumice.compile(TOO_LARGE[name], (torch.rand(SIDE),), fallback=False)


def test_refused_when_a_dynamic_size_gets_there():
    function, small = TOO_LARGE["sum"], torch.rand(10)
    program = pumice.compile(function, (small,), dynamic_shapes=({0: torch.export.Dim("n")},))
    with pytest.raises(pumice.UnsupportedError, match=r"65536, 65536\] is too large"):
        program(torch.rand(SIDE))
    assert_same(program(small), function(small))
