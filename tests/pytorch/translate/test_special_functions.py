"""Special functions over all of float32's range, against PyTorch's in float64."""

import math

import pytest
import torch
from torch import special

import pumice

ENDS = torch.tensor([0, math.inf, -math.inf, math.nan, -1.0, 1.0])
POSITIVE = torch.cat([torch.logspace(-30, 30, 300), torch.linspace(0, 86, 800), ENDS])
REAL = torch.cat([POSITIVE, -POSITIVE])
PAIRS = [x.flatten() for x in torch.meshgrid(*[torch.logspace(-2, 5, 57)] * 2, indexing="ij")]
DEGREES = torch.linspace(-3, 3, 61).repeat(15), torch.arange(-1.0, 14).repeat_interleave(61)
FAMILIES = {
    "modified": {
        **dict.fromkeys((special.i0e, special.i1e), (REAL,)),
        **dict.fromkeys((special.i0, special.i1), (REAL[REAL.abs() < 88],)),
        special.modified_bessel_k0: (POSITIVE,),
        special.scaled_modified_bessel_k1: (POSITIVE,),
    },
    "tails": {
        special.erfcx: (REAL[~(REAL < -9)],),
        special.log_ndtr: (REAL[~(REAL.abs() > 1e18)],),
        special.ndtri: (torch.cat([POSITIVE, torch.linspace(0, 1, 200), 1 - POSITIVE]),),
        special.gammainc: PAIRS,
        special.gammaincc: (PAIRS[0], PAIRS[0] * (1 + 3 * PAIRS[0].rsqrt() * PAIRS[1].log10())),
        special.zeta: (1 + PAIRS[0], PAIRS[1]),
        lambda x: special.polygamma(3, x): (torch.cat([POSITIVE, -torch.linspace(0.1, 40.1, 57)]),),
    },
}


def results_of(cases):
    arguments = list(cases.values())
    program = pumice.compile(
        lambda *every: [f(*x) for f, x in zip(cases, every, strict=True)], arguments, fallback=False
    )
    for (function, given), found in zip(cases.items(), program(*arguments), strict=True):
        yield function, given[0], found, function(*(x.double() for x in given)).float()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_error_is_relative_even_in_the_tails(family):
    for function, _, found, expected in results_of(FAMILIES[family]):
        torch.testing.assert_close(
            found, expected, rtol=5e-5, atol=1e-36, equal_nan=True, msg=lambda x, f=function: f"{f}: {x}"
        )


def test_the_error_of_what_oscillates_is_relative_to_its_amplitude():
    waves = (
        special.bessel_j0,
        special.bessel_j1,
        special.bessel_y0,
        special.bessel_y1,
        special.spherical_bessel_j0,
    )
    cases = dict.fromkeys(waves, (REAL[~(REAL.abs() > 1e9)],)) | {
        special.airy_ai: (torch.linspace(-12, 24, 900),)
    }
    for function, x, found, expected in results_of(cases):
        amplitude = (x < 0) * 10.0 if function is special.airy_ai else (1 + x.abs()).rsqrt()
        is_close = (found - expected).abs() <= 2e-6 * amplitude + 2e-5 * expected.abs()
        assert (is_close | (found == expected) | (found.isnan() & expected.isnan())).all(), (
            function,
            x[~is_close],
        )


def test_chebyshev_polynomials():
    names = [f"chebyshev_polynomial_{x}" for x in "tuvw"] + ["shifted_chebyshev_polynomial_v"]
    for _, _, found, expected in results_of({getattr(special, x): DEGREES for x in names}):
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)
