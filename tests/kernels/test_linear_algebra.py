"""Factorisations, on both sides of a panel's width. Those that are not unique are multiplied out."""

import pytest
import torch
from support.oracle import assert_same, check
from torch import linalg

import pumice


def well_conditioned(*shape):
    q, _ = linalg.qr(torch.randn(*shape))
    return q * torch.linspace(1, 3, shape[-1])


@pytest.mark.slow
def test_solving_within_one_panel_and_across_three():
    def model(a, b):
        lower = linalg.cholesky(a @ a.mT)
        return lower, linalg.solve(a, b), linalg.solve_triangular(lower.mT, b, upper=True)

    check(
        lambda *x: (model(*x[:2]), model(*x[2:])),
        well_conditioned(3, 5, 5),
        torch.randn(5, 2),
        well_conditioned(2, 70, 70),
        torch.randn(2, 70, 3),
    )


@pytest.mark.slow
def test_factors_are_lapacks_own():
    """The tall one has several rows for each thread, and a column of zeros."""
    tall = torch.randn(2, 300, 7) * torch.tensor([1, 1e20, 0, 1e-20, 1, 1, 1])
    scale = tall.abs().amax(1, keepdim=True).clamp_min(1e-30)

    def model(tall, wide):
        (packed, tau), lu = torch.geqrf(tall), linalg.lu_factor_ex(tall)
        return (
            packed.tril(-1),
            packed.triu() / scale,
            tau,
            lu.LU.tril(-1),
            lu[1:],
            linalg.lu(wide),
            linalg.qr(wide),
        )

    check(model, tall, torch.randn(35, 40))


def test_spectra_with_repeated_opposite_and_zero_values():
    values = torch.tensor([[-2.0, -2, 0, 0, 1e-3, 1, 2, 2, 2, 5, 7], [0] * 11, [3e30] * 10 + [-1e30]])
    q, p = (linalg.qr(torch.randn(3, rows, 11))[0] for rows in (11, 19))
    square, tall = (x * values[:, None] @ q.mT for x in (q, p))
    program = pumice.compile(lambda a, b: (linalg.eigh(a), linalg.svd(b)), (square, tall), fallback=False)
    (w, v), (u, s, vh) = program(square, tall)
    scale = values.abs().amax(1).clamp_min(1)[:, None, None]
    found = w[:, None], s[:, None], v * w[:, None] @ v.mT, u[..., :11] * s[:, None] @ vh
    expected = values.sort()[0][:, None], values.abs().sort(descending=True)[0][:, None], square, tall
    assert_same([x / scale for x in found], [x / scale for x in expected], atol=3e-6, rtol=0)
    for x in v, u, vh:
        assert_same(x.mT @ x, torch.eye(x.shape[1]).expand_as(x), atol=3e-6, rtol=0)


@pytest.mark.parametrize(
    ("function", "number", "message"),
    [
        (linalg.inv, 1, "singular"),
        (linalg.cholesky, -1, "not positive-definite"),
        (linalg.eigvalsh, torch.nan, "converge"),
    ],
)
def test_a_bad_matrix_gives_pytorchs_error(function, number, message):
    good = torch.eye(3).repeat(2, 1, 1)
    program, bad = check(function, good), torch.stack([good[0], torch.full((3, 3), float(number))])
    for run in function, program:
        with pytest.raises(linalg.LinAlgError, match=message):
            run(bad)
    assert_same(program(good), function(good))
