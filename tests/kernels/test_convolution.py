"""Convolutions that are not one plain GEMM: transposed, upsampled, split along K, and depthwise."""

import math
import random
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from support.candidates import each_candidate
from support.oracle import assert_same, check, compute_of, kernels, relative_error, whole_numbers
from torch.export import Dim

import pumice
import pumice.eager
from pumice import passes
from pumice.ir import DType, Expr, Graph, Value, build, ops
from pumice.ir.symbolic import evaluate
from pumice.kernels.conv import expansions
from pumice.kernels.conv.depthwise import DepthwiseConv
from pumice.kernels.conv.implicit_gemm import ImplicitGemm
from pumice.lowering import Lowering, expand
from pumice.pytorch.capture import capture
from pumice.spirv import Capabilities, MatrixShape, Slowness

H100 = Capabilities(
    32, (MatrixShape(16, 16, 16),), 1024, 2**31 - 1, 48 << 10, cores=132, many_registers=True, float16=True
)
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture
def lowered(monkeypatch):
    """The convolutions that lowering has made kernels for."""
    found, simplify = [], expand.simplify

    def noting(graph):
        graph = simplify(graph)
        found[:] = [x for x in graph.values if isinstance(x.op, ops.Conv)] or found
        return graph

    monkeypatch.setattr(expand, "simplify", noting)
    return found


@pytest.fixture
def free_dispatches(restrict):
    """So that a second kernel pays even for a tiny layer."""
    restrict(slowness=Slowness(arithmetic=64, memory=2**-20, dispatch=0))


def convolve(x, weight, stride=1, padding=0, dilation=1, groups=1, extra=None):
    """With `extra`, the output padding, it is transposed."""
    rank = x.dim() - 2
    if extra is None:
        return getattr(F, f"conv{rank}d")(x, weight, None, stride, padding, dilation, groups)
    return getattr(F, f"conv_transpose{rank}d")(x, weight, None, stride, padding, extra, groups, dilation)


def with_infinities(x, count=3):
    x = x.clone()
    for number in [math.inf, -math.inf, math.nan, math.inf][:count]:
        x.view(-1)[torch.randint(x.numel(), ())] = number
    return x


def in_float64(model, *inputs):
    """PyTorch's plainest kernels, which never pad a weight with zeros."""
    return model(*(x.double() for x in inputs)).to(inputs[0].dtype)


