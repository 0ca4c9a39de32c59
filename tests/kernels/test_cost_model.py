"""The GEMM cost model, asked about devices that are not here. How well it predicts is for the benchmarks."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pumice.ir import DType
from pumice.ir.symbolic import symbol
from pumice.kernels.matmul.heuristics import configs, estimate
from pumice.kernels.matmul.problem import Gemm, GemmOperand
from pumice.spirv import Capabilities, MatrixShape, Slowness

LARGE = Capabilities(
    32, (MatrixShape(16, 16, 16),), max_threads=1024, shared_bytes=48 << 10, cores=132, many_registers=True
)
DEVICES = {
    "large": LARGE,
    "wave64": replace(LARGE, subgroup_size=64, shared_bytes=64 << 10, cores=48),
    "no matrices": replace(LARGE, matrix_shapes=(), shared_bytes=32 << 10, cores=10),
    "few registers": replace(
        LARGE, matrix_shapes=(MatrixShape(8, 8, 16),), subgroup_size=8, many_registers=False
    ),
    "least": Capabilities(),
}
on_each_device = pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
in_each_type = pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT32])


def gemm(m, n, k, dtype=DType.FLOAT16, batch=1):
    operand = GemmOperand(SimpleNamespace(type=SimpleNamespace(dtype=dtype), source=None), None, True, k)
    return Gemm(batch, m, n, k, operand, operand, None, None)


def best(problem, device):
    return min(configs(problem, device), key=lambda config: estimate(config, problem, device))


def workgroups(problem, config):
    return math.ceil(problem.m / config.block_m) * math.ceil(problem.n / config.block_n)


@on_each_device
@in_each_type
def test_every_config_fits_the_device_and_divides_among_its_workers(device, dtype):
    problem = gemm(512, 512, 512, dtype)
    assert configs(problem, device)
    for config in configs(problem, device):
        assert config.threads(device) <= device.max_threads
        assert 16 * config.shared_vec4s(problem) <= device.shared_bytes
        one = config.fragment
        covered = map(math.prod, zip(config.fragments, config.workers, (one.m, one.n, one.k), strict=True))
        assert tuple(covered) == (config.block_m, config.block_n, config.block_k)
        assert bool(config.matrix) == bool(device.matrix_shapes and dtype is DType.FLOAT16)


@on_each_device
@in_each_type
def test_more_work_or_fewer_cores_never_cost_less(device, dtype):
    sizes = {"m": 200, "n": 700, "k": 300, "batch": 1}
    for config in configs(gemm(dtype=dtype, **sizes), device):
        cost = estimate(config, gemm(dtype=dtype, **sizes), device)
        assert 0 < cost <= estimate(config, gemm(dtype=dtype, **sizes), replace(device, cores=2))
        for name, size in sizes.items():
            assert cost < estimate(config, gemm(dtype=dtype, **sizes | {name: 4 * size}), device)


@in_each_type
def test_a_large_matmul_takes_a_large_tile_and_a_small_one_fills_the_cores(dtype):
    large, small = gemm(4096, 4096, 4096, dtype), gemm(128, 768, 768, dtype)
    assert best(large, LARGE).block_m * best(large, LARGE).block_n >= 128 * 64
    assert workgroups(small, best(small, LARGE)) >= LARGE.cores / 2
    assert workgroups(small, best(small, replace(LARGE, cores=4))) < LARGE.cores / 2


def test_slow_memory_asks_for_a_larger_tile():
    problem, starved = gemm(512, 768, 768), replace(LARGE, slowness=Slowness(memory=64))
    assert workgroups(problem, best(problem, starved)) < workgroups(problem, best(problem, LARGE))


def test_few_tiles_with_a_long_sum_take_split_k():
    assert best(gemm(49, 512, 4608), LARGE).workers[2] > 1
    assert best(gemm(4096, 4096, 512), LARGE).workers[2] == 1


def test_a_dynamic_size_costs_what_its_example_does():
    assert best(gemm(symbol("s0", 1, 4096, 128), 768, 768), LARGE) == best(gemm(128, 768, 768), LARGE)
    assert estimate(best(gemm(0, 8, 0), LARGE), gemm(0, 8, 0), LARGE) > 0
