"""Seeded arrays in which ordinary numbers stand beside those that break careless rewrites."""

import numpy as np

FLOAT32 = np.finfo(np.float32)
NOT_FINITE = [np.inf, -np.inf, np.nan]
EXTREMES = [*NOT_FINITE, FLOAT32.min, FLOAT32.max, 0.0, -0.0, 1.0, -1.0, 1e30, -1e30, 70_000.0, 1e-30]


def with_extremes(rng, shape, share=0.2, among=EXTREMES):
    ordinary = rng.standard_normal(shape)
    return np.where(rng.random(shape) < share, rng.choice(among, shape), ordinary).astype(np.float32)


def of_any_magnitude(rng, shape, per=()):
    """From 1e-9 to 1e9. `per` is the shape of the magnitudes, which broadcasts."""
    return (rng.standard_normal(shape) * 10.0 ** rng.uniform(-9, 9, per)).astype(np.float32)


def assert_identical(got, want):
    """The signs of zeros too, though not those of NaN."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want))


def assert_within(got, want, bound):
    """Infinities and NaN in the same places, and other numbers within `bound` of each other."""
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    errors = np.abs(got[finite].astype(np.float64) - want[finite])
    assert (errors <= np.broadcast_to(bound, want.shape)[finite]).all(), errors.max()
