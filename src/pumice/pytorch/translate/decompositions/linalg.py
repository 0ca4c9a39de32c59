"""Determinants, least squares and the matrix exponential."""

import math
from typing import Any

import torch
from torch import Tensor, linalg

from pumice.pytorch.translate.decompositions.registry import decomposes, iterate

_TAYLOR_DEGREES = {torch.float32: 10, torch.float64: 18}
"""For a matrix whose norm is at most one."""


def _are_real(*args: Any) -> bool:
    return all(x.dtype in _TAYLOR_DEGREES for x in args if isinstance(x, Tensor))


def _are_square(a: Tensor) -> bool:
    return _are_real(a) and a.dim() >= 2 and a.shape[-1] == a.shape[-2]


def _factored(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The permutation's sign, U's diagonal, and the factors. Autograd expects those of this transpose."""
    packed, pivots, _ = linalg.lu_factor_ex(a.mT if a.is_contiguous() else a)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    return (1 - swaps % 2 * 2).to(a.dtype), packed.diagonal(0, -2, -1), packed, pivots


@decomposes("aten._linalg_det.default", eager=True, applies=_are_square)
def det(a: Tensor) -> Any:
    sign, diagonal, *factors = _factored(a)
    return sign * diagonal.prod(-1), *factors


@decomposes("aten._linalg_slogdet.default", eager=True, applies=_are_square)
def slogdet(a: Tensor) -> Any:
    sign, diagonal, *factors = _factored(a)
    return sign * diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factors


@decomposes("aten.linalg_lstsq.default", eager=True, applies=_are_real)
def least_squares(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """CUDA's "gels" takes the rank to be full, and goes by QR. The others go by singular values."""
    if (driver := (driver or "gelsy").lower()) not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(
            "torch.linalg.lstsq: parameter `driver` should be one of (gels, gelsy, gelsd, gelss)"
        )
    if a.dim() < 2:
        raise RuntimeError("torch.linalg.lstsq: input must have at least 2 dimensions.")
    (height, width), is_vector = a.shape[-2:], b.dim() == 1 or b.shape == a.shape[:-1]
    b, nothing = b[..., None] if is_vector else b, a.new_empty(0)
    a = a.expand(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), height, width)
    if driver == "gels":
        x, rank, values = _with_full_rank(a, b), nothing.long(), nothing
    else:
        u, values, vh = linalg.svd(a, full_matrices=False)
        epsilon = torch.finfo(a.dtype).eps
        counts = values > values[..., :1] * (
            epsilon * max(height, width) if rcond is None else epsilon if rcond < 0 else rcond
        )
        x, rank = vh.mT @ (torch.where(counts, 1 / values, 0)[..., None] * (u.mT @ b)), counts.sum(-1)
    has_residuals = height > width and driver != "gelsy" and bool((rank == width).all())
    residuals = (a @ x - b).square().sum(-2) if has_residuals else nothing.clone()
    x = x.mT.contiguous().mT  # by columns, as LAPACK leaves it
    return x[..., 0] if is_vector else x, residuals, rank, nothing.clone() if driver == "gelsy" else values


def _with_full_rank(a: Tensor, b: Tensor) -> Tensor:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = linalg.qr(a if is_tall else a.mT)
    if (r.diagonal(0, -2, -1) == 0).any():
        raise linalg.LinAlgError("torch.linalg.lstsq: the input matrix does not have full rank")  # type: ignore[attr-defined]
    x: Tensor = (
        linalg.solve_triangular(r, q.mT @ b, upper=True)
        if is_tall
        else q @ linalg.solve_triangular(r.mT, b, upper=False)
    )
    return x


@decomposes("aten.linalg_matrix_exp.default", eager=True, applies=_are_square)
def matrix_exp(a: Tensor) -> Any:
    """Taylor's series of a scaled matrix, squared back."""
    if not a.shape[-1]:
        return a.clone()
    norms = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    squarings = norms.log2().ceil().nan_to_num(0, 0).clamp_min(0)
    scaled = torch.where(norms < math.inf, a * 0.5**squarings, math.nan)
    identity = total = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    for degree in range(_TAYLOR_DEGREES[a.dtype], 0, -1):
        total = identity + scaled @ total / degree

    def squared(x: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(left > 0, x @ x, x), left - 1

    return iterate(lambda _, left: (left > 0).any(), squared, (total.contiguous(), squarings))[0]
