import pytest
import torch
from support.oracle import check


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


def test_the_last_of_several_writes_wins():
    def write(x, rows, values, columns):
        return x.index_put((rows,), values), x.scatter(1, columns, values[:4])

    rows, columns = torch.randint(4, (300,)), torch.randint(3, (4, 16))
    check(write, torch.zeros(4, 16).half(), rows, torch.randn(300, 16).half(), columns, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.int64, torch.int16, torch.uint8, torch.bool]
)
def test_accumulating_under_contention(dtype):
    def accumulate(x, positions, values):
        return x.scatter_add(0, positions, values), x.scatter_reduce(
            0, positions, values, "amin", include_self=False
        )

    check(
        accumulate, torch.ones(6, dtype=dtype), torch.randint(5, (2000,)), torch.randint(3, (2000,)).to(dtype)
    )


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
