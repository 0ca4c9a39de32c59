"""What both attention kernels do to a score."""

import math

from pumice.ir import Size
from pumice.ir.ops import Attention
from pumice.kernels.access import Loader
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.transcendental import tanh
from pumice.spirv import BOOL, U32, Glsl, Value


def scaled(op: Attention, score: Value) -> Value:
    return tanh(score * (op.scale / op.cap)) * op.cap if op.cap else score * op.scale


def masked(score: Value, entry: Value) -> Value:
    return entry.select(score, -math.inf) if entry.type == BOOL else score + entry


def first_query(k: TensorKernel, start: Loader | None, keys: Size) -> Value:
    """Its position among the keys."""
    if start is None:
        return k.u32(0)
    return start((), 1)[0].call(Glsl.SMax, 0).bitcast(U32).call(Glsl.UMin, k.integer(keys))


def greater(a: Value, b: Value) -> Value:
    """A NaN need not win: it spoils its own weight, and so the row."""
    return a.call(Glsl.NMax, b)
