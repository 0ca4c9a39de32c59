"""Embedding bags and their gradients, and embeddings with a greatest norm."""

from collections.abc import Sequence

from pumice.errors import UnsupportedError
from pumice.ir import DType, Operand, Scalar, Size, TensorType, Value, as_value, build, fill, where
from pumice.ir.symbolic import maximum
from pumice.pytorch.translate.operators.distances import norm
from pumice.pytorch.translate.operators.indexing import embedding
from pumice.pytorch.translate.operators.ordering import search_sorted
from pumice.pytorch.translate.registry import aten, translates

_MEAN, _MAX = 1, 2


@translates(aten._embedding_bag_forward_only.default, aten._embedding_bag.default)
def embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    _by_frequency: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Value | None = None,
    _ends_with_offset: bool = False,
    padding: int = -1,
    *,
    outs: Sequence[TensorType],
) -> list[Value]:
    """Also gives each id's bag, each bag's size, and the ids of the maxima. PyTorch may want those empty."""
    (bags, width), dtype = outs[0].shape, table.dtype.arithmetic
    rows = _rows(table, ids) if weights is None else _rows(table, ids) * build.unsqueeze(weights, 1)
    bag = _Bags(ids, offsets, bags, padding)
    kind, start = (Scalar.MAX, dtype.limits[0]) if mode == _MAX else (Scalar.ADD, 0)
    totals, counts = bag.reduced(kind, rows, start), bag.sizes
    result = where(counts > 0, totals / counts.to(dtype) if mode == _MEAN else totals, 0)
    sizes = build.squeeze(counts, [1])
    maxima = fill(0, ids.dtype, outs[3].shape)
    if mode == _MAX and 0 not in ids.shape:
        places = where(rows.eq(bag.of(totals)), build.iota(rows.shape, 0), ids.numel - 1)
        maxima = where(
            counts > 0, build.gather(ids, [bag.reduced(Scalar.MIN, places, ids.numel - 1)], (bags, width)), 0
        )
    return [result, bag.numbers, build.pad(sizes, [0], [maximum(outs[2].numel - bags, 0)]), maxima]


class _Bags:
    """Padding, and what follows the last offset, is in no bag."""

    def __init__(self, ids: Value, offsets: Value, count: Size, padding: int) -> None:
        self.numbers, self._count = search_sorted(offsets, build.iota(ids.shape, 0), right=True) - 1, count
        counts = self.numbers < count
        # A padding of -1 means none. An id of -1 must still be looked up, and so refused.
        self._counts = build.unsqueeze(counts if padding < 0 else counts & ids.ne(padding), 1)
        self._sources: list[int | Value] = [where(self._counts, build.unsqueeze(self.numbers, 1), 0), 1]
        self.sizes = self.reduced(Scalar.ADD, fill(1, DType.INT32, (ids.numel, 1)), 0)

    def reduced(self, kind: Scalar, rows: Value, start: Operand) -> Value:
        starts = build.broadcast(as_value(start, rows.dtype), (self._count, rows.shape[1]))
        return build.scatter(starts, self._sources, rows, kind, enabled=self._counts)

    def of(self, rows: Value) -> Value:
        """For each id, its bag's row, or zeros."""
        return where(self._counts, build.gather(rows, self._sources, (self.numbers.numel, rows.shape[1])), 0)


def _rows(table: Value, ids: Value) -> Value:
    return embedding(table, ids, out=TensorType(table.dtype, (*ids.shape, table.shape[1]))).to(
        table.dtype.arithmetic
    )


@translates(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    gradient: Value,
    ids: Value,
    offsets: Value,
    _bags: Value,
    _sizes: Value,
    maxima: Value,
    _count: Size,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    weights: Value | None,
    padding: int = -1,
    *,
    out: TensorType,
) -> Value:
    if by_frequency:
        raise UnsupportedError("PyTorch's CPU and CUDA kernels scale by different frequencies")
    gradient, bag = gradient.to(gradient.dtype.arithmetic), _Bags(ids, offsets, gradient.shape[0], padding)
    zeros = fill(0, gradient.dtype, out.shape)
    if mode == _MAX:
        return build.scatter(zeros, [maxima, 1], gradient, Scalar.ADD, enabled=bag.sizes > 0)
    shares = bag.of(gradient / bag.sizes.to(gradient.dtype) if mode == _MEAN else gradient)
    shares = shares if weights is None else shares * build.unsqueeze(weights, 1)
    return build.scatter(zeros, [build.unsqueeze(ids, 1), 1], shares, Scalar.ADD)


@translates(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    gradient: Value, table: Value, ids: Value, offsets: Value, _bags: Value, _mode: int, padding: int = -1
) -> Value:
    shares = _Bags(ids, offsets, gradient.shape[0], padding).of(gradient)
    return build.squeeze(build.reduce(Scalar.ADD, _rows(table, ids) * shares, [1]), [1])


@translates(aten.embedding_renorm.default)
def renormalize(table: Value, ids: Value, most: float, p: float) -> Value:
    sources: list[int | Value] = [build.reshape(ids, (ids.numel, 1)), 1]
    rows = build.gather(table, sources, (ids.numel, table.shape[1]), wraps=True).to(table.dtype.arithmetic)
    norms = norm(abs(rows), p)
    return build.scatter(
        table, sources, where(norms > most, rows * (most / (norms + 1e-7)), rows), wraps=True
    )
