"""GGUF's blocks, decoded by each kind of kernel, against the gguf package's dequantisers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from measuring import simulate_quantization
from support.blocks import GGUF_FORMATS, dequantized, random_blocks
from support.oracle import relative_error
from torch import nn

import pumice
from pumice import lowering, vulkan
from pumice.ir import DType, Graph, Value, build, ops
from pumice.ir.verify import verify
from pumice.ir.weight_formats import FORMATS
from pumice.kernels.matmul import heuristics
from pumice.kernels.matmul.config import GemmConfig
from pumice.kernels.matmul.matrix_gemv import MatrixGemv
from pumice.spirv import Slowness

ROWS, WIDTH = 20, 512


def weight(name, dtype=DType.FLOAT32, width=WIDTH):
    blocks, format = random_blocks(name, ROWS, width), FORMATS[name]
    parts = [build.constant(part, format.part_of(blocks, part)) for part in format.parts]
    assert sum(part.type.nbytes for part in parts) == blocks.nbytes
    return Value(ops.Dequantize(name), parts, dtype, (ROWS, width)), dequantized(name, blocks)


def run(*outputs):
    graph = Graph((), outputs)
    verify(graph)
    compute = lowering.lower(graph, vulkan.open_device())
    return compute.execute([], {}, [False] * len(outputs), waits=True)


def test_every_format_is_tested():
    assert FORMATS.keys() == {"int8", "int4", *GGUF_FORMATS}


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_rows_are_decoded_exactly_and_multiply_a_vector(restrict, name):
    restrict(software=False)
    (matrix, expected), ids = weight(name), np.array([11, 0, 5], np.int32)
    x = np.random.default_rng(1).normal(size=(1, WIDTH)).astype(np.float32)
    rows, product = run(
        build.gather(matrix, [build.constant("ids", ids[:, None]), 1], (3, WIDTH)),
        build.matmul(build.constant("x", x), build.transpose(matrix)),
    )
    np.testing.assert_array_equal(rows, expected[ids])
    np.testing.assert_allclose(product, x @ expected.T, atol=1e-5 * np.abs(product).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_tiles_columns_and_odd_slices(restrict, name):
    restrict(exact_is_slow=True, storage16=False, float16=False, matrix_shapes=())
    width = 3 * max(FORMATS[name].block, 32)
    (matrix, expected), (half, _) = weight(name, width=width), weight(name, DType.FLOAT16, width)
    x = np.random.default_rng(1).normal(size=(20, width)).astype(np.float16)
    columns, odd, product = run(
        build.transpose(matrix) * 2.0,
        build.narrow(matrix, 1, 3, 64) * 2.0,
        build.matmul(build.constant("x", x), build.transpose(half)),
    )
    np.testing.assert_array_equal(columns, 2 * expected.T)
    np.testing.assert_array_equal(odd, 2 * expected[:, 3:67])
    np.testing.assert_allclose(product, x @ expected.T, atol=2e-3 * np.abs(product).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q5_1", "Q2_K", "Q4_K", "Q6_K", "MXFP4"])
def test_a_tile_is_decoded_in_long_runs(monkeypatch, device, name):
    matrix = next(iter(heuristics.matrix_shapes(device.capabilities, DType.FLOAT16)), None)
    config = GemmConfig(16, 16, 32, (1, 1, 1) if matrix else (4, 4, 1), matrix)
    monkeypatch.setattr(GemmConfig, "run", lambda *_: 32)
    monkeypatch.setattr(heuristics, "configs", lambda *_: [config])
    half, expected = weight(name, DType.FLOAT16, width := 3 * max(FORMATS[name].block, 32))
    x = np.random.default_rng(1).normal(size=(20, width)).astype(np.float16)
    (product,) = run(build.matmul(build.constant("x", x), build.transpose(half)))
    np.testing.assert_allclose(product, x @ expected.T, atol=2e-3 * np.abs(product).max())


@pytest.fixture
def on_matrices(monkeypatch, restrict, device):
    """The test's one GEMV must run on cooperative matrices, on every driver that has them."""
    restrict(software=False, cores=1, slowness=Slowness())
    emitted, emit = [], MatrixGemv.emit
    monkeypatch.setattr(MatrixGemv, "emit", lambda *given: emitted.append(None) or emit(*given))
    yield
    assert len(emitted) == bool(device.capabilities.matrix_shapes)


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_pairs_of_halves_on_cooperative_matrices(on_matrices, name):
    (matrix, expected), rows = weight(name, DType.FLOAT16, 768), 1 + 2 * (GGUF_FORMATS.index(name) % 3)
    x = np.random.default_rng(1).normal(size=(rows, 768)).astype(np.float16)
    (product,) = run(build.matmul(build.constant("x", x), build.transpose(matrix)))
    np.testing.assert_allclose(product, x @ expected.T, atol=2e-3 * np.abs(product).max())


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "rows"), [("int4", 1), ("int8", 1), ("int4", 8)])
def test_a_norm_and_a_gated_layer_on_cooperative_matrices(on_matrices, quantize, rows):
    norm, gate, up = nn.RMSNorm(512), nn.Linear(512, 21, bias=False), nn.Linear(512, 21, bias=False)

    def model(x):
        return F.silu(gate(y := norm(x))) * up(y)

    program = pumice.compile(model, (x := torch.randn(rows, 512),), quantize=quantize, precision="fp16")
    simulate_quantization(nn.ModuleList([gate, up]), quantize)
    assert relative_error(program(x), model(x)) < 2e-3


@pytest.mark.slow
def test_scales_that_would_be_subnormal_in_half_lose_no_bits(on_matrices):
    layer, x = nn.Linear(256, 32, bias=False), torch.randn(1, 256) * 100
    layer.weight.data *= 0.005
    program = pumice.compile(layer, (x,), quantize="int8", precision="fp16")
    simulate_quantization(layer, "int8")
    assert relative_error(program(x), layer(x)) < 1e-3
