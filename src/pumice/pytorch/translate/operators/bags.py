"""Embedding bags."""

from pumice.ir import DType, Scalar, TensorType, Value, build, fill, where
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
    out: TensorType,
) -> list[Value | None]:
    """The results after the first serve only the backward pass, and are not made."""
    (bags, width), dtype = out.shape, table.dtype.arithmetic
    rows = embedding(table, ids, out=TensorType(table.dtype, (*ids.shape, width))).to(dtype)
    rows = rows if weights is None else rows * build.unsqueeze(weights, 1)
    # Padding, and what follows the last offset, goes to a spare bag.
    bag = where(ids.eq(padding), bags, search_sorted(offsets, build.iota(ids.shape, 0), right=True) - 1)
    sources: list[int | Value] = [build.unsqueeze(bag, 1), 1]
    kind, start = (Scalar.MAX, dtype.limits[0]) if mode == _MAX else (Scalar.ADD, 0)
    totals = build.scatter(fill(start, dtype, (bags + 1, width)), sources, rows, kind)
    counts = build.scatter(
        fill(0, DType.INT32, (bags + 1, 1)), sources, fill(1, DType.INT32, (*ids.shape, 1)), Scalar.ADD
    )
    result = where(counts > 0, totals / counts.to(dtype) if mode == _MEAN else totals, 0)
    return [build.narrow(result, 0, 0, bags), None, None, None]
