import math

import pytest
import torch
from support.oracle import assert_same, check, compute_of

import pumice


@pytest.mark.parametrize("subgroups", [True, False])
@pytest.mark.parametrize("shape", [(3, 5), (2, 5001), (700, 3)])
def test_scans(restrict, shape, subgroups):
    if not subgroups:
        restrict(subgroup_size=None, max_threads=128)
    x = torch.randint(-9, 9, shape)
    check(lambda x, y: (x.cumsum(1), x.cumsum(0), x.cummax(1), y.logcumsumexp(1)), x, torch.randn(shape))


@pytest.mark.parametrize("length", [7, 128, 129, 5000])
def test_sorting_is_stable_and_puts_nan_last(length):
    x = torch.randint(0, 50, (2, length)).float()
    x[0, ::5] = torch.nan
    check(lambda x: (x.sort(stable=True), x.T.sort(dim=0, descending=True, stable=True), x.topk(3).values), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
def test_top_k_of_a_long_row_is_the_beginning_of_a_stable_sort(dtype):
    """Rows 1 and 2 leave fewer numbers than are asked for, and those lie in the last, ragged group."""
    x = torch.randint(-300, 300, (4, 2053)).to(dtype)
    least, greatest = (-torch.inf, torch.nan) if dtype.is_floating_point else (-(2**63), 2**63 - 1)
    x[1, :-2], x[2, :-3], x[3, 100::900] = least, greatest, greatest
    x[2, -1] = torch.inf if dtype.is_floating_point else greatest
    program = pumice.compile(lambda x: (x.topk(5), x.T.topk(5, 0, largest=False)), (x,), fallback=False)
    largest, smallest = program(x)
    expected = [y[:, :5] for descending in (True, False) for y in x.sort(descending=descending, stable=True)]
    assert_same([*largest, *(y.T for y in smallest)], expected, rtol=0, atol=0)
    sorts = [node for node in compute_of(program).execute_nodes if node.label == "sort"]
    assert max(node.writes[0].type.numel for node in sorts) == 4 * 5 * 32


def test_the_last_of_several_writes_wins():
    def write(x, rows, values, columns):
        return x.index_put((rows,), values), x.scatter(1, columns, values[:4])

    rows, columns = torch.randint(4, (300,)), torch.randint(3, (4, 16))
    check(write, torch.zeros(4, 16).half(), rows, torch.randn(300, 16).half(), columns, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool]
)
def test_accumulating_under_contention(dtype):
    def accumulate(x, positions, values, factors):
        extremes = [
            x.scatter_reduce(0, positions, values, way, include_self=False) for way in ("amin", "amax")
        ]
        return x.scatter_add(0, positions, values), extremes, x.scatter_reduce(0, positions, factors, "prod")

    values, factors = torch.randint(-9, 9, (2000,)), torch.randint(2, (2000,)) * 2 - 1
    factors[::97] = 2
    x, positions = torch.ones(6, dtype=dtype), torch.randint(5, (2000,))
    check(accumulate, x, positions, values.to(dtype), factors.to(dtype), rtol=0, atol=0)


@pytest.fixture(params=["as offered", "by swapping"])
def float_atomics(request, restrict):
    if request.param == "by swapping":
        restrict(atomic_float_add=False)


def test_a_crowd_in_one_place_loses_no_update(device, float_atomics):
    count = 4000 if device.capabilities.software else 1 << 20

    def crowd(x, at, values):
        return (
            x.index_add(0, at, values % 3),
            x.scatter_reduce(0, at, values, "amax"),
            x.scatter(0, at, values),
        )

    check(crowd, torch.zeros(2), torch.ones(count).long(), torch.arange(float(count)), rtol=0, atol=0)


def test_accumulating_keeps_special_values(float_atomics):
    def accumulate(x, at, values):
        return torch.stack([x.scatter_reduce(0, at, values, way) for way in ("sum", "prod", "amin", "amax")])

    specials = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan])
    x, *values = torch.cartesian_prod(specials, specials, specials).T.contiguous()
    given = x, torch.arange(len(x)).repeat(2), torch.cat(values)
    got, want = check(accumulate, *given, rtol=0, atol=0)(*given)[:2], accumulate(*given)[:2]
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


def test_a_bad_position_writes_nothing():
    x, values = torch.zeros(4), torch.ones(2)
    program = check(lambda x, at, values: x.index_copy(0, at, values), x, torch.tensor([0, 3]), values)
    for bad in 4, -1, 2**40:
        with pytest.raises(IndexError):
            program(x, torch.tensor([1, bad]), values)
    assert program(x, torch.tensor([2, 1]), values).tolist() == [0, 1, 1, 0]


def test_long_rows_are_scanned_in_pieces(restrict):
    restrict(cores=16)
    x = torch.randint(-9, 9, (2, 20_001, 2))
    check(lambda x: (x.cumsum(1), x.float().cummax(1), x.float().logcumsumexp(1)), x)
