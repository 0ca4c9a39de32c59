"""What kernels do for themselves where a device has no int64, float16 or narrow stores."""

import math

import pytest
import torch
from support.oracle import assert_same, check

import pumice

SIZES = [1, 2, 3, 31, 2**16 + 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 10**15 + 37, 2**62, 2**63 - 1]
EDGES = torch.tensor([0, -(2**63), *SIZES, *(-size for size in SIZES)])


@pytest.fixture(autouse=True)
def least(restrict):
    restrict(int64=False, atomics64=False, float16=False, storage8=False, storage16=False, matrix_shapes=())
    restrict(atomic_float_add=False)


def random_int64(*shape):
    """Of every length."""
    return torch.randint(-(2**63), 2**63 - 1, shape) >> torch.randint(64, shape)


def exactly(model, *args):
    return check(model, *args, rtol=0, atol=0)


def test_int64_arithmetic():
    def arithmetic(a, b):
        numbers = [a + b, a - b, a * b, a & b, a | b, a ^ b, a.minimum(b), a.maximum(b), ~a + -b, a.abs() * b]
        return torch.stack(numbers), torch.stack([a < b, a <= b, a == b, a != b]), a**3 + (2**40 + 5)

    x = torch.cat([EDGES, random_int64(20)])
    exactly(arithmetic, x[:, None], x)


def test_int64_division():
    x = torch.cat([EDGES, random_int64(40)])
    divisors = x[(x != 0) & (x != -1)]  # the most negative number over -1 kills PyTorch
    exactly(lambda a, b: (a.div(b, rounding_mode="trunc"), a // b, a % b, a % 10**10), x[:, None], divisors)


def test_int64_shifts():
    exactly(lambda a, n: (a << n, a >> n), EDGES[:, None], torch.arange(66))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_int64_conversions_round_correctly(dtype):
    kept = 1 - int(math.log2(torch.finfo(dtype).eps))
    halves = [
        (2**kept + odd << shift) + off for odd in (1, 3) for shift in range(63 - kept) for off in (-1, 0, 1)
    ]
    x = torch.cat([EDGES, torch.tensor(halves), -torch.tensor(halves), random_int64(500)])
    floats = torch.cat([x.to(dtype) * 0.75, torch.tensor([0.9, -0.9, -(2.0**63), 1e-30], dtype=dtype)])
    exactly(lambda x, y, z: (x.to(dtype), x.int(), x.bool(), y.long(), z.long()), x, floats, x.int())


def test_int64_across_threads():
    x = random_int64(3, 700)
    exactly(lambda x: (x.sum(1), x.amax(1), x.argmin(1), x.cumsum(1), x.sort(stable=True)), x)


def test_a_position_is_not_narrowed():
    x = torch.arange(4.0)
    program = exactly(lambda x, at: x[at], x, torch.tensor([3, -1]))
    with pytest.raises(IndexError):
        program(x, torch.tensor([1, 2**32 + 1]))


def test_int64_accumulates_without_wide_atomics():
    def accumulate(x, at, values):
        others = [x.scatter_reduce(0, at, values | 1, kind) for kind in ("amin", "amax", "prod")]
        return x.scatter_add(0, at, values), others

    exactly(accumulate, random_int64(6), torch.randint(5, (3000,)), random_int64(3000))


def test_float64_accumulates_without_wide_atomics():
    x, at, values = torch.randn(6, 3).double(), torch.randint(5, (500,)), torch.randn(500, 3).double()
    check(lambda x, at, values: x.index_add(0, at, values), x, at, values)


def test_every_float16_is_read_exactly_and_every_tie_goes_to_even():
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    ordered = torch.cat([every[every.isfinite()].float(), torch.tensor([-65536.0, 65536])]).sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    x = torch.cat([every.float(), ties, *beside, torch.tensor([1e-40, 1e-10, 1e5, -3e38])])
    program = exactly(lambda every, x: (every.float(), x.half()), every, x)
    assert torch.equal(program(every, x)[1].signbit()[~x.isnan()], x.signbit()[~x.isnan()])


def test_a_python_float_that_varies_needs_no_float64(restrict):
    restrict(float64=False)

    def blend(x, share):
        return x * share + x.flip(0) * (1 - share)

    compiled, x = torch.compile(blend, backend="pumice", options={"fallback": False}), torch.randn(5)
    for share in 0.1, 0.2, 0.3:
        assert_same(compiled(x, share), blend(x, share))


def test_a_float_made_from_a_dynamic_size_needs_no_float64(restrict):
    restrict(float64=False)

    def scaled(x):
        return x / len(x) ** 0.5 + math.sqrt(x.numel())

    compiled = torch.compile(scaled, backend="pumice", options={"fallback": False})
    for x in torch.randn(2, 3), torch.randn(5, 3), torch.randn(7, 3):
        assert_same(compiled(x), scaled(x))
    with pytest.raises(pumice.UnsupportedError, match="float64"):
        pumice.compile(lambda x: x.sum().double().sqrt(), (x,), fallback=False)


def test_steps_between_tensors_need_no_float64(restrict):
    restrict(float64=False)

    def spaced(a, b):
        return torch.linspace(a, b, 8), torch.linspace(a, 3, 1), torch.logspace(-1, b, 5, base=2)

    check(spaced, torch.tensor(-0.3), torch.tensor(7))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool])
def test_copies_convert_without_float64(restrict, dtype):
    restrict(float64=False)
    want, row = torch.zeros(2, 3, dtype=dtype), torch.tensor([0, -2.75, 1e6], dtype=torch.float64)
    got = pumice.tensor(want)
    for ours, theirs in (
        (1.5, torch.tensor(1.5)),
        (pumice.tensor(row), row),
        (pumice.tensor(row.int()), row.int()),
    ):
        assert got.copy_(ours).clone().numpy().tolist() == want.copy_(theirs).tolist()
