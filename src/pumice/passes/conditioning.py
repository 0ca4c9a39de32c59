"""Which values can bear rounding to half. What reads a value decides that, and never its size."""

import numpy as np

from pumice.ir import DType, Graph, Scalar, Value, ops
from pumice.ir.graph import ancestors, behind_views
from pumice.ir.scalar import COMPARISONS

CONTRACTIONS = (ops.Matmul, ops.Conv, ops.Attention)
BOUNDARIES = (ops.HostCall, ops.Assign)
HALF_MAX = 65504
_HALF_LEAST_NORMAL = 2.0**-14
_MOVES = (ops.View, ops.Gather, ops.Concat, ops.Pad, ops.Copy, ops.Cast)
_PERIODIC = {Scalar.SIN, Scalar.COS, Scalar.FMOD, Scalar.FLOOR, Scalar.CEIL, Scalar.TRUNC, Scalar.ROUND}


class Conditioning:
    def __init__(self, graph: Graph) -> None:
        self._graph, values = graph, graph.values
        handed_on = [x for value in values if isinstance(value.op, BOUNDARIES) for x in value.operands]
        self.results = set(map(behind_views, [*graph.outputs, *handed_on]))
        self.magnitudes = {x: _magnitude(x) for x in values if _is_float_constant(x)}
        self._downstream: set[Value] = set()
        """What a contraction computes, or helps to."""
        for value in values:
            if isinstance(value.op, CONTRACTIONS) or not self._downstream.isdisjoint(value.operands):
                self._downstream.add(value)
        angles = _sources([x for value in values if _reads_last_digits(value) for x in value.operands])
        self.wide_contractions = {
            x for x in values if isinstance(x.op, CONTRACTIONS) and self._stays_wide(x, x in angles)
        }
        """Those whose operands keep their type."""
        angles |= _sources([x for value in self.wide_contractions & angles for x in value.operands])
        logits = _sources([value.operands[0] for value in values if _centres(value, Scalar.MAX)])
        self.keep_type = angles | logits | self.results
        """Angles and coordinates, the logits of a softmax with their masks, and what leaves the graph."""
        self.weights = self._weights() - self.keep_type
        """The constants to store in half."""

    def _stays_wide(self, contraction: Value, is_angle: bool) -> bool:
        """Half cannot hold its weight, or it turns raw coordinates into angles, as Fourier features do."""
        operands = contraction.operands[:3]
        is_raw = self._downstream.isdisjoint(operands)
        return (is_angle and is_raw) or not all(self._fits_half(behind_views(x)) for x in operands)

    def _fits_half(self, value: Value) -> bool:
        largest = self.magnitudes.get(value, 0)
        return largest == 0 or _HALF_LEAST_NORMAL <= largest <= HALF_MAX

    def _weights(self) -> set[Value]:
        """Constants that reach half contractions unchanged, or are looked up as embeddings."""
        graph = self._graph
        raw = [value for value in graph.values if value not in self._downstream]
        compared = _sources(
            [
                *(x for x in raw if x in self.results),
                *(y for x in raw if _takes_difference(x) for y in x.operands),
            ]
        )
        rounded_anyway: set[Value] = set()

        def rounds(user: Value, value: Value) -> bool:
            if isinstance(user.op, CONTRACTIONS):
                return user not in self.wide_contractions and value not in user.operands[3:]
            return isinstance(user.op, _MOVES) and user in rounded_anyway

        for value in reversed(graph.values):
            others = [user for user in graph.users[value] if not rounds(user, value)]
            is_tied = len(others) < len(graph.users[value])
            if value not in self.results and all(
                _is_embedding(user) and (is_tied or user not in compared) for user in others
            ):
                rounded_anyway.add(value)
        return {x for x in self.magnitudes if x in rounded_anyway and self._fits_half(x)}


def _sources(values: list[Value]) -> set[Value]:
    """The floats that `values` are computed from, back to the results of contractions."""
    between = ancestors(values, stop=lambda x: isinstance(x.op, CONTRACTIONS) or not x.dtype.is_float)
    return between.union(values, *(x.operands for x in between))


def _reads_last_digits(value: Value) -> bool:
    if isinstance(value.op, ops.Cast):
        return value.dtype.is_integer and value.operands[0].dtype.is_float
    return isinstance(value.op, ops.Elementwise) and value.op.function in _PERIODIC


def _takes_difference(value: Value) -> bool:
    """Neighbouring positions cancel in it. A norm's subtraction of the mean does not count."""
    if not isinstance(value.op, ops.Elementwise):
        return False
    return value.op.function in COMPARISONS or (
        value.op.function is Scalar.SUB and not _centres(value, Scalar.ADD)
    )


def _centres(value: Value, kind: Scalar) -> bool:
    """Whether it takes a row's maximum (`MAX`) or mean (`ADD`) from the row."""
    if value.op != ops.Elementwise(Scalar.SUB):
        return False
    row, statistic = value.operands
    if statistic.op == ops.Elementwise(Scalar.DIV):
        statistic = statistic.operands[0]
    statistic = behind_views(statistic)
    return isinstance(statistic.op, ops.Reduce) and (statistic.op.kind, *statistic.operands) == (kind, row)


def _is_embedding(value: Value) -> bool:
    """Whole rows of a matrix, as `nn.Embedding` takes them. Indexing with brackets is not that."""
    return value.op == ops.Gather((None, value.rank - 1), wraps=False)


def _is_float_constant(value: Value) -> bool:
    return isinstance(value.op, ops.Constant | ops.Fill) and value.dtype.arithmetic is DType.FLOAT32


def _magnitude(constant: Value) -> float:
    """Of its largest finite element."""
    op = constant.op
    assert isinstance(op, ops.Constant | ops.Fill)
    array = op.weight.array if isinstance(op, ops.Constant) else np.array(op.number)
    with np.errstate(invalid="ignore"):
        ends = np.abs([float(array.min(initial=0)), float(array.max(initial=0))])
        return float(
            ends.max() if np.isfinite(ends).all() else np.abs(array[np.isfinite(array)]).max(initial=0)
        )
