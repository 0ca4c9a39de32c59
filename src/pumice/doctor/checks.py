"""One check for each family of kernels. Sizes are odd, so that tiles and rows have ragged edges."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import sliding_window_view

from pumice.doctor.case import HALF, SINGLE, Case
from pumice.ir import Array, DType, Scalar, Value, build, elementwise, factorizations, ops, where


def transfers(case: Case) -> None:
    large, ragged = case.normal(300_001), case.random.integers(0, 256, 1001, np.uint8)
    case.expect("1.2 MB", build.copy(case.given(large)), large)
    case.expect("1,001 bytes", build.copy(case.given(ragged)), ragged)


def pointwise(case: Case) -> None:
    a, b, n = case.normal(37, 20), case.normal(20), case.random.integers(-999, 999, 203, np.int32)
    x, y, whole = case.given(a, dynamic_rows=True), case.given(b), case.given(n)
    expected = np.where(a > b, a * b + 1, a / b).T
    case.expect("floats", build.transpose(where(x > y, x * y + 1, x / y)), expected, SINGLE)
    case.expect("integers", whole * 3 - elementwise(Scalar.FMOD, whole, 7), n * 3 - np.fmod(n, 7))


def scalar_functions(case: Case) -> None:
    a = np.linspace(-20, 20, 201, dtype=np.float32)
    x, wide = case.given(a), a.astype(np.float64)
    for function, expected in [
        (Scalar.SIN, np.sin(wide)),
        (Scalar.TANH, np.tanh(wide)),
        (Scalar.ERF, np.vectorize(math.erf)(wide)),
        (Scalar.ROUND, np.rint(wide)),
    ]:
        case.expect(function, elementwise(function, x), expected, SINGLE)
    case.expect("exp", elementwise(Scalar.EXP, x / 8), np.exp(wide / 8), SINGLE)
    case.expect("log", elementwise(Scalar.LOG, abs(x) + 0.5), np.log(abs(wide) + 0.5), SINGLE)
    case.expect("pow", elementwise(Scalar.POW, x, case.given(np.full_like(a, 3))), wide**3, SINGLE)


def infinities(case: Case) -> None:
    a = np.array([np.inf, np.inf, -np.inf, np.nan, 1, 0, 2], np.float32)
    b = np.array([np.inf, 1, 0, 1, np.nan, 0, 0], np.float32)
    x, y = case.given(a), case.given(b)
    with np.errstate(all="ignore"):
        for label, value, expected in [
            ("difference", x - y, a - b),
            ("quotient", x / y, a / b),
            ("maximum", elementwise(Scalar.MAX, x, y), np.maximum(a, b)),
        ]:
            case.expect(label, value, expected)


def narrow_types(case: Case) -> None:
    a = case.normal(203) * 30
    x = case.given(a)
    for dtype in DType.FLOAT16, DType.BFLOAT16, DType.INT16, DType.INT8, DType.BOOL:
        narrow = a.astype(dtype.numpy)
        case.expect(f"to {dtype}", x.to(dtype), narrow)
        case.expect(f"from {dtype}", case.given(narrow).to(DType.FLOAT32), narrow.astype(np.float32))


def int64(case: Case) -> None:
    a, b = case.random.integers(-(2**62), 2**62, 101), case.random.integers(1, 2**35, 101)
    x, y = case.given(a), case.given(b)
    case.expect("arithmetic", where(x < y, x * y, x + y), np.where(a < b, a * b, a + b))
    case.expect("remainder", elementwise(Scalar.FMOD, x, y), np.fmod(a, b))
    case.expect("sum", build.reduce(Scalar.ADD, y, [0]), b.sum(keepdims=True))


def reduce(case: Case) -> None:
    a, b, c = case.normal(11, 75), case.normal(3, 4100), case.normal(301, 12)
    x = case.given(a, dynamic_rows=True)
    powers = elementwise(Scalar.EXP, x - build.reduce(Scalar.MAX, x, [1]))
    case.expect("softmax", powers / build.reduce(Scalar.ADD, powers, [1]), _softmax(a), SINGLE)
    sums = b.sum(1, np.float64, keepdims=True)
    case.expect("long rows", build.reduce(Scalar.ADD, case.given(b), [1]), sums, SINGLE)
    case.expect("columns", build.reduce(Scalar.MIN, case.given(c), [0]), c.min(0, keepdims=True))


def scan(case: Case) -> None:
    a, b = case.normal(3, 2100), case.random.integers(-99, 99, (45, 7), np.int32)
    case.expect("rows", build.scan(Scalar.ADD, case.given(a), 1), a.cumsum(1, np.float64), SINGLE)
    case.expect("columns", build.scan(Scalar.MAX, case.given(b), 0), np.maximum.accumulate(b))


def sort(case: Case) -> None:
    a = case.normal(3, 301).round(1)
    case.expect("stable order", build.sort(case.given(a), 1), a.argsort(1, kind="stable"))


def gather_and_scatter(case: Case) -> None:
    table, updates = case.normal(19, 12), case.normal(50, 12)
    rows = case.random.integers(0, 19, 50, np.int32)
    x, y, sources = case.given(table), case.given(updates), (case.given(rows[:, None]), 1)
    added, greatest, replaced = table.astype(np.float64), table.copy(), table.copy()
    np.add.at(added, rows, updates)
    np.maximum.at(greatest, rows, updates)
    for row, update in zip(rows, updates, strict=True):
        replaced[row] = update
    case.expect("gather", build.gather(x, sources, updates.shape), table[rows])
    case.expect("add", build.scatter(x, sources, y, Scalar.ADD), added, SINGLE)
    case.expect("maximum", build.scatter(x, sources, y, Scalar.MAX), greatest)
    case.expect("replace", build.scatter(x, sources, y), replaced)


def matmul(dtype: npt.DTypeLike, case: Case) -> None:
    a, weight = case.normal(70, 136, dtype=dtype), case.normal(136, 72, dtype=dtype)
    b, c = case.normal(2, 19, 21, dtype=dtype), case.normal(2, 21, 35, dtype=dtype)
    linear = build.matmul(case.given(a), build.constant("weight", weight))
    case.expect("by a weight", linear, _wide(a) @ weight, _tolerance(dtype))
    case.expect("batched", build.matmul(case.given(b), case.given(c)), _wide(b) @ c, _tolerance(dtype))


def matvec(bits: int | None, case: Case) -> None:
    # Each group of 32 holds the least integer, so that quantising loses nothing.
    least, case.quantized = (
        -(2 ** ((bits or 8) - 1)),
        None if bits is None else "int8" if bits == 8 else "int4",
    )
    integers = case.random.integers(least, -least, (1056, 22))
    integers[::32] = least
    a, weight = case.normal(1, 1056), (integers / 64).astype(np.float32)
    product = build.matmul(case.given(a), build.constant("weight", weight))
    case.expect("one row", product, _wide(a) @ weight, SINGLE)
    if bits:
        rows, halves = case.normal(3, 1024, dtype=np.float16), weight[:1024].astype(np.float16)
        product = build.matmul(case.given(rows), build.constant("halves", halves))
        case.expect("three rows in half", product, _wide(rows) @ halves, HALF)


def conv(dtype: npt.DTypeLike, case: Case) -> None:
    a = case.normal(2, 8, 13, 11, dtype=dtype)
    x, windows = case.given(a), _windows(_wide(a), 0)
    dense, thin = case.normal(24, 8, 3, 3, dtype=dtype), case.normal(8, 1, 3, 3, dtype=dtype)
    for label, weight, groups, expected in [
        ("dense", dense, 1, np.einsum("nchwij,ocij->nohw", windows, dense)),
        ("depthwise", thin, 8, np.einsum("nchwij,cij->nchw", windows, thin[:, 0])),
    ]:
        result = build.conv(x, build.constant(label, weight), _WINDOW, groups, expected.shape[2:])
        case.expect(label, result, expected, _tolerance(dtype))
    # A GPU gives so wide a window the depthwise kernel, even on so small an image.
    wide, window = case.normal(8, 1, 5, 5, dtype=dtype), ops.Window((5, 5), (1, 1), (1, 1), (0, 0))
    expected = np.einsum("nchwij,cij->nchw", sliding_window_view(_wide(a), (5, 5), (2, 3)), wide[:, 0])
    result = build.conv(x, build.constant("wide", wide), window, 8, expected.shape[2:])
    case.expect("wide depthwise", result, expected, _tolerance(dtype))


def pooling(case: Case) -> None:
    a = case.normal(2, 5, 13, 11)
    x, peaks, sums = case.given(a), _windows(a, -np.inf).max((4, 5)), _windows(_wide(a), 0).sum((4, 5))
    case.expect("maximum", build.window_reduce(Scalar.MAX, x, _WINDOW, peaks.shape[2:]), peaks)
    case.expect("sum", build.window_reduce(Scalar.ADD, x, _WINDOW, sums.shape[2:]), sums, SINGLE)


def attention(queries: int, dtypes: Sequence[npt.DTypeLike], case: Case) -> None:
    for dtype in dtypes:
        _attention(queries, dtype, case)


def _attention(queries: int, dtype: npt.DTypeLike, case: Case) -> None:
    """Two heads share each of the keys' heads. Several queries are causal."""
    query = case.normal(1, 4, queries, 32, dtype=dtype)
    key, value = (case.normal(1, 2, 75, 32, dtype=dtype) for _ in range(2))
    op = ops.Attention(scale=32**-0.5, causal=queries > 1)
    scores = _wide(query) @ key.repeat(2, 1).mT * op.scale
    if op.causal:
        scores = np.where(np.tri(queries, 75, dtype=bool), scores, -np.inf)
    result: Value = build.attention(case.given(query), case.given(key), case.given(value), None, op)
    case.expect(str(query.dtype), result, _softmax(scores) @ value.repeat(2, 1), _tolerance(dtype))


