"""Activation functions."""

import math

from pumice.ir import Scalar, Value, elementwise, where
from pumice.pytorch.translate.operators.arithmetic import clamp, exp
from pumice.pytorch.translate.registry import aten, translates


@translates(aten.relu.default, promote=True)
def relu(x: Value) -> Value:
    return clamp(x, 0)


@translates(aten.hardtanh.default, promote=True)
def hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return clamp(x, low, high)


@translates(aten.leaky_relu.default, promote=True)
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return where(x > 0, x, x * slope)


@translates(aten.sigmoid.default, promote=True)
def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


@translates(aten.silu.default, promote=True)
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@translates(aten.gelu.default, promote=True)
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * sigmoid(x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))
    return x * elementwise(Scalar.NORMAL_CDF, x)


@translates(aten.elu.default, promote=True)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, elementwise(Scalar.EXPM1, x * input_scale) * (alpha * scale))
