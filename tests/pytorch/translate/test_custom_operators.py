"""The body of a `torch.library.custom_op` is compiled, unless that could change what it means."""

import itertools

import pytest
import torch
from support.oracle import assert_same, check, kernels

import pumice

OUTSIDE, NUMBERS = torch.ones(3), itertools.count()


def operator_of(body):
    made = torch.library.custom_op(
        f"bodies::number{next(NUMBERS)}", body, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    made.register_fake(torch.empty_like)
    return lambda x: made(x + 1) * 2


def test_it_fuses_with_its_neighbours():
    model = operator_of(lambda x: x.sin().mul_(torch.tensor([1.0, 2, 3])))
    assert len(kernels(check(model, torch.randn(2, 3)))) == 1


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: torch.from_numpy(x.numpy() * 2), "cannot be traced"),
        (lambda x: x * OUTSIDE, "not among its arguments"),
        (lambda x: x * 2 if len(x) == 2 else -x, "cannot be traced|dynamic sizes"),
    ],
)
def test_what_tracing_would_freeze_stays_on_the_cpu(body, reason):
    model, is_dynamic = operator_of(body), "dynamic" in reason
    shapes = ({0: torch.export.Dim("n")},) if is_dynamic else None
    with pytest.warns(UserWarning, match=reason):
        program = pumice.compile(model, (torch.randn(2, 3),), dynamic_shapes=shapes)
    OUTSIDE.add_(1)
    assert_same(program(x := torch.randn(5 if is_dynamic else 2, 3)), model(x))
