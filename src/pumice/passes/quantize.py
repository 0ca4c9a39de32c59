"""`quantize=`: the weights of matmuls become small integers, scaled in groups."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from pumice.ir import Array, DType, Graph, Value, build, ops
from pumice.ir.graph import behind_views, keeps_precision
from pumice.ir.indexing import axes
from pumice.ir.symbolic import hint
from pumice.ir.weight import LazyWeight, Weight, pieces_of
from pumice.ir.weight_formats import FORMATS
from pumice.passes.deferred import is_deferred, magnitude, rows_of, stored_dtype
from pumice.passes.large_arrays import in_threads
from pumice.passes.least_squares import GROUP, Fitter, fit_on_host

Scheme: TypeAlias = Literal["int8", "int4", "q4"]
_CHUNK = 1 << 16
"""Elements that one thread works on at a time."""
_HALF_MAX = 65504
_MOST_GATE_ROWS = 512


def quantize(
    graph: Graph, scheme: Scheme, importance: Mapping[Value, Array] | None = None, fit: Fitter = fit_on_host
) -> Graph:
    """Whatever else reads such a weight, as a tied embedding does, reads the same quantised one.

    For "q4", `importance` has the mean square of each input of some of the `weight_matmuls`.
    """
    matmuls = weight_matmuls(graph)
    tables = {behind_views(x.operands[0]) for x in graph.values if isinstance(x.op, ops.Gather)}

    def rule(old: Value, value: Value) -> Value:
        if old not in matmuls:
            return value
        is_transposed = _inner_axis(matmuls[old]) != old.rank - 1
        tensor = build.transpose(value) if is_transposed else value
        width = hint(tensor.shape[-1])
        matrix = build.reshape(tensor, (tensor.numel // width, width))
        if width < GROUP or not 2.0**-100 < (largest := magnitude(value)) < math.inf:
            return value
        if scheme == "q4" and not (old in tables or _is_gate(matrix)):
            found = _fitted(matrix, largest, (importance or {}).get(old), fit)
        else:
            found = _rounded(matrix, largest, 4 if scheme == "int4" else 8)
        found = build.reshape(found, tensor.shape)
        return build.transpose(found) if is_transposed else found

    return graph.rewrite(rule)


def weight_matmuls(graph: Graph) -> dict[Value, Value]:
    """For each constant that could be quantised, the first matmul that has it."""
    found: dict[Value, Value] = {}
    for value in graph.values:
        is_matmul = isinstance(value.op, ops.Matmul | ops.IndexedMatmul) and not keeps_precision(value)
        if is_matmul and _inner_axis(value) is not None:
            found.setdefault(behind_views(value.operands[1]), value)
    return found


def _inner_axis(matmul: Value) -> int | None:
    """The axis of a constant that the matmul sums over. Only experts may be some of a constant's columns."""
    operand = matmul.operands[1]
    source, rank = behind_views(operand), 2 if isinstance(matmul.op, ops.Matmul) else 3
    is_float = source.dtype.arithmetic is DType.FLOAT32
    if not (isinstance(source.op, ops.Constant) and is_float and source.rank == operand.rank == rank):
        return None
    if operand is source:
        return rank - 2
    if not (isinstance(operand.op, ops.View) and operand.operands[0] is source):
        return None
    index, along = operand.op.index, axes(operand.shape)
    if rank == 2:
        return 1 if index == along[::-1] else None
    return next((axis for axis in (1, 2) if index[axis] == along[1]), None)


def _is_gate(matrix: Value) -> bool:
    """Such as a router. Its few results each decide much, and eight bits for it cost little."""
    rows, width = map(hint, matrix.shape)
    return rows <= min(width // 4, _MOST_GATE_ROWS)


def _rounded(matrix: Value, largest: float, bits: int) -> Value:
    unit = 2.0 ** (math.frexp(largest)[1] - bits - 13)  # so that the scales make use of half's range
    round_chunk = partial(_round_to_nearest, bits=bits, unit=unit)
    return _packed(
        matrix, ops.Dequantize(f"int{bits}", unit), lambda: in_threads(round_chunk, _chunks(matrix))
    )


def _fitted(matrix: Value, largest: float, importance: Array | None, fit: Fitter) -> Value:
    unit, width = 2.0 ** (math.frexp(largest)[1] - 13), hint(matrix.shape[1])
    if importance is None or len(importance) != width or not 0 < importance.mean() < math.inf:
        importance = np.ones(width)
    # An input that was never seen to matter still may.
    columns = np.pad(importance / importance.mean() + 1e-6, (0, -width % GROUP)).astype(np.float32)

    def run() -> Iterator[Sequence[Array]]:
        groups = (_in_groups(rows, "edge") for rows in _chunks(matrix))
        return fit(groups, columns.reshape(-1, GROUP), np.array(1 / unit, np.float32))

    return _packed(matrix, ops.Dequantize("Q4_1", unit), run)


def _chunks(matrix: Value) -> Iterator[Array]:
    return rows_of(matrix, stored_dtype(matrix), max(_CHUNK // hint(matrix.shape[1]), 1))


def _in_groups(rows: Array, padding: Literal["constant", "edge"]) -> Array:
    spare = -rows.shape[1] % GROUP
    return (np.pad(rows, ((0, 0), (0, spare)), padding) if spare else rows).reshape(len(rows), -1, GROUP)


def _packed(matrix: Value, op: ops.Dequantize, run: Callable[[], Iterator[Sequence[Array]]]) -> Value:
    """`run` gives the words and scales of some rows at a time. A deferred matrix waits until it is read."""
    scales: list[list[Array]] = []
    """They are read just after the words, so one run serves both."""

    def word_pieces() -> Iterator[Array]:
        kept = []
        for words, their_scales in run():
            kept.append(their_scales)
            yield from pieces_of(words)
        scales[:] = [kept]

    def scale_pieces() -> Iterator[Array]:
        for some in scales.pop() if scales else (both[1] for both in run()):
            yield from pieces_of(some)

    source, format = behind_views(matrix).op, FORMATS[op.format]
    assert isinstance(source, ops.Constant)
    types, parts = dict(zip(format.parts, format.part_types(matrix.shape), strict=True)), {}
    (other,) = types.keys() - {"qs"}
    for part, ending, pieces in ("qs", "", word_pieces), (other, ".scales", scale_pieces):
        dtype, shape = types[part].dtype, types[part].shape
        elements = LazyWeight(dtype.numpy, tuple(map(hint, shape)), pieces, magnitude=_HALF_MAX)
        weight = Weight(source.weight.name + ending, elements if is_deferred(matrix) else elements.read())
        parts[part] = Value(ops.Constant(weight), [], dtype, shape)
    return Value(op, [parts[part] for part in types], matrix.dtype, matrix.shape)


def _round_to_nearest(matrix: Array, bits: int, unit: float) -> tuple[Array, Array]:
    """In each group, the element of greatest size becomes the least integer, which uses the whole range."""
    rows, middle = len(matrix), 1 << bits - 1
    groups = _in_groups(matrix.astype(np.float32), "constant")
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1)
    scales = (extremes / (-middle * unit)).astype(np.float16)
    steps = np.where(scales == 0, 1, scales.astype(np.float32) * unit)
    fields = (np.rint(groups / steps).clip(-middle, middle - 1) + middle).astype(np.uint8).reshape(rows, -1)
    packed = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    return np.ascontiguousarray(packed).view(np.int32), scales[..., 0]
