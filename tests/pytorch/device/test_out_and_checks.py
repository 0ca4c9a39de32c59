"""What PyTorch's real kernels do or refuse, and its fake ones know nothing of."""

import pytest
import torch
from support.oracle import assert_same
from torch.utils._pytree import tree_map


def on_both(function, x):
    return tree_map(lambda y: y.cpu(), function(x.to("vk"))), function(x)


def batch_norm_into(x):
    mean, variance = x.new_zeros(3), x.new_ones(3)
    outs = x.new_empty(0), x.new_empty(3), x.new_empty(3)
    torch.native_batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5, out=outs)
    return [*outs, mean, variance]


@pytest.mark.filterwarnings('error:"vk" runs')
@pytest.mark.parametrize(
    "function",
    [
        batch_norm_into,
        lambda x: torch.linalg.det(x[:0, :, None].expand(0, 3, 3), out=x.new_empty(0)),
        lambda x: torch.mode(x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)))[0],
        lambda x: torch.nonzero(x > 0, out=x.new_empty(0, dtype=torch.int64)),
        lambda x: x.clone().ldexp_(torch.arange(3, device=x.device)),
    ],
)
def test_a_call_with_out(function):
    assert_same(*on_both(function, torch.randn(4, 3)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: torch.native_batch_norm(x, w, w, w.clone(), w.clone(), True, 0.1, 1e-5),
        lambda x, w: torch.native_layer_norm(x, [4], w, w, 1e-5),
        lambda x, w: torch.native_group_norm(x, w, w, 3, 4, 4, 2, 1e-5),
    ],
)
def test_the_statistics_of_halves_stay_in_float32_beside_such_weights(norm):
    x = (torch.randn(3, 4, 4) + 20).bfloat16()
    assert_same(*on_both(lambda x: norm(x, torch.ones(4, device=x.device)), x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.bucketize(x, x), "must be 1 dimension"),
        (lambda x: torch.complex(x, x.half()), "Expected"),
        (lambda x: torch.multinomial(x, 0), "n_sample <= 0"),
        (lambda x: torch.linalg.lstsq(x[0], x[0]), "at least 2 dimensions"),
        (lambda x: torch.linalg.det(x, out=x.new_empty(0, dtype=torch.int64)), "int64|Long"),
    ],
)
def test_a_wrong_call_raises(function, message):
    with pytest.raises(RuntimeError, match=message):
        function(torch.ones(3, 3, device="vk"))
