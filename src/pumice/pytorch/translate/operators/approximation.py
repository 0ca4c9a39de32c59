"""Polynomials for the smooth parts of special functions, fitted to PyTorch's own in float64."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.polynomial import Chebyshev

from pumice.errors import UnsupportedError
from pumice.ir import Array, DType, Value, as_value
from pumice.pytorch.compat.dispatcher import without_dispatch_modes
from pumice.pytorch.translate.registry import translates

Reference = Callable[[torch.Tensor], torch.Tensor]
special = partial(translates, promote=True, keeps_precision=True)


def single(x: Value) -> Value:
    if x.dtype is not DType.FLOAT32:
        raise UnsupportedError("its GPU form is only as precise as float32")
    return x


def series(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def fitted(function: Reference, x: Value, low: float, high: float, degree: int) -> Value:
    """The function's Chebyshev interpolant, by Clenshaw's recurrence. It is never called at either end."""

    def sample(nodes: Array) -> Array:
        with without_dispatch_modes():
            return np.array(function(torch.from_numpy(nodes)).tolist())

    first, *others, last = map(float, Chebyshev.interpolate(sample, degree, domain=[low, high]).coef)
    twice = (single(x) - (low + high) / 2) * (4 / (high - low))
    near, far = twice * last + others.pop(), as_value(last, x.dtype)
    for coefficient in reversed(others):
        near, far = twice * near - far + coefficient, near
    return twice * 0.5 * near - far + first


def on_half_line(function: Reference, x: Value, middle: float, degree: int) -> Value:
    """For a function of any x from zero on, which has a limit. Half of the nodes lie below `middle`."""
    return fitted(lambda u: function(middle / u - middle), middle / (x + middle), 0, 1, degree)
