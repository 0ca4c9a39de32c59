"""Results lie in memory as on the CPU, so `reshape` gives a view or a copy as it does there."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same

aten = torch.ops.aten
REVERSED, CHANNELS_LAST, CHANNELS_LAST_3D = (2, 1, 0), (0, 2, 3, 1), (0, 2, 3, 4, 1)


def statistics(x):
    return x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])


def unpooled(x):
    places = torch.arange(x[0, 0].numel(), device=x.device).view(x.shape[2:])
    return F.max_unpool2d(x, places.expand(x.shape).contiguous(), 2)


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (lambda x: x // x[0], REVERSED),
        (lambda x: x.div(x[0], rounding_mode="floor"), REVERSED),
        (lambda x: x.contiguous().copysign(x), REVERSED),
        (lambda x: torch.xlogy(x, x[0]), REVERSED),
        (lambda x: F.batch_norm(x, *statistics(x)), REVERSED),
        (lambda x: F.batch_norm(x, *statistics(x), training=True), CHANNELS_LAST),
        (lambda x: aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)[0], REVERSED),
        (lambda x: F.interpolate(x, scale_factor=2.0), REVERSED),
        (lambda x: F.interpolate(x, scale_factor=2.0, mode="nearest-exact"), REVERSED),
        (lambda x: F.pad(x, (1,) * 6, "reflect"), CHANNELS_LAST_3D),
        (lambda x: F.pad(x, (1,) * 6, "replicate"), CHANNELS_LAST_3D),
        (lambda x: F.channel_shuffle(x, 2), CHANNELS_LAST),
        (unpooled, CHANNELS_LAST),
        (lambda x: 0.5**x, REVERSED),
        (lambda x: torch.ldexp(x[0, 0], x), REVERSED),
        (lambda x: (x > 0.5).nonzero(), REVERSED),
        (lambda x: x.index_fill(0, x.new_zeros(1, dtype=torch.int64), 2), REVERSED),
        (lambda x: torch.fft.rfft(x, dim=1), REVERSED),
        (lambda x: torch.special.legendre_polynomial_p(x, 3), REVERSED),
        (lambda x: torch.linalg.lstsq(torch.eye(x.shape[1], device=x.device)[None], x).solution, REVERSED),
        (lambda x: F.interpolate(x, scale_factor=2.0), (4, 3, 2, 1, 0)),
        (lambda x: F.binary_cross_entropy(x, x.contiguous(), reduction="none"), REVERSED),
        (lambda x: F.binary_cross_entropy(x.contiguous(), x, reduction="none"), REVERSED),
    ],
)
@pytest.mark.slow
def test_a_write_after_an_operator_whose_fake_strides_are_wrong(function, order):
    def run(x):
        result = function(x.permute([order.index(axis) for axis in range(x.dim())]))
        flat = result.reshape(-1)
        result[0] = 7
        return result.stride(), flat.cpu()

    for shape in (3, 4, 5, 2, 3), (2, 6, 3, 5, 2):
        x = torch.randint(1, 16, [shape[axis] for axis in order]) / 16
        (ours, got), (theirs, want) = run(x.to("vk")), run(x)
        assert_same(got, want)
        assert ours == theirs


@pytest.mark.parametrize(
    "function",
    [
        torch.logical_and,  # which PyTorch writes with an empty `out`
        lambda x, y: torch.add(x, y, out=x.new_empty(0)),
        lambda x, y: torch.add(x, y, out=x.new_empty(x.shape)),
    ],
)
def test_an_elementwise_out_follows_the_operands_if_it_is_resized(function):
    x = torch.arange(12.0).view(3, 4).T
    got, want = function(x.to("vk"), x[0].to("vk")), function(x, x[0])
    assert_same(got.cpu(), want)
    assert got.stride() == want.stride()


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: F.interpolate(x, scale_factor=0.7), torch.float32),  # a size that only the host knows
        (lambda x: x.float() * 2, torch.uint64),
        (lambda x: (x * 2).to(torch.uint64), torch.float32),
    ],
)
def test_torch_compile_keeps_the_strides_of_what_only_pytorch_can_hold(function, dtype):
    x = torch.randint(9, (2, 3, 10, 10)).to(dtype, memory_format=torch.channels_last)
    with pytest.warns(match=" runs "):
        got, want = torch.compile(function, backend="pumice", dynamic=True)(x.to("vk")), function(x)
    assert (got.device.type, got.stride(), got.cpu().tolist()) == ("vk", want.stride(), want.tolist())