def many_keys(case: Case) -> None:
    query, key, value = case.normal(1, 1, 1, 8), case.normal(1, 1, 1601, 8), case.normal(1, 1, 1601, 8) + 1
    result = build.attention(
        case.given(query), case.given(key), case.given(value), None, ops.Attention(0.5, causal=False)
    )
    case.expect("one query", result, _softmax(_wide(query) @ key.mT * 0.5) @ value, SINGLE)


def prologues(case: Case) -> None:
    """A decoding step's norm within its matmul, and its writes to the cache within its attention."""
    a, weight = case.normal(1, 1048), case.normal(1048, 22)
    x = case.given(a)
    normed = build.matmul(x / build.reduce(Scalar.ADD, x * x, [1]), build.constant("weight", weight))
    case.expect("norm", normed, _wide(a) / (_wide(a) ** 2).sum() @ weight, SINGLE)
    query, cache, new = case.normal(1, 4, 1, 32), case.normal(2, 1, 2, 75, 32), case.normal(2, 1, 2, 1, 32)
    sources = 0, 1, case.given(np.full((1, 1, 1, 1), 40, np.int32)), 3
    key, value = (
        build.scatter(case.given(old.copy()), sources, case.given(row), distinct=True)
        for old, row in zip(cache, new, strict=True)
    )
    cache[..., 40:41, :] = new
    attended = build.attention(case.given(query), key, value, None, ops.Attention(0.2, causal=False))
    keys, values = cache.repeat(2, 2)
    case.expect("attention", attended, _softmax(_wide(query) @ keys.mT * 0.2) @ values, SINGLE)
    case.expect("cache", value, cache[1])


