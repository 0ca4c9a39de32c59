import numpy as np
import pytest

import pumice
from pumice.ir import DType, TensorType
from pumice.ir.symbolic import symbol
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.runtime import ExecuteNode, GraphValue, Role
from pumice.runtime.transfer import run_once
from pumice.spirv import F32, I32, U32, Buffer, Format, Shared, all_reduce


def launch(device, k, *arrays, **sizes):
    tensors = [pumice.tensor(array) for array in arrays]
    values = [GraphValue(TensorType(DType.of(x.dtype), x.shape), Role.ACTIVATION) for x in arrays]
    memory = {value: tensor._memory for value, tensor in zip(values, tensors, strict=True)}
    run_once(device, ExecuteNode(k.finish(), tuple(values), k.groups), memory, sizes)
    return tensors[-1].numpy()


@pytest.mark.parametrize("subgroups", [True, False])
def test_a_hand_written_row_sum(device, subgroups):
    k = TensorKernel("row_sum", device.capabilities)
    row, _ = k.launch(groups=3, threads=128, subgroups=subgroups)
    source, target = Buffer(k, 0, Format.FLOAT32), Buffer(k, 1, Format.FLOAT32)
    total = k.variable(k.constant(F32, 0))
    with k.loop(k.local_index, 1000, step=128, trip_count=8) as column:
        total.set(total.get() + source.load(k.integer(row * 1000) + column)[0])
    result = all_reduce(k, [total.get()], lambda a, b: a + b, cluster_size=128)
    with k.when(k.local_index.eq(0)):
        target.store(k.integer(row), result)
    x = np.arange(3000, dtype=np.float32).reshape(3, 1000)
    np.testing.assert_array_equal(launch(device, k, x, np.zeros(3, np.float32)), x.sum(1))


@pytest.mark.parametrize("access", ["load", "store", "shared"])
def test_bounds_checking_catches_an_access_one_past_the_end(device, restrict, access):
    restrict(check_bounds=True)
    k = TensorKernel("stray", device.capabilities)
    k.launch(groups=1, threads=4)
    source, target, shared = Buffer(k, 0, Format.INT32), Buffer(k, 1, Format.INT32), Shared(k, U32, 4)
    shared[k.local_index + (access == "shared")] = k.u32(0)
    target.store(k.local_index + (access == "store"), source.load(k.local_index + (access == "load")))
    with pytest.raises(pumice.DeviceError, match="outside its buffer"):
        launch(device, k, np.ones(4, np.int32), np.ones(4, np.int32))


def test_values_of_different_types_do_not_mix(device):
    k = TensorKernel("mixed", device.capabilities)
    with pytest.raises(TypeError, match="cannot compute"):
        k.constant(F32, 1) + k.u32(1)


def test_loops_run_to_their_end_or_raise(device):
    k = TensorKernel("count", device.capabilities)
    k.launch(groups=1, threads=1)
    source, target = Buffer(k, 0, Format.INT32), Buffer(k, 1, Format.INT32)
    total = k.variable(k.constant(I32, 0))
    for _ in range(2):
        with k.loop(0, 40_000, trip_count=40_000) as iteration:
            total.set(total.get() + source.load(iteration & 1)[0])
    target.store(k.u32(0), [total.get()])
    arrays = np.ones(2, np.int32), np.zeros(1, np.int32)
    if device.capabilities.loop_iterations is None:
        assert launch(device, k, *arrays).tolist() == [80_000]
    else:
        with pytest.raises(pumice.DeviceError, match="cut a long loop short"):
            launch(device, k, *arrays)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16, 2**16 + 1, 2**31 - 1, 2**31 + 1, 2**32 - 1])
def test_division_by_a_size_within_a_loop(device, divisor):
    near = [times * divisor + step for times in (1, 2, (2**32 - 1) // divisor) for step in (-1, 0, 1)]
    x = np.array([0, 2**31, 2**32 - 1, *(number % 2**32 for number in near)], np.uint32)
    k, size = TensorKernel("divide", device.capabilities), symbol("size", 1, 2**32 - 1)
    k.launch(groups=1, threads=1)
    source, target = Buffer(k, 0, Format.INT32), Buffer(k, 1, Format.INT32)
    with k.over(len(x)) as at:
        dividend = k.bind(source.load(k.integer(at))[0].bitcast(U32), 2**32)
        for column, result in enumerate((dividend // size, dividend % size)):
            target.store(k.integer(2 * at + column), [k.integer(result).bitcast(I32)])
    got = launch(device, k, x.view(np.int32), np.zeros((len(x), 2), np.int32), size=divisor)
    assert list(map(tuple, got.view(np.uint32).tolist())) == [
        divmod(number, divisor) for number in x.tolist()
    ]