TRANSPOSED = {
    "even": ((2, 8, 3, 5), (8, 8, 4, 4), {"stride": 2, "padding": 1, "extra": 0}),
    "odd": ((1, 6, 4, 3), (6, 9, 3, 2), {"stride": (2, 3), "padding": (1, 0), "extra": (0, 2)}),
    "dilated 1d": ((2, 4, 7), (4, 8, 3), {"stride": 4, "padding": 5, "dilation": 2, "groups": 2, "extra": 1}),
    "depthwise 3d": ((1, 4, 2, 1, 3), (4, 1, 3, 2, 3), {"stride": (2, 1, 3), "groups": 4, "extra": 0}),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_convolution_multiplies_no_zeros(lowered, name):
    shape, weight_shape, settings = TRANSPOSED[name]
    x, weight = with_infinities(whole_numbers(*shape)), whole_numbers(*weight_shape)
    residual = torch.randn_like(convolve(x, weight, **settings)).round()
    program = check(lambda x, y: convolve(x, weight, **settings) + y, x, residual, **EXACT)
    assert kernels(program) == ["conv"]
    assert [conv.operands[0].shape for conv in lowered] == [shape]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_transposed_convolutions(restrict, free_dispatches, seed):
    restrict(cores=64)
    rng = random.Random(seed)
    rank, groups, dtype = seed % 3 + 1, rng.choice([1, 1, 2]), rng.choice([torch.half, torch.float])
    size, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (5, 4, 3))
    padding = [rng.randint(0, (a - 1) * b // 2 + 1) for a, b in zip(size, dilation, strict=True)]
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    inputs = rng.choice([3, 8, 136])
    x = whole_numbers(2, groups * inputs, *(rng.randint(3, 4) for _ in range(rank)), dtype=dtype)
    weight = whole_numbers(groups * inputs, rng.choice([2, 8, 11]), *size, dtype=dtype)

    def model(x, weight):
        return convolve(x, weight, stride, padding, dilation, groups, extra)

    x = with_infinities(x)
    assert_same(pumice.compile(model, (x, weight))(x, weight), in_float64(model, x, weight), **EXACT)


@pytest.mark.slow
def test_phases_with_fewer_taps_end_sooner_in_larger_tiles(monkeypatch, device):
    place = 9 if device.capabilities.matrix_shapes else 1  # the first that overlaps its loads, or prefetches
    x, weight = whole_numbers(1, 40, 4, 5, dtype=torch.half), whole_numbers(40, 16, 3, 3, dtype=torch.half)
    for _ in each_candidate(monkeypatch, ImplicitGemm, slice(place, place + 1)):
        check(lambda x: F.conv_transpose2d(x, weight, stride=(2, 4), dilation=(1, 2)), x, **EXACT)


def test_the_gradient_of_a_strided_convolution_multiplies_no_zeros(lowered):
    x, weight = whole_numbers(2, 8, 7, 6), whole_numbers(8, 8, 3, 3)
    gradient = whole_numbers(2, 8, 4, 3)

    def backward(gradient, weight):
        return torch.nn.grad.conv2d_input(x.shape, weight, gradient, 2, 1)

    assert_same(backward(gradient.to("vk"), weight.to("vk")).cpu(), backward(gradient, weight), **EXACT)
    assert [conv.op.input_dilation for conv in lowered] == [(2, 2)]
    for side in 5, 8:
        x = whole_numbers(3, 8, side, 4)
        got = F.conv_transpose2d(x.to("vk"), weight.to("vk"), stride=3).cpu()
        assert_same(got, F.conv_transpose2d(x, weight, stride=3), **EXACT)
    assert lowered[0].op.input_dilation == (3, 3) and isinstance(lowered[0].numel, Expr)


def test_a_models_own_zeros_still_meet_an_infinite_weight(lowered):
    def model(x):
        return F.conv1d(F.pad(x[..., None], (0, 1)).flatten(2), weight)

    weight = torch.ones(8, 4, 2)
    weight[0, 0, 0] = math.inf
    check(model, torch.ones(1, 4, 5))
    assert not lowered[0].op.input_dilation


UPSAMPLED = {
    "2x": ((2, 8, 4, 5), 2, (8, 8, 3, 3), {"padding": 1}),
    "grouped, unpadded": ((1, 6, 3, 4), (3, 2), (18, 3, 3, 4), {"groups": 2}),
    "1d": ((2, 16, 9), 4, (9, 16, 7), {"padding": 5}),
    "3d": ((1, 8, 2, 3, 3), (1, 2, 2), (8, 8, 3, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("2x", torch.half),
        ("grouped, unpadded", torch.float),
        pytest.param("1d", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("3d", torch.float, marks=pytest.mark.slow),
    ],
)
def test_summed_taps_give_the_same_infinities_and_nan(monkeypatch, lowered, name, dtype):
    def model(x):
        return convolve(F.interpolate(x, scale_factor=factor), weight.to(x.dtype), **settings).relu()

    monkeypatch.setattr(expansions, "CLEAR_WIN", math.inf)
    shape, factor, weight_shape, settings = UPSAMPLED[name]
    x, weight = whole_numbers(*shape, dtype=dtype), whole_numbers(*weight_shape, dtype=dtype)
    program = pumice.compile(model, (x,))
    assert [len(conv.operands) for conv in lowered] == [3]
    assert kernels(program) == ["windowreduce", "conv"]
    for count in range(5):
        spoilt = with_infinities(x, count)
        assert_same(program(spoilt), in_float64(model, spoilt), **EXACT)


def test_taps_are_not_summed_where_that_could_differ(monkeypatch, lowered):
    def model(x, given):
        large = F.interpolate(x, scale_factor=2)
        layers = [(huge, {}), (given, {}), (plain, {"stride": 2}), (plain, {"dilation": 2})]
        results = [convolve(large, weight, padding=1, **settings) for weight, settings in layers]
        return *results, convolve(large, plain[:, :1], groups=8)

    monkeypatch.setattr(expansions, "CLEAR_WIN", math.inf)
    plain, huge = whole_numbers(8, 8, 3, 3, dtype=torch.half), torch.full((8, 8, 3, 3), 32768.0).half()
    x = whole_numbers(1, 8, 4, 3, dtype=torch.half) / 1024
    program = check(model, x, plain + 1, **EXACT)
    assert {(conv.op.repeats, len(conv.operands)) for conv in lowered} == {((2, 2), 2)}
    assert "pointwise" not in kernels(program)


@pytest.mark.parametrize(
    ("enlarge", "repeats"),
    [
        (lambda x: F.interpolate(x, size=(8, 18), mode="nearest-exact"), (2, 3)),
        (lambda x: F.interpolate(x.half(), scale_factor=2).float(), (2, 2)),
        (lambda x: x[:, :, torch.arange(8) // 2], (2, 1)),
        (lambda x: F.interpolate(x, size=(8, 13)), ()),
        (lambda x: x[:, :, torch.arange(8) % 4], ()),
        (lambda x: x[:, torch.arange(4) // 2], ()),
    ],
)
def test_only_repeated_pixels_count_as_upsampling(enlarge, repeats):
    weight, x = torch.randn(8, 4, 1, 1), torch.randn(1, 4, 4, 6)
    graph = passes.optimize(capture(lambda x: F.conv2d(enlarge(x), weight), (x,), {})[0], half=False)
    (conv,) = (x for x in expand.expand(graph, H100).values if isinstance(x.op, ops.Conv))
    assert conv.op.repeats == repeats


def test_dynamic_images_are_not_enlarged(lowered, free_dispatches):
    def model(x):
        return F.conv_transpose2d(
            F.conv2d(F.interpolate(x, scale_factor=2.0), first, padding=1), second, stride=2
        )

    first, second = torch.randn(2, 8, 8, 3, 3) / 8
    shapes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = pumice.compile(model, (torch.randn(2, 8, 4, 5),), dynamic_shapes=shapes, precision="fp16")
    assert [(conv.op.input_dilation, len(conv.operands)) for conv in lowered] == [((2, 2), 3), ((2, 2), 2)]
    for shape in (2, 8, 4, 5), (3, 8, 7, 2):
        assert relative_error(program(x := torch.randn(shape)), model(x)) < 2e-3


@pytest.mark.parametrize(("inputs", "groups", "dtype"), [(128, 1, torch.half), (131, 2, torch.float)])
def test_split_k(lowered, restrict, free_dispatches, inputs, groups, dtype):
    def model(x):
        return (convolve(x, weight, padding=1, groups=groups) + bias).relu()

    restrict(cores=132)
    weight, bias = whole_numbers(16, inputs, 3, 3, dtype=dtype), whole_numbers(16, 1, 1, dtype=dtype)
    program = check(model, with_infinities(whole_numbers(2, groups * inputs, 4, 5, dtype=dtype), 1), **EXACT)
    assert kernels(program) == ["conv", "reduce"]
    assert lowered[0].op.splits == 2


def test_split_k_falls_as_a_dynamic_image_grows(restrict, free_dispatches):
    def model(x):
        return F.conv1d(x, weight, padding=2)

    restrict(cores=132)
    weight = whole_numbers(8, 440, 5)
    program = check(model, whole_numbers(1, 440, 6), dynamic_shapes=({2: Dim.DYNAMIC},), **EXACT)
    for length, splits in (3, 4), (8, 3), (50, 1):
        assert_same(program(x := whole_numbers(1, 440, length)), model(x), **EXACT)
        (node,) = (node for node in compute_of(program).execute_nodes if node.label == "conv")
        (name,) = (leaf.name for leaf in node.arguments[-1].type.numel.leaves)
        assert evaluate(node.arguments[-1].type.shape[0], {name: length}) == splits


@pytest.mark.slow
def test_split_k_on_vk_and_in_a_weights_gradient(lowered, restrict, free_dispatches):
    restrict(cores=7)
    weight = whole_numbers(8, 464, 3, 3)
    for side, is_split in (5, True), (12, True), (20, False):
        x = whole_numbers(1, 464, side, side)
        got = F.conv2d(x.to("vk"), weight.to("vk"), padding=1).cpu()
        assert_same(got, F.conv2d(x, weight, padding=1), **EXACT)
        assert isinstance(lowered[0].op.splits, Expr) == is_split and isinstance(lowered[0].numel, Expr)
    x, gradient = whole_numbers(3, 4, 21, 20), whole_numbers(3, 8, 19, 18)
    check(lambda x, y: torch.nn.grad.conv2d_weight(x, (8, 4, 3, 3), y), x, gradient, **EXACT)
    assert lowered[0].op.splits == 2


@pytest.mark.slow
def test_summed_taps_with_split_k_in_another_tile(monkeypatch, lowered, free_dispatches):
    def model(x):
        return F.conv2d(F.interpolate(x, scale_factor=2), weight.to(x.dtype), padding=1)

    monkeypatch.setattr(expansions, "_splits", lambda *_: 2)
    weight = whole_numbers(24, 40, 3, 3, dtype=torch.half)
    x = with_infinities(whole_numbers(2, 40, 5, 4, dtype=torch.half), 4)
    for _ in each_candidate(monkeypatch, ImplicitGemm, slice(1, 2)):
        assert_same(pumice.compile(model, (x,))(x), in_float64(model, x), **EXACT)
        assert (lowered[0].op.splits, len(lowered[0].operands)) == (2, 3)


DEPTHWISE = {
    "7x7": ((2, 8, 5, 11), (8, 1, 7, 7), {"padding": 3}, torch.half),
    "strided": ((1, 72, 7, 15), (72, 1, 3, 3), {"stride": 2, "padding": 1}, torch.float),
    "long": ((2, 6, 23), (12, 1, 19), {"padding": 20, "dilation": 2}, torch.bfloat16),
    "3d": ((1, 3, 3, 4, 8), (9, 1, 2, 3, 3), {"stride": (1, 2, 1), "padding": (1, 0, 1)}, torch.float),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise_strips(monkeypatch, name):
    def model(x):
        return (convolve(x, weight.to(x.dtype), groups=shape[1], **settings) + 1).movedim(1, -1)

    shape, weight_shape, settings, dtype = DEPTHWISE[name]
    x, weight = with_infinities(whole_numbers(*shape, dtype=dtype)), whole_numbers(*weight_shape, dtype=dtype)
    for _ in each_candidate(monkeypatch, DepthwiseConv, slice(None, None, 2)):
        assert_same(pumice.compile(model, (x,))(x), in_float64(model, x), **EXACT)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_depthwise_strips_on_vk(monkeypatch, restrict, lowered, layout):
    emit, strips = DepthwiseConv.emit, []
    monkeypatch.setattr(DepthwiseConv, "emit", lambda *args: (emit(*args), strips.append(args[-1])))
    restrict(software=False)
    weight = whole_numbers(8, 1, 4, 5)
    for shape in (2, 8, 5, 12), (2, 8, 6, 20), (3, 8, 4, 7):
        x = with_infinities(whole_numbers(*shape)).contiguous(memory_format=layout)
        got = F.conv2d(x.to("vk"), weight.to("vk"), padding=2, groups=8).cpu()
        assert_same(got, F.conv2d(x, weight, padding=2, groups=8), **EXACT)
        assert isinstance(lowered[0].numel, Expr)
    assert {strip.channels for strip in strips} == {4 if layout is torch.channels_last else 1}


@pytest.mark.parametrize(
    ("images", "channels", "side", "taps", "groups", "algorithm", "is_split"),
    [
        (2, 1280, 8, 3, 1, "ImplicitGemm", True),
        (2, 1280, 16, 3, 1, "ImplicitGemm", True),
        (2, 320, 64, 3, 1, "ImplicitGemm", False),
        (1, 256, 14, 3, 1, "ImplicitGemm", False),
        (1, 96, 56, 3, 96, "DirectConv", False),
        (32, 96, 56, 3, 96, "DepthwiseConv", False),
        (1, 96, 56, 7, 96, "DepthwiseConv", False),
    ],
)
def test_what_a_large_gpu_gets(lowered, images, channels, side, taps, groups, algorithm, is_split):
    shapes = (images, channels, side, side), (channels, channels // groups, taps, taps)
    x, weight = (Value(ops.Input("x"), [], DType.FLOAT16, shape) for shape in shapes)
    window = ops.Window((taps, taps), (1, 1), (1, 1), (taps // 2, taps // 2))
    graph = Graph((x, weight), (build.conv(x, weight, window, groups, (side, side)),))
    built = Lowering(graph, MagicMock(), offers=H100).codegen.chosen.values()
    assert [x.algorithms[x.choice] for x in built if x.binary.name == "conv"] == [algorithm]
    assert (lowered[0].op.splits > 1) == is_split