def experts(case: Case) -> None:
    matrices = case.normal(5, 24, 22)
    for label, tokens in ("one token", 1), ("many", 37):
        a, chosen = case.normal(tokens, 1, 24), case.random.integers(0, 5, (tokens, 2), np.int32)
        result = build.indexed_matmul(case.given(a), build.constant(label, matrices), case.given(chosen))
        case.expect(label, result, (_wide(a)[:, :, None] @ matrices[chosen])[:, :, 0], SINGLE)


def recurrence(case: Case) -> None:
    first, (query, key), value = (
        case.normal(1, 2, 5, 36),
        case.normal(2, 1, 2, 7, 36) / 6,
        case.normal(1, 2, 7, 5),
    )
    log_decay = -abs(case.normal(1, 2, 7, 1, 1))
    state, q, k, v, decay = map(case.given, (first, query, key, value, log_decay))
    outputs, last = build.recurrence(state, q, k, v, decay, None)
    states = [_wide(first)]
    for at in range(7):
        states.append(states[-1] * np.exp(log_decay[:, :, at]) + value[:, :, at, :, None] * key[:, :, [at]])
    case.expect("outputs", outputs, (np.stack(states[1:], 2) @ query[..., None])[..., 0], SINGLE)
    case.expect("state", last, states[-1], SINGLE)


