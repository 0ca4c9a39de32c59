"""Kernels for devices that are not here: each is valid, and keeps within what its device allows.

The limits are read back from the SPIR-V. `test_checks.py` runs those that a driver can.
"""

import math
import shutil
import subprocess
from dataclasses import replace
from functools import cache, reduce
from types import SimpleNamespace

import numpy as np
import pytest
from support.stand_in import nodes_of

from pumice.doctor import CHECKS
from pumice.doctor.case import Case
from pumice.ir import DType, Graph, Scalar, Value, build, ops
from pumice.ir.symbolic import hint
from pumice.runtime.launch_plan import grid_of
from pumice.spirv import Capabilities, MatrixShape
from pumice.spirv.opcodes import Capability, ExecutionMode, Opcode, StorageClass

KIB = 1024
FULL = Capabilities(float16=True, int64=True, float64=True, storage8=True, storage16=True)


def offering(subgroup, threads, shared, matrix=None):
    shapes = (MatrixShape(*matrix),) if matrix else ()
    return replace(
        FULL, subgroup_size=subgroup, max_threads=threads, shared_bytes=shared, matrix_shapes=shapes
    )


DEVICES = [
    Capabilities(),
    offering(None, 1024, 16 * KIB),
    offering(4, 192, 16 * KIB, (8, 8, 8)),
    offering(8, 1024, 16 * KIB, (8, 16, 16)),
    offering(16, 384, 32 * KIB, (16, 8, 16)),
    offering(32, 128, 16 * KIB, (16, 16, 16)),
    offering(64, 896, 64 * KIB, (16, 16, 16)),
    offering(128, 384, 16 * KIB, (64, 64, 16)),
]


def demanding():
    """Shapes that ask for the most threads, shared memory, workgroups and arguments."""
    inputs = []

    def given(dtype, *shape):
        inputs.append(Value(ops.Input(f"input{len(inputs)}"), [], dtype, shape))
        return inputs[-1]

    def attention(dtype, heads, queries, width):
        query, keys = given(dtype, 1, heads, queries, width), given(dtype, 1, heads, 2048, width)
        return build.attention(query, keys, keys, None, ops.Attention(1.0, causal=False))

    half, single = DType.FLOAT16, DType.FLOAT32
    wide, weight = given(single, 64, 9000), build.constant("weight", np.zeros((8192, 64), np.float16))
    sums = [build.reduce(Scalar.ADD, given(dtype, 64, 9000), [1]) for dtype in (single, DType.INT64)]
    outputs = [
        *sums,
        wide / build.reduce(Scalar.MAX, wide - build.reduce(Scalar.ADD, wide, [1]), [1]),
        *(build.reduce(Scalar.MAX, given(dtype, 999, 64), [0]) for dtype in (DType.INT8, half, DType.INT64)),
        build.scan(Scalar.ADD, given(DType.INT64, 3, 9000), 1),
        build.reduce(Scalar.ADD, given(single, 2**20, 512), [1]),
        given(DType.INT8, 2**31 - 1) + 1,
        reduce(Value.__add__, [given(single, 99) for _ in range(24)]),
        *(build.matmul(given(dtype, 4096, 512), given(dtype, 512, 4096)) for dtype in (half, single)),
        build.matmul(given(half, 8, 8192), weight),
        attention(half, 2, 1, 128),
        attention(single, 2, 1, 512),
        attention(half, 16, 2048, 128),
    ]
    return Graph(tuple(inputs), tuple(outputs))


@cache
def graphs():
    found = [demanding()]
    for check in CHECKS.values():
        check(case := Case())
        found.append(case.graph())
    return found


def demands(kernel):
    """What the module declares."""
    words, at = np.frombuffer(kernel.code, np.uint32).tolist(), 5
    found, sizes, numbers = SimpleNamespace(shared=0, pushed=0, capabilities=set()), {}, {}
    while (opcode := words[at] & 0xFFFF) != Opcode.Function:
        first, *rest = words[at + 1 : at + (words[at] >> 16)]
        match opcode:
            case Opcode.Capability:
                found.capabilities.add(first)
            case Opcode.ExecutionMode if rest[0] == ExecutionMode.LocalSize:
                found.threads = math.prod(rest[1:])
            case Opcode.Constant:
                numbers[rest[0]] = rest[1]
            case Opcode.TypeInt | Opcode.TypeFloat:
                sizes[first] = rest[0] // 8
            case Opcode.TypeVector:
                sizes[first] = sizes.get(rest[0], 0) * rest[1]
            case Opcode.TypeArray:
                sizes[first] = sizes[rest[0]] * numbers[rest[1]]
            case Opcode.TypeStruct:
                sizes[first] = sum(sizes.get(member, 0) for member in rest)
            case Opcode.TypePointer:
                sizes[first] = sizes.get(rest[1])
            case Opcode.Variable if rest[1] == StorageClass.Workgroup:
                found.shared += sizes[first]
            case Opcode.Variable if rest[1] == StorageClass.PushConstant:
                found.pushed += sizes[first]
        at += words[at] >> 16
    return found


@pytest.mark.parametrize(
    "offers", DEVICES, ids=lambda x: f"{x.subgroup_size}-{x.max_threads}-{x.shared_bytes}"
)
def test_every_family_fits(offers):
    assert shutil.which("spirv-val"), "run this through tools/with_vulkan.py --testing"
    kernels, grids = {}, []
    for graph in graphs():
        for node in nodes_of(graph, offers):
            kernels[node.kernel.code] = node.kernel
            groups = hint(node.groups)
            grids.append(grid_of(groups, offers))
            assert math.prod(grids[-1]) >= groups
    assert max(map(max, grids)) <= offers.max_groups and any(rows > 1 for _, rows in grids)
    assert {"attention", "conv", "matmul", "reduce", "scan", "sort"} <= {x.name for x in kernels.values()}
    assert any(x.overflow for x in kernels.values()) and any(demands(x).shared for x in kernels.values())
    for kernel in kernels.values():
        needs = demands(kernel)
        assert needs.threads <= offers.max_threads, kernel.name
        assert needs.shared <= offers.shared_bytes and needs.pushed <= 128, kernel.name
        if needs.capabilities & {Capability.GroupNonUniformShuffle, Capability.CooperativeMatrixKHR}:
            assert kernel.subgroup_size == offers.subgroup_size and needs.threads % kernel.subgroup_size == 0
        line = ["spirv-val", "--target-env", "vulkan1.2", "-"]
        checked = subprocess.run(line, input=kernel.code, capture_output=True)
        assert checked.returncode == 0, (kernel.name, checked.stdout + checked.stderr)
