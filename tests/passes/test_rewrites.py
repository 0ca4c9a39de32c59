"""Each pass that rewrites arithmetic, before and after, on seeded graphs with extreme numbers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.extremes import (
    EXTREMES,
    FLOAT32,
    NOT_FINITE,
    assert_identical,
    assert_within,
    of_any_magnitude,
    with_extremes,
)
from support.interpreter import interpret
from support.oracle import check, compute_of

from pumice import lowering
from pumice.ir import DType, Graph, Scalar, Value, build, elementwise, fill, ops, where
from pumice.ir.scalar import accepts, arity
from pumice.ir.verify import verify
from pumice.lowering.expand import expand
from pumice.passes import optimize
from pumice.passes.fold_constants import fold_constants
from pumice.passes.fold_scales import fold_scales
from pumice.passes.merge_projections import merge_projections
from pumice.passes.narrow_producers import narrow_producers
from pumice.passes.pad_channels import pad_channels
from pumice.passes.quantize import GROUP, quantize
from pumice.passes.simplify import simplify
from pumice.spirv.opcodes import Decoration, Opcode

WINDOW = ops.Window((3,), (1,), (1,), (0,))


def seeded(count):
    return map(np.random.default_rng, range(count))


def given(*shape):
    return Value(ops.Input("x"), [], DType.FLOAT32, shape)


def constant(array):
    return build.constant("constant", np.asarray(array, np.float32))


def count(graph, kind):
    return sum(isinstance(value.op, kind) for value in graph.values)


def magnitudes(array):
    return np.nan_to_num(np.abs(array.astype(np.float64)), nan=0, posinf=0)


def assert_sums_agree(got, want, reach, epsilon=1e-5):
    """`reach` is each sum of magnitudes. Where that overflows, the result depends on the order of the sum."""
    ordered = np.broadcast_to(reach < FLOAT32.max, want.shape)
    assert_within(got[ordered], want[ordered], np.broadcast_to(reach, want.shape)[ordered] * epsilon + 1e-37)


SIMPLIFIABLE = [
    lambda x, y, n: x * n,
    lambda x, y, n: n * x,
    lambda x, y, n: x + n,
    lambda x, y, n: n - x,
    lambda x, y, n: x / n,
    lambda x, y, n: x - y,
    lambda x, y, n: where(fill(n > 0, DType.BOOL), x, y),
    lambda x, y, n: where((x < y) & fill(n > 0, DType.BOOL) | fill(n < 0, DType.BOOL), x, n),
    lambda x, y, n: x.to(DType.FLOAT16).to(DType.FLOAT32).to(DType.FLOAT16).to(DType.FLOAT32),
    lambda x, y, n: x.to(DType.BFLOAT16).to(DType.FLOAT16).to(DType.FLOAT32),
    lambda x, y, n: build.transpose(build.transpose(x) + build.broadcast(fill(n, x.dtype), x.shape)),
    # PyTorch's own mm and bmm disagree on the sign of a zero here, which adding zero hides.
    lambda x, y, n: build.matmul(build.narrow(x, 1, 2, 1), build.narrow(y, 0, 3, 1)) + 0.0,
    lambda x, y, n: build.gather(x, [fill(0, DType.INT32), 1], x.shape),
]


def test_simplify():
    removed = 0
    for rng in seeded(150):
        values = [given(6, 6), given(6, 6)]
        for step in rng.choice(SIMPLIFIABLE, 8):
            x, y = (values[at] for at in rng.integers(len(values), size=2))
            values.append(step(x, y, float(rng.choice([0.0, -0.0, 1.0, rng.choice(EXTREMES)]))))
        before, inputs = Graph(tuple(values[:2]), tuple(values[2:])), with_extremes(rng, (2, 6, 6), 0.6)
        after = simplify(before)
        removed += len(before.values) - len(after.values)
        for got, want in zip(interpret(after, *inputs), interpret(before, *inputs), strict=True):
            assert_identical(got, want)
    assert removed > 500


def test_fold_constants_computes_what_the_kernels_do(device):
    numbers = np.array([*EXTREMES, 0.5, -2.5, 3, 7.25], np.float32)
    functions = [x for x in Scalar if x is not Scalar.WHERE and accepts(x, DType.FLOAT32)]
    column, row = given(len(numbers), 1), given(len(numbers))
    results = [elementwise(function, *(column, row)[: arity(function)]) for function in functions]
    results += [row.to(dtype) for dtype in (DType.FLOAT16, DType.BFLOAT16, DType.BOOL)]
    before, inputs = Graph((column, row), tuple(results)), [numbers[:, None], numbers]
    after = fold_constants(before.bind(dict(zip(before.inputs, map(constant, inputs), strict=True))))
    assert count(after, ops.Elementwise | ops.Cast) == 0
    computed = lowering.lower(before, device).execute(inputs, {}, [False] * len(results), True, None)
    for result, got, want in zip(results, interpret(after), computed, strict=True):
        got, want = got.astype(np.float64), want.astype(np.float64)
        # The kernels' normal CDF is (1 + erf) / 2, so its error is that of a number near one.
        floor = 4 * FLOAT32.eps if result.op == ops.Elementwise(Scalar.NORMAL_CDF) else FLOAT32.tiny
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=floor, err_msg=str(result.op))


def layer(weight):
    """A matmul or a convolution of four output channels, its input, and the shape of a bias."""
    if weight.ndim == 2:
        return build.matmul(x := given(5, 6), constant(weight.T)), x, (4,)
    return build.conv(x := given(5, 2, 7), constant(weight), WINDOW, 1, [5]), x, (4, 1)


@pytest.mark.parametrize("half", [False, True])
def test_fold_scales(half):
    folded = 0
    for rng in seeded(300):
        shape = (4, 6) if rng.random() < 0.5 else (4, 2, 3)
        weight = (rng.standard_normal(shape) * 10 ** rng.uniform(-2, 3)).astype(np.float32)
        result, x, per_channel = layer(weight)
        array = with_extremes(rng, x.shape, 0.05)
        (reach,) = interpret(Graph((x,), (layer_like(result, x, weight),)), magnitudes(array))
        reach = reach.astype(np.float64)
        peak = reach
        for is_scale in rng.random(3) < 0.6:
            term = np.abs(of_any_magnitude(rng, per_channel)) ** rng.choice([0.05, 0.5, 1, 3])
            term = np.where(rng.random(per_channel) < 0.05, rng.choice(EXTREMES), term).astype(np.float32)
            result = result * constant(term) if is_scale else result + constant(term)
            with np.errstate(all="ignore"):
                reach = (
                    reach * np.nan_to_num(np.abs(term), nan=1, posinf=1)
                    if is_scale
                    else reach + magnitudes(term)
                )
            peak = np.fmax(peak, reach)
        before = Graph((x,), (result,))
        after = fold_constants(fold_scales(before, half))
        folded += len(after.values) < len(before.values)
        if half:
            before, after = map(with_half_weights, (before, after))
        reach = np.where(peak < FLOAT32.max, reach, np.inf)
        assert_sums_agree(*interpret(after, array), *interpret(before, array), reach, 2e-3 if half else 1e-5)
    assert folded > 50


def layer_like(result, x, weight):
    """The same layer with the magnitudes of its weights."""
    sizes = np.abs(weight)
    return Value(result.op, [x, constant(sizes.T if weight.ndim == 2 else sizes)], result.dtype, result.shape)


def with_half_weights(graph):
    def rule(_, value):
        if not isinstance(value.op, ops.Matmul | ops.Conv):
            return value
        x, weight = value.operands
        return Value(value.op, [x, weight.to(DType.FLOAT16).to(DType.FLOAT32)], value.dtype, value.shape)

    return graph.rewrite(rule)


def test_merge_projections():
    for rng in seeded(100):
        x, weights = given(5, 6), [with_extremes(rng, (6, size), 0.05) for size in rng.integers(2, 5, 3)]
        results = [build.matmul(x, constant(weight)) for weight in weights]
        results = [
            y + constant(with_extremes(rng, y.shape[1:])) if rng.random() < 0.6 else y for y in results
        ]
        before = Graph((x,), tuple(map(build.transpose, results)))
        after, array = merge_projections(before), with_extremes(rng, x.shape, 0.1)
        assert count(after, ops.Matmul) == 1
        for weight, got, want in zip(weights, interpret(after, array), interpret(before, array), strict=True):
            assert_sums_agree(got, want, (magnitudes(array) @ magnitudes(weight)).T + magnitudes(want))


def some_part(rng, x):
    for axis in rng.permutation(x.rank)[: rng.integers(1, 3)].tolist():
        length, step = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2]))
        if (room := x.shape[axis] - (length - 1) * step) > 0:
            x = build.narrow(x, axis, int(rng.integers(room)), length, step)
    return x


def attend(x, y, causal, shared=4):
    keys = build.narrow(y, 0, 0, shared)
    return build.attention(x, keys, keys, None, ops.Attention(0.3, causal))


NARROWABLE = [
    lambda x, y, w: build.matmul(x, w),
    lambda x, y, w: build.matmul(x, y),
    lambda x, y, w: x - build.mean(y, [2]),
    lambda x, y, w: elementwise(Scalar.MAX, x, build.reduce(Scalar.MAX, y, [0, 1])),
    lambda x, y, w: build.flip(build.transpose(x), [0]) * w,
    lambda x, y, w: build.reshape(build.matmul(build.reshape(x, (24, 6)), w), x.shape),
    lambda x, y, w: build.scan(Scalar.ADD, x, 1).to(DType.BFLOAT16).to(x.dtype),
    lambda x, y, w: attend(x, y, causal=True),
    lambda x, y, w: attend(x, y, causal=False, shared=2),
]


def test_narrow_producers():
    def work(graph):
        return sum(x.numel for x in graph.values if isinstance(x.op, ops.Matmul | ops.Attention))

    gains = 0
    for rng in seeded(300):
        values, weight = [given(4, 6, 6)], constant(rng.integers(-2, 3, (6, 6)))
        for step in rng.choice(NARROWABLE, 4):
            values.append(step(values[-1], values[rng.integers(len(values))], weight))
        read = [values[-1], *rng.choice(values, rng.integers(2))]
        before = Graph((values[0],), tuple(some_part(rng, x) for x in read))
        after, array = narrow_producers(before), with_extremes(rng, (4, 6, 6), 0.01, NOT_FINITE)
        verify(after)
        gains += work(after) < work(before)
        for got, want in zip(interpret(after, array), interpret(before, array), strict=True):
            assert_within(got, want, 1e-4 * max(magnitudes(want).max(), 1))
    assert gains > 150


def test_a_check_keeps_the_rows_that_nothing_else_reads():
    x = given(8, 6)
    product = build.matmul(x, constant(np.eye(6)))
    checked = where(elementwise(Scalar.REQUIRE, product > 0), product, 0)
    after = narrow_producers(Graph((x,), (build.narrow(checked, 0, 0, 1),)))
    assert [y.shape for y in after.values if y.op == ops.Elementwise(Scalar.REQUIRE)] == [(8, 6)]


def test_only_the_rows_that_are_read_go_through_the_last_layer():
    first, second, norm = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16), torch.nn.LayerNorm(16)

    def model(x):
        x = x + torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return (x + second(first(norm(x)).relu()))[:, :, -1]

    nodes = compute_of(check(model, torch.randn(2, 3, 40, 16))).execute_nodes
    assert sum(x.flops for x in nodes if x.label == "matmul") == 2 * (2 * 3) * 2 * 16 * 32


def test_pad_channels():
    for rng in seeded(50):
        weight = with_extremes(rng, (4, 2, 3), 0.05)
        result, x, _ = layer(weight)
        before, array = Graph((x,), (result,)), with_extremes(rng, x.shape, 0.05)
        after = pad_channels(before)
        assert count(after, ops.Pad) == 2
        (reach,) = interpret(Graph((x,), (layer_like(result, x, magnitudes(weight)),)), magnitudes(array))
        assert_sums_agree(*interpret(after, array), *interpret(before, array), reach)


def test_half_leaves_alone_what_feeds_no_matmul():
    for rng in seeded(60):
        x, size = given(1), int(rng.choice([3, 5000, 40_000]))
        table = constant(with_extremes(rng, (size, 2), rng.choice([0, 0.01])) + 3000)
        rows = build.gather(table, [build.constant("ids", rng.integers(size, size=(7, 1))), 1], (7, 2))
        mixed = rows * x if rng.random() < 0.5 else table + x
        before, array = Graph((x,), (elementwise(Scalar.MAX, mixed, -5.0),)), with_extremes(rng, (1,))
        assert_identical(*interpret(optimize(before, half=True), array), *interpret(before, array))


def test_half_takes_weights_of_any_magnitude():
    """The inputs fit half. So does the result, unless the weights do not."""
    narrowed = 0
    for rng in seeded(150):
        weight = of_any_magnitude(rng, (4, 6) if rng.random() < 0.5 else (4, 2, 3))
        result, x, _ = layer(weight)
        before = Graph((x,), (result,))
        after, array = (
            optimize(before, half=True),
            with_extremes(rng, x.shape, 0.05, [*NOT_FINITE, 0.0, -0.0]),
        )
        narrowed += any(value.dtype is DType.FLOAT16 for value in after.values)
        bound = 2e-3 * np.abs(weight).max() * magnitudes(array).reshape(5, -1).sum(1).max()
        assert_within(*interpret(after, array), *interpret(before, array), bound)
    assert 40 < narrowed < 110


@pytest.mark.parametrize("bits", [4, 8])
def test_quantize(bits):
    for rng in seeded(60):
        weight = of_any_magnitude(rng, (5, 2 * GROUP)) * 10 ** rng.uniform(-2, 0, (5, 1)).astype(np.float32)
        if is_spoilt := rng.random() < 0.3:
            weight[2, 7] = rng.choice(NOT_FINITE)
        x = given(2 * GROUP, 2 * GROUP)
        before = Graph((x,), (build.matmul(x, build.transpose(constant(weight))),))
        after, identity = quantize(before, f"int{bits}"), np.eye(2 * GROUP, dtype=np.float32)
        assert count(after, ops.Dequantize) == (not is_spoilt)
        steps = magnitudes(weight).reshape(5, 2, GROUP).max(2).repeat(GROUP, 1).T / 2 ** (bits - 1)
        assert_within(*interpret(after, identity), *interpret(before, identity), 1.2 * steps)


LONG_SUMS = {
    "split-K": lambda x, weight, _: build.matmul(x, constant(weight)),
    "one column": lambda x, weight, _: build.matmul(x, constant(weight[:, :1])),
    "reduce": lambda x, _, kind: build.reduce(kind, x, [1]),
    "scan": lambda x, _, kind: build.scan(kind, x, 1),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_expand_cuts_long_sums(device, name):
    for at, rng in enumerate(seeded(6)):
        x, kind = given(9, 70_001), [Scalar.ADD, Scalar.MAX, Scalar.MIN][at % 3]
        before = Graph((x,), (LONG_SUMS[name](x, rng.uniform(-1, 1, (70_001, 3)), kind),))
        after, array = (
            expand(before, replace(device.capabilities, cores=64)),
            with_extremes(rng, x.shape, 3e-5),
        )
        assert len(after.values) > len(before.values)
        reach = magnitudes(array).sum(1, keepdims=True)
        assert_sums_agree(*interpret(after, array), *interpret(before, array), reach, 1e-6)


def test_products_and_sums_are_rounded_one_by_one():
    def model(x, y):
        return x * y - (x * y).amax(-1, keepdim=True), x * y + x

    program = check(model, torch.randn(8, 33) * 1e6, torch.randn(8, 33) * 1e6, rtol=0, atol=0)
    # Only a GPU's driver would contract them, so look at the code too.
    for node in compute_of(program).execute_nodes:
        words, multiplied, exact = list(memoryview(node.kernel.code).cast("I")[5:]), set(), set()
        while words:
            count, opcode = divmod(words[0], 1 << 16)
            if opcode == Opcode.FMul:
                multiplied.add(words[2])
            elif opcode == Opcode.Decorate and words[2] == Decoration.NoContraction:
                exact.add(words[1])
            words = words[count:]
        assert multiplied <= exact
