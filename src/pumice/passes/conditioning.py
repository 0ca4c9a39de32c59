"""Which values can bear rounding to half. What reads a value decides that, and never its size."""

import math

import numpy as np

from pumice.ir import DType, Graph, Scalar, Value, ops
from pumice.ir.build import number_in
from pumice.ir.graph import ancestors, behind_views, keeps_precision
from pumice.ir.scalar import COMPARISONS
from pumice.ir.weight import LazyWeight
from pumice.passes.deferred import magnitude
from pumice.passes.large_arrays import extremes

CONTRACTIONS = (ops.Matmul, ops.IndexedMatmul, ops.Conv, ops.Attention)
BOUNDARIES = (ops.HostStep, ops.Assign, ops.Sequential, ops.AttentionPass)
"""Their operands keep their types. Those of the last are gradients, which half may not hold."""
_LARGEST_OFFSET = 64
"""Beyond it, the steps between halves are a sixteenth or more."""
_HALF_MAX = 65504
_HALF_LEAST_NORMAL = 2.0**-14
_MOVES = (ops.View, ops.Gather, ops.Concat, ops.Pad, ops.Copy, ops.Cast)
_PERIODIC = {Scalar.SIN, Scalar.COS, Scalar.FMOD, Scalar.FLOOR, Scalar.CEIL, Scalar.TRUNC, Scalar.ROUND}


class Conditioning:
    def __init__(self, graph: Graph) -> None:
        self._graph, values = graph, graph.values
        handed_on = [x for value in values if isinstance(value.op, BOUNDARIES) for x in value.operands]
        self.results = set(map(behind_views, [*graph.outputs, *handed_on]))
        self._magnitudes = {x: _magnitude(x) for x in values if _is_float_constant(x)}
        self._downstream: set[Value] = set()
        """What a contraction computes, or helps to."""
        for value in values:
            if isinstance(value.op, CONTRACTIONS) or not self._downstream.isdisjoint(value.operands):
                self._downstream.add(value)
        angles = _sources([x for value in values if _reads_last_digits(value) for x in value.operands])
        # A distance by matmul, as in cdist, is a small difference of large squares.
        roots = [value for value in values if value.op == ops.Elementwise(Scalar.SQRT)]
        delicate = angles | _sources(roots, ops.Reduce)
        self.wide_contractions = {
            x for x in values if isinstance(x.op, CONTRACTIONS) and self._stays_wide(x, x in delicate)
        }
        """Those whose operands keep their type."""
        angles |= _sources([x for value in self.wide_contractions & delicate for x in value.operands])
        logits = _sources([value.operands[0] for value in values if _centres(value, Scalar.MAX)])
        self.keep_type = angles | logits | self.results
        """Angles and coordinates, the logits of a softmax with their masks, and what leaves the graph."""
        self.weights = self._weights() - self.keep_type
        """The constants to store in half."""

    def meets_large_number(self, value: Value) -> bool:
        """Whether an operand is beyond half's range, or an offset that would swallow the other's digits."""
        is_sum = value.op in (ops.Elementwise(Scalar.ADD), ops.Elementwise(Scalar.SUB))
        largest = max((self._magnitudes.get(behind_views(x), 0) for x in value.operands), default=0)
        return largest > (_LARGEST_OFFSET if is_sum else _HALF_MAX)

    def _stays_wide(self, contraction: Value, is_delicate: bool) -> bool:
        """Whether half cannot hold its weight, or it turns raw coordinates into angles or distances."""
        operands = contraction.operands[:3]
        is_raw = self._downstream.isdisjoint(operands)
        fits = all(self._fits_half(behind_views(x)) for x in operands)
        return (is_delicate and is_raw) or not fits or keeps_precision(contraction)

    def _fits_half(self, value: Value) -> bool:
        largest = self._magnitudes.get(value, 0)
        return largest == 0 or _HALF_LEAST_NORMAL <= largest <= _HALF_MAX

    def _weights(self) -> set[Value]:
        """Constants that reach half contractions unchanged, or are looked up as embeddings."""
        graph = self._graph
        raw = [value for value in graph.values if value not in self._downstream]
        compared = _sources([x for value in raw if _takes_difference(value) for x in value.operands])
        exposed = compared | _sources([value for value in raw if value in self.results])
        rounded_anyway: set[Value] = set()

        def rounds(user: Value, value: Value) -> bool:
            if isinstance(user.op, CONTRACTIONS):
                return user not in self.wide_contractions and value not in user.operands[3:]
            return isinstance(user.op, _MOVES) and user in rounded_anyway

        for value in reversed(graph.values):
            others = [user for user in graph.users[value] if not rounds(user, value)]
            is_tied = len(others) < len(graph.users[value])
            if value not in self.results and all(
                _is_embedding(user) and (is_tied or user not in exposed) for user in others
            ):
                rounded_anyway.add(value)
        return {x for x in self._magnitudes if x in rounded_anyway and self._fits_half(x)}