def linear_algebra(case: Case) -> None:
    a, b = case.normal(2, 9, 9) + 4 * np.eye(9, dtype=np.float32)[::-1], case.normal(2, 9, 3)
    matrix = case.given(a)
    packed, order, _ = factorizations.lu(matrix)
    halfway = factorizations.solve_triangular(
        packed, factorizations.take_rows(case.given(b), order), False, True
    )
    case.expect(
        "LU", factorizations.solve_triangular(packed, halfway, True), np.linalg.solve(_wide(a), b), SINGLE
    )
    r = factorizations.triangle(factorizations.qr(matrix).packed, True)
    case.expect("QR", r, np.linalg.qr(_wide(a)).R, SINGLE)
    rotated = factorizations.columns(factorizations.sequential(ops.Jacobi(), 18, matrix / 8), 0, 9)
    greatest = build.reduce(Scalar.MAX, build.reduce(Scalar.ADD, rotated * rotated, [1]), [2])
    case.expect("Jacobi", greatest, np.linalg.norm(_wide(a) / 8, 2, (1, 2), keepdims=True) ** 2, SINGLE)


def ctc(case: Case) -> None:
    emissions, skips = case.normal(2, 40, 71), case.normal(2, 71) > 0
    op, operands = ops.ForwardAlgorithm(), [case.given(emissions), case.given(skips)]
    chances = np.tile(np.eye(1, 73, 2), (2, 1))
    for at in range(40):
        reached = chances[:, 2:] + chances[:, 1:-1] + chances[:, :-2] * skips
        chances[:, 2:] = reached * np.exp(_wide(emissions[:, at]))
    last = build.select(Value(op, operands, DType.FLOAT32, emissions.shape), 1, 39)
    case.expect("the first states", build.narrow(last, 1, 0, 41), np.log(chances[:, 2:43]), SINGLE)


CHECKS: dict[str, Callable[[Case], None]] = {
    "transfers": transfers,
    "pointwise": pointwise,
    "scalar functions": scalar_functions,
    "infinities and NaN": infinities,
    "narrow types": narrow_types,
    "int64": int64,
    "reduce": reduce,
    "scan": scan,
    "sort": sort,
    "gather and scatter": gather_and_scatter,
    "matmul, float32": partial(matmul, np.float32),
    "matmul, float16": partial(matmul, np.float16),
    "matvec, float32": partial(matvec, None),
    "matvec, int8": partial(matvec, 8),
    "matvec, int4": partial(matvec, 4),
    "conv, float32": partial(conv, np.float32),
    "conv, float16": partial(conv, np.float16),
    "pooling": pooling,
    "attention, many queries": partial(attention, 70, [np.float16, np.float32]),
    "attention, one query": partial(attention, 1, [np.float32]),
    "attention, many keys": many_keys,
    "prologues": prologues,
    "experts": experts,
    "recurrence": recurrence,
    "linear algebra": linear_algebra,
    "CTC": ctc,
}
_WINDOW = ops.Window(size=(3, 3), stride=(2, 2), dilation=(1, 1), padding=(1, 1))


def _windows(array: Array, outside: float) -> Array:
    padded = np.pad(array, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=outside)
    return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]


def _softmax(array: Array) -> Array:
    powers: Array = np.exp(_wide(array) - array.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def _wide(array: Array) -> Array:
    return array.astype(np.float64)


def _tolerance(dtype: npt.DTypeLike) -> float:
    return HALF if dtype is np.float16 else SINGLE
