"""Further random distributions: by transforming a draw, or by rejection."""

import math
from collections.abc import Callable

from pumice.errors import UnsupportedError
from pumice.ir import DType, Scalar, TensorType, Value, build, elementwise, fill, where
from pumice.pytorch.translate.operators.arithmetic import clamp, exp, log, log1p, rounded, sqrt, tan
from pumice.pytorch.translate.operators.random import DRAWS, Draw, exponentials, normal
from pumice.pytorch.translate.operators.statistics import log_poisson
from pumice.pytorch.translate.registry import aten

_GAMMA_TRIES, _COUNT_TRIES = 8, 64
"""All of them fail less often than a uniform of 24 bits is zero. The result is then the mode."""
_CANDIDATE_BITS, _FRACTION_BITS = 56, 24
_LEAST = {DType.FLOAT16: 2.0**-14}


def _check(holds: bool, out: TensorType) -> None:
    if not holds:
        raise UnsupportedError(f"its parameters are out of range for {out.dtype}")


def _cauchy(draw: Draw, out: TensorType, _like: object, median: float = 0, sigma: float = 1) -> Value:
    _check(out.dtype.is_float and sigma > 0, out)
    return tan((draw(out.shape) - 0.5 + 2.0**-25) * math.pi).to(out.dtype.arithmetic) * sigma + median


def _log_normal(draw: Draw, out: TensorType, _like: object, mean: float = 1, std: float = 2) -> Value:
    _check(std > 0, out)
    return exp(normal(draw, out, None, mean, std))


def _geometric(draw: Draw, out: TensorType, _like: object, p: float) -> Value:
    _check(0 < p < 1, out)
    return clamp(rounded(Scalar.CEIL, exponentials(draw, out.shape) / -math.log1p(-p)), 1)


def _leaky_slopes(
    draw: Draw,
    out: TensorType,
    x: Value,
    noise: Value,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
) -> list[Value]:
    x = x.to(x.dtype.arithmetic)
    if not training:
        return [where(x > 0, x, x * ((low + high) / 2)), noise]
    slopes = where(x <= 0, draw(x.shape).to(x.dtype) * (high - low) + low, 1)
    return [x * slopes, slopes]


def _first_accepted(candidates: Value, is_accepted: Value, otherwise: Value) -> Value:
    """Along the last axis. Each integer goes with the number of its try, so that one reduction finds it."""
    last, tries = candidates.rank - 1, candidates.shape[-1]
    numbered = where(is_accepted, build.iota([tries], 0, DType.INT64), tries) * 2**_CANDIDATE_BITS
    first = build.reduce(Scalar.MIN, numbered + where(is_accepted, candidates, otherwise), [last])
    return build.squeeze(first & (2**_CANDIDATE_BITS - 1), [last])


def _column(x: Value) -> Value:
    return build.unsqueeze(x.to(DType.FLOAT32), x.rank)


def _log_gamma_draws(draw: Draw, concentration: Value) -> Value:
    """By Marsaglia and Tsang. Small concentrations give numbers that only their logarithms can hold."""
    alpha, tries = _column(concentration), TensorType(DType.FLOAT32, (*concentration.shape, _GAMMA_TRIES))
    d = where(alpha < 1, alpha + 1, alpha) - 1 / 3
    x, offset = normal(draw, tries, None), 8 << _FRACTION_BITS
    step = x / sqrt(d * 9)
    # d * (1 - v + log(v)) + x * x / 2, for v = (1 + step) ** 3, with the terms that cancel taken out.
    rest = log1p(step) - step * (1 - step * (0.5 - step / 3))
    rest = where(abs(step) < 0.05, step * step * step * step * (step * (0.2 - step / 6) - 0.25), rest)
    is_accepted = (step > -1) & (-exponentials(draw, tries.shape) < rest * d * 3)
    fixed = (x * 2**_FRACTION_BITS).to(DType.INT64) + offset
    x = (_first_accepted(fixed, is_accepted, fill(offset, DType.INT64)) - offset).to(
        DType.FLOAT32
    ) / 2**_FRACTION_BITS
    alpha, d = (build.squeeze(y, [y.rank - 1]) for y in (alpha, d))
    boost = where(alpha < 1, -exponentials(draw, alpha.shape) / alpha, 0)
    return log(d) + log1p(x / sqrt(d * 9)) * 3 + boost


def _gamma(draw: Draw, out: TensorType, concentration: Value, _generator: None = None) -> Value:
    return clamp(exp(_log_gamma_draws(draw, concentration)), _LEAST.get(out.dtype, 2.0**-126))


def _dirichlet(draw: Draw, out: TensorType, concentration: Value, _generator: None = None) -> Value:
    logarithms, last = _log_gamma_draws(draw, concentration), [concentration.rank - 1]
    weights = exp(logarithms - build.reduce(Scalar.MAX, logarithms, last))
    return clamp(
        weights / build.reduce(Scalar.ADD, weights, last), _LEAST.get(out.dtype, 2.0**-126), 1 - 2.0**-24
    )


def _count(
    draw: Draw, mean: Value, variance: Value, mode: Value, log_chance: Callable[[Value], Value]
) -> Value:
    """By Stadlober's ratio of uniforms, whose hat covers any Poisson distribution and any binomial one."""
    shape = (*mean.shape[:-1], _COUNT_TRIES)
    width = sqrt(variance + 0.5) * math.sqrt(8 / math.e) + (3 - math.sqrt(12 / math.e))
    u = 1 - draw(shape)
    count = rounded(Scalar.FLOOR, mean + 0.5 + width * (draw(shape) - 0.5) / u)
    is_accepted = (count >= 0) & (log(u) * 2 <= log_chance(count) - log_chance(mode))
    found = _first_accepted(where(is_accepted, count, 0).to(DType.INT64), is_accepted, mode.to(DType.INT64))
    return where(build.squeeze(mean > 0, [mean.rank - 1]), found, 0)


def _poisson(draw: Draw, out: TensorType, rate: Value, _generator: None = None) -> Value:
    rate = _column(rate)
    rate = where(elementwise(Scalar.REQUIRE, (rate >= 0) & (rate < 2.0 ** (_CANDIDATE_BITS - 1))), rate, 0)
    return _count(draw, rate, rate, rounded(Scalar.FLOOR, rate), lambda k: log_poisson(k, rate))


def _binomial(draw: Draw, out: TensorType, trials: Value, chance: Value, _generator: None = None) -> Value:
    trials, chance = (build.broadcast(x, out.shape) for x in (trials, chance))
    n, p = _column(trials), clamp(_column(elementwise(Scalar.MIN, chance, 1 - chance)), 0)

    def log_chance(k: Value) -> Value:
        return where(k <= n, log_poisson(k, n * p) + log_poisson(n - k, n - n * p), -math.inf)

    rarer = _count(draw, n * p, n * p * (1 - p), rounded(Scalar.FLOOR, (n + 1) * p), log_chance).to(
        trials.dtype
    )
    return where(chance.ne(chance), math.nan, where(chance > 0.5, trials - rarer, rarer))


DRAWS.update(
    {
        aten.cauchy.default: _cauchy,
        aten.log_normal.default: _log_normal,
        aten.geometric.default: _geometric,
        aten.rrelu_with_noise_functional.default: _leaky_slopes,
        aten._standard_gamma.default: _gamma,
        aten._sample_dirichlet.default: _dirichlet,
        aten.poisson.default: _poisson,
        aten.binomial.default: _binomial,
    }
)
