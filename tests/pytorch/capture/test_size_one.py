"""A dynamic size that is 1 in a call, though export traced it as larger."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same
from support.routes import by_dynamo, by_export, through_an_archive
from torch.export import Dim

import pumice
from pumice.pytorch.capture.export import as_module

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MANY, ONE = torch.arange(12.0).view(4, 3), torch.arange(3.0).view(1, 3)


def by_archive(model, x, dynamic):
    exported = torch.export.export(as_module(model), (x,), dynamic_shapes=[{0: Dim.AUTO}])
    return pumice.compile(through_an_archive(exported))


def squeezed_in_place(x):
    y = x * 2
    y.squeeze_(0)
    return y


@pytest.mark.parametrize("route", [by_export, by_archive])
@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.squeeze() * 2,
        lambda x: x.squeeze(0).sum(0),
        lambda x: x.T[None].squeeze((0, -1)).float(),
        lambda x: x.squeeze().index_select(0, torch.zeros(1, dtype=torch.int64)),
        squeezed_in_place,
    ],
)
def test_a_call_is_refused_where_squeeze_would_drop_the_axis(route, model):
    compiled = route(model, MANY, True)
    assert_same(compiled(MANY[:2]), model(MANY[:2]))
    with pytest.raises(pumice.InputError, match="axis 0"):
        compiled(ONE)


def doubled_end(x):
    y = x.clone()
    y[-2:] *= 2
    return y


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:2] * 2,
        lambda x: x[1] * 2,
        lambda x: x[:, x[0] >= 0][:2] * 2,
        lambda x: x[-2] * 2,
        lambda x: x.topk(2, 0).values,
        lambda x: x.narrow(0, 1, 1) + x[:1],
        lambda x: (x > 4).sum_to_size(1, 3),
        doubled_end,
    ],
)
def test_a_call_is_refused_where_the_graph_counts_on_a_second_element(model):
    compiled = by_export(model, MANY, True)
    assert_same(compiled(MANY[:3]), model(MANY[:3]))
    with pytest.raises(pumice.InputError, match="axis 0"):
        compiled(ONE)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:1] + x[-1:],
        lambda x: torch.cat([x, x]).roll(1, 0),
        lambda x: x.sum_to_size(1, 3),
        lambda x: x[:, :1].squeeze(1),
        lambda x: x.squeeze().exp().reshape(-1),
        lambda x: F.mse_loss(x[:, :1].squeeze(), x[:, 1:2].squeeze()),
    ],
)
def test_what_holds_at_one_too(model):
    assert_same(by_export(model, MANY, True)(ONE), model(ONE))


@pytest.mark.parametrize(
    "model", [lambda x: x + 1 if x.shape[0] == 1 else x - 1, lambda x: x + 1 if x.shape[0] > 1 else x - 1]
)
def test_a_branch_on_a_size_of_one(model):
    with pytest.warns(match="asks whether a dynamic size is 1") as said:
        by_export(model, MANY, True)
    assert [x.filename for x in said if x.category is UserWarning] == [__file__]
    with pytest.raises(pumice.InputError):
        pumice.compile(model, (MANY,), dynamic_shapes=[{0: Dim("rows", min=2)}])(ONE)
    compiled = by_dynamo(model, MANY, True)
    assert_same([compiled(MANY), compiled(ONE)], [model(MANY), model(ONE)])


def test_a_branch_that_has_a_guard_needs_no_warning():
    compiled = by_export(lambda x: x + 1 if x.shape[0] > 2 else x - 1, MANY, True)
    with pytest.raises(pumice.InputError):
        compiled(ONE)


def test_squeezing_a_size_from_the_data_warns_if_a_result_could_show_it():
    def positions(x):
        return (x[:, 0] > 8).nonzero().squeeze()

    with pytest.warns(match="keeps the axis"):
        by_export(positions, MANY, False)
    assert_same(by_export(lambda x: x.index_select(0, positions(x)), MANY, False)(MANY), MANY[3:])


def test_a_size_that_may_be_zero():
    def compiled(model):
        return pumice.compile(model, (MANY,), dynamic_shapes=[{0: Dim("rows")}])

    squeezed = compiled(lambda x: x.squeeze() * 2)
    assert squeezed(MANY[:0]).shape == (0, 3)
    for program, x in (
        (squeezed, ONE),
        (compiled(lambda x: x[:2] * 2), ONE),
        (compiled(lambda x: x[0] * 2), ONE[:0]),
    ):
        with pytest.raises(pumice.InputError, match="axis 0"):
            program(x)