def _sources(values: list[Value], *stops: type[ops.Op]) -> set[Value]:
    """The floats that `values` are computed from, back to the results of contractions or of `stops`."""
    between = ancestors(values, stop=lambda x: isinstance(x.op, CONTRACTIONS + stops) or not x.dtype.is_float)
    return between.union(values, *(x.operands for x in between))


def _reads_last_digits(value: Value) -> bool:
    if isinstance(value.op, ops.Cast):
        return value.dtype.is_integer and value.operands[0].dtype.is_float
    return isinstance(value.op, ops.Elementwise) and value.op.function in _PERIODIC


def _takes_difference(value: Value) -> bool:
    """Whether it subtracts values that may nearly cancel. A norm's mean and epsilon do not count."""
    if not isinstance(value.op, ops.Elementwise):
        return False
    if value.op.function is Scalar.ADD:
        return number_in(value.operands[1]) is not None and _reduction_behind(value.operands[0]) is None
    if value.op.function in COMPARISONS:
        return not _is_overflow_test(value)
    return value.op.function is Scalar.SUB and not (_centres(value, Scalar.ADD) or _is_corrected(value))


def _centres(value: Value, kind: Scalar) -> bool:
    """Whether it takes a row's maximum (`MAX`) or mean (`ADD`) from the row."""
    if value.op != ops.Elementwise(Scalar.SUB):
        return False
    return _reduction_behind(value.operands[1]) == (kind, value.operands[0])


def _reduction_behind(statistic: Value) -> tuple[Scalar, Value] | None:
    """Its kind and operand, if `statistic` is a reduction or a mean."""
    while _is_corrected(statistic := _behind_scaling(statistic)):
        statistic = statistic.operands[0]
    return (statistic.op.kind, statistic.operands[0]) if isinstance(statistic.op, ops.Reduce) else None


def _is_corrected(value: Value) -> bool:
    """Whether it offsets a moment by the sum of the deviations from a mean, which is only rounding error."""
    if value.op not in (ops.Elementwise(Scalar.ADD), ops.Elementwise(Scalar.SUB)):
        return False
    offset = value.operands[1]
    residue = _behind_scaling(offset.operands[0] if offset.op == ops.Elementwise(Scalar.MUL) else offset)
    return isinstance(residue.op, ops.Reduce) and _centres(residue.operands[0], Scalar.ADD)


def _behind_scaling(value: Value) -> Value:
    """Looks through views, divisions, lower bounds and guards against overflow."""
    while True:
        function = value.op.function if isinstance(value.op, ops.Elementwise) else None
        is_bounded = function is Scalar.MAX and number_in(value.operands[1]) == 0
        if isinstance(value.op, ops.View) or function is Scalar.DIV or is_bounded:
            value = value.operands[0]
        elif function is Scalar.WHERE and _is_overflow_test(value.operands[0]):
            value = value.operands[1]
        else:
            return value


def _is_overflow_test(value: Value) -> bool:
    is_comparison = isinstance(value.op, ops.Elementwise) and value.op.function in COMPARISONS
    return is_comparison and number_in(value.operands[-1]) == math.inf


def _is_embedding(value: Value) -> bool:
    """Whole rows of a matrix, as `nn.Embedding` takes them. Indexing with brackets is not that."""
    return value.op == ops.Gather((None, value.rank - 1), wraps=False)


def _is_float_constant(value: Value) -> bool:
    return isinstance(value.op, ops.Constant | ops.Fill) and value.dtype.arithmetic is DType.FLOAT32


def _magnitude(constant: Value) -> float:
    """The absolute value of its largest finite element."""
    op = constant.op
    assert isinstance(op, ops.Constant | ops.Fill)
    is_lazy = isinstance(op, ops.Constant) and isinstance(op.weight.elements, LazyWeight)
    if is_lazy and math.isfinite(largest := magnitude(constant)):
        return largest
    array = op.weight.array if isinstance(op, ops.Constant) else np.array(op.number)
    with np.errstate(invalid="ignore"):
        ends = np.abs(extremes(array))
        return float(
            ends.max() if np.isfinite(ends).all() else np.abs(array[np.isfinite(array)]).max(initial=0)
        )
