"""Tiled GEMM and convolution, under every configuration that the registry offers."""

import subprocess
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.candidates import each_candidate
from support.drivers import chosen_driver
from support.oracle import check, compute_of, kernels, relative_error, whole_numbers
from torch import nn

import pumice
from pumice.kernels.matmul import grid, heuristics, workers
from pumice.kernels.matmul.gemm import TiledGemm
from pumice.lowering.probing import Prober, with_assumed_layouts
from pumice.runtime import ComputeGraph
from pumice.spirv import Format, MatrixShape, Slowness, unpack

COOPERATIVE_MATRIX_EXTENSION = b"SPV_KHR_cooperative_matrix"


def uses_tensor_cores(program):
    return any(COOPERATIVE_MATRIX_EXTENSION in node.kernel.code for node in compute_of(program).execute_nodes)


def test_the_test_device_has_cooperative_matrices(device):
    expected = chosen_driver() not in ("lavapipe22", "swiftshader")
    assert bool(device.capabilities.matrix_shapes) == expected, "the tests need lavapipe 26, or tensor cores"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("share", range(4))
@pytest.mark.slow
def test_every_config(device, monkeypatch, dtype, share):
    a, b, c = (
        whole_numbers(150, 328, dtype=dtype),
        whole_numbers(136, 328, dtype=dtype),
        whole_numbers(150, 136, dtype=dtype),
    )
    for _ in each_candidate(monkeypatch, TiledGemm, slice(share, None, 4)):
        program = check(lambda a, b, c: a @ b.T + c, a, b, c, rtol=0, atol=0)
        assert uses_tensor_cores(program) == bool(
            dtype == torch.float16 and device.capabilities.matrix_shapes
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.slow
def test_every_config_for_few_registers(monkeypatch, restrict, dtype):
    restrict(many_registers=False)
    a, b = whole_numbers(150, 104, dtype=dtype), whole_numbers(136, 104, dtype=dtype)
    for _ in each_candidate(monkeypatch, TiledGemm):
        check(lambda a, b: a @ b.T, a, b, rtol=0, atol=0)


@pytest.mark.slow
def test_every_config_with_dot_products_of_halves(monkeypatch, restrict):
    """No driver here has the instruction, so two multiply-adds stand in for it."""

    def add_dot_product(total, *words):
        calls.append(None)
        (a, b), (c, d) = (unpack(Format.FLOAT16, [word], 2) for word in words)
        return total + a * c + b * d

    restrict(matrix_shapes=(), half_dot_product=True)
    monkeypatch.setattr(workers, "add_dot_product", add_dot_product)
    calls, (a, b) = [], (whole_numbers(rows, 107, dtype=torch.float16) for rows in (150, 136))
    check(F.scaled_dot_product_attention, *(torch.randn(1, 2, 50, 44).half() for _ in "qkv"))
    for _ in each_candidate(monkeypatch, TiledGemm):
        assert calls
        calls.clear()
        check(lambda a, b: a @ b.T, a, b, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("m", "n", "k"), [(40, 48, 24), (33, 35, 37), (6, 10, 2), (36, 44, 100)])
@pytest.mark.slow
def test_orientations_and_ragged_sizes(device, restrict, dtype, m, n, k):
    def matmuls(a, at, b, bt):
        return a @ b, at.mT @ bt.mT

    args = [whole_numbers(2, *shape, dtype=dtype) for shape in ((m, k), (k, m), (k, n), (n, k))]
    shapes = device.capabilities.matrix_shapes if dtype == torch.float16 else ()
    for shape in shapes or [None]:
        restrict(matrix_shapes=(shape,) if shape else ())
        check(matmuls, *args, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_without_cooperative_matrices(restrict, dtype):
    restrict(matrix_shapes=(), subgroup_size=None, max_threads=128, shared_bytes=16384)
    program = check(
        torch.matmul, whole_numbers(40, 24, dtype=dtype), whole_numbers(24, 50, dtype=dtype), rtol=0, atol=0
    )
    assert not uses_tensor_cores(program)


def test_sums_are_kept_in_float32():
    a = torch.cat([torch.full((16, 1), 2048.0), torch.ones(16, 255)], 1).half()
    check(lambda a, b: (a @ b).float(), a, torch.ones(256, 16).half(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "shapes",
    [((5,), (5,)), ((5,), (3, 5, 4)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 6)), ((1, 70), (70, 9))],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_vectors_broadcasting_and_integers(shapes, dtype):
    check(torch.matmul, *(whole_numbers(*shape, dtype=dtype) for shape in shapes), rtol=0, atol=0)


CONVOLUTIONS = {
    "stem": (nn.Conv2d(3, 16, 7, 2, 3), (2, 3, 19, 17)),
    "pointwise": (nn.Conv2d(16, 24, 1, 2), (1, 16, 7, 8)),
    "dilated": (nn.Conv2d(8, 13, (3, 2), (1, 2), (2, 0), (2, 3)), (2, 8, 9, 11)),
    "grouped": (nn.Conv2d(10, 24, 3, padding=1, groups=2), (2, 10, 5, 6)),
    "depthwise": (nn.Conv2d(16, 16, 5, 2, 2, groups=16), (2, 16, 9, 9)),
    "multiplier": (nn.Conv2d(4, 8, 3, groups=4), (1, 4, 6, 6)),
    "1d": (nn.Conv1d(8, 8, 3, 2, 1), (2, 8, 21)),
    "3d": (nn.Conv3d(2, 8, (2, 3, 3), padding=1), (1, 2, 3, 5, 4)),
    "transposed": (nn.ConvTranspose2d(8, 6, 3, 2, 1, output_padding=1), (1, 8, 4, 5)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("channels", [-1, pytest.param(1, marks=pytest.mark.slow)], ids=["last", "first"])
def test_convolutions(name, channels):
    def model(x):
        return layer(x).movedim(1, channels)

    layer, shape = CONVOLUTIONS[name]
    x = torch.randn(shape)
    check(model, x)
    assert relative_error(pumice.compile(model, (x,), precision="fp16")(x), model(x)) < 2e-3


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_bias_activation_and_residual_are_fused(device, precision):
    linear, conv = nn.Linear(32, 32), nn.Conv2d(8, 8, 3, padding=1)
    for model, x, kernel in (
        (lambda x: F.gelu(linear(x)) + x, torch.randn(3, 9, 32), "matmul"),
        (lambda x: (conv(x) + x).relu(), torch.randn(2, 8, 6, 6), "conv"),
    ):
        program = check(model, x, precision=precision, atol=5e-3 if precision else None)
        assert [name for name in kernels(program) if name != "pointwise" or not precision] == [kernel]
        assert uses_tensor_cores(program) == bool(precision and device.capabilities.matrix_shapes)


@pytest.mark.parametrize(
    ("subgroup", "shape"),
    [(32, (16, 16, 16)), (64, (16, 16, 16)), (32, (16, 8, 8)), (16, (8, 16, 16)), (128, (64, 64, 16))],
)
def test_kernels_for_other_vendors_shapes_are_valid(restrict, monkeypatch, subgroup, shape):
    restrict(subgroup_size=subgroup, matrix_shapes=(MatrixShape(*shape),), software=False, shared_bytes=65536)
    restrict(float16=True, rounds_half_to_even=True)
    monkeypatch.setattr(Prober, "with_layouts", lambda _self, _graph, offers, _: with_assumed_layouts(offers))
    built = []

    def stop_before_the_driver(graph, _progress):
        built.extend(node.kernel for node in graph.execute_nodes)
        raise InterruptedError

    monkeypatch.setattr(ComputeGraph, "prepare", stop_before_the_driver)
    model = nn.Sequential(nn.Conv2d(16, 200, 3), nn.Flatten(2), nn.Linear(900, 70), nn.Softmax(-1))
    with pytest.raises(InterruptedError):
        pumice.compile(model, (torch.randn(4, 16, 32, 32),), precision="fp16")
    assert sum(COOPERATIVE_MATRIX_EXTENSION in kernel.code for kernel in built) == 2
    for kernel in built:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=kernel.code, check=True)


def test_double_buffering_with_a_deep_prefetch(monkeypatch):
    configs = heuristics.configs
    monkeypatch.setattr(heuristics, "configs", lambda *x: [replace(configs(*x)[-1], buffers=2, prefetch=3)])
    check(
        torch.matmul,
        whole_numbers(40, 200, dtype=torch.half),
        whole_numbers(200, 40, dtype=torch.half),
        atol=0,
    )


@pytest.mark.parametrize(
    ("left", "right", "adding"),
    [((2, 3, 8192), (8192, 5), "pointwise"), ((2, 3, 19001), (2, 19001, 5), "reduce")],
)
def test_a_long_sum_is_split_across_workgroups(restrict, left, right, adding):
    restrict(cores=16)
    program = check(lambda a, b: (a @ b).relu(), torch.randn(left), torch.randn(right), atol=1e-3)
    assert kernels(program)[-2:] == ["matmul", adding]


def test_tiles_in_grouped_order_cover_the_result(monkeypatch):
    monkeypatch.setattr(grid, "CACHED_BYTES", 0)
    check(torch.matmul, whole_numbers(2, 11 * 32 - 3, 8), whole_numbers(2, 8, 70), rtol=0, atol=0)


def test_a_few_slices_of_k_are_added_by_the_norm_that_follows(restrict):
    restrict(software=False, cores=64, slowness=Slowness(dispatch=2**-10))
    layer, x = nn.Linear(2048, 16), torch.randn(12, 2048)
    program = check(lambda x: F.layer_norm(layer(x), (16,)), x, atol=1e-4, rtol=1e-4)
    matmul, _ = (node for node in compute_of(program).execute_nodes if node.label in ("matmul", "reduce"))
    assert kernels(program) == ["matmul", "reduce"] and len(matmul.writes[0].type.shape) == 3
