import gc
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import check, compute_of
from torch import nn

import pumice
from pumice.ir import DType, TensorType
from pumice.ir.weight import LazyWeight
from pumice.runtime import ExecuteNode, GraphValue, Role
from pumice.runtime.memory_plan import plan_memory
from pumice.spirv import Binary
from pumice.vulkan.commands import Recorder


def node(*arguments, verbatim=False):
    """Reads all but its last argument, which it writes."""
    last = len(arguments) - 1
    return ExecuteNode(
        Binary("", b"", None, (), (), frozenset(range(last)), frozenset([last])),
        arguments,
        1,
        verbatim=verbatim,
    )


def values(count):
    return [GraphValue(TensorType(DType.UINT8, (1,)), Role.ACTIVATION) for _ in range(count)]


@given(
    st.lists(
        st.tuples(st.integers(1, 3000), st.lists(st.integers(0, 99), max_size=3)), min_size=2, max_size=25
    )
)
def test_values_that_live_together_do_not_overlap(steps):
    made = values(len(steps))
    reads = [{source % at for source in sources if at} for at, (_, sources) in enumerate(steps)]
    nodes = [node(*(made[source] for source in reads[at]), made[at]) for at in range(len(steps))]
    offsets = plan_memory(
        nodes, {value: size for value, (size, _) in zip(made, steps, strict=True)}, (), ()
    ).offsets
    for early, late in combinations(range(len(steps)), 2):
        if any(early in sources for sources in reads[late:]):
            a, b = offsets[made[early]], offsets[made[late]]
            assert a + steps[early][0] <= b or b + steps[late][0] <= a


def test_a_copy_shares_memory_unless_either_side_is_written_later():
    source, copy, other = made = values(3)
    sizes, start = dict.fromkeys(made, 16), [node(source), node(source, copy, verbatim=True)]
    shared = plan_memory([*start, node(source, copy, other)], sizes, (), ())
    assert (shared.owners[copy], len(shared.nodes)) == (source, 2)
    for written in source, copy:
        apart = plan_memory([*start, node(written), node(source, copy, other)], sizes, (), ())
        assert (apart.owners[copy], len(apart.nodes)) == (copy, 4)


def test_a_deep_model_needs_the_memory_of_a_shallow_one():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
    assert check(model, torch.randn(32, 64)).report.activation_bytes == 2 * 32 * 64 * 4


def test_calls_replay_without_recording(monkeypatch):
    x = torch.randn(4, 8)
    program = check(nn.Linear(8, 8), x)
    monkeypatch.setattr(Recorder, "record", lambda *_, **__: pytest.fail("recorded again"))
    assert torch.equal(program(x), program(x))


def test_large_inputs_and_outputs_go_by_copy_commands():
    check(lambda x, y: (x * 2, x.T + 1, y, y.clone()), torch.randn(600, 601), torch.randn(300_000))


def test_the_host_copy_of_a_weight_is_let_go():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    program, before = check(layer, x), layer(x)
    layer.weight.zero_()
    torch.testing.assert_close(program(x), before)
    assert all(isinstance(node.weight.elements, LazyWeight) for node in compute_of(program).prepack_nodes)


def test_memory_returns_when_programs_and_tensors_go(device):
    def used():
        device.queue.drain()
        gc.collect()
        return device.local_heap.used_bytes

    before = used()
    program = pumice.compile(nn.Linear(64, 64), (torch.randn(64, 64),))
    x = pumice.tensor(np.ones((64, 64), np.float32))
    for _ in range(100):
        x = program(x)
    assert before < used() < before + 200_000
    del program, x
    assert used() <= before


def test_too_large_an_allocation_is_refused(device):
    with pytest.raises(pumice.OutOfMemoryError, match="bytes"):
        device.allocate(1 << 50)


def test_a_program_reserves_little_more_than_it_needs(device):
    gc.collect()
    device.release_spare_memory()
    before = device.local_heap.reserved_bytes
    model = nn.Sequential(*(nn.Conv2d(n, n + 64, 3, padding=1) for n in range(256, 640, 64)))
    report = pumice.compile(model, (torch.randn(1, 256, 4, 4),)).report
    assert report.weight_bytes == 4 * sum(p.numel() for p in model.parameters())
    assert device.local_heap.reserved_bytes - before <= 1.1 * report.weight_bytes


def test_queued_calls_reuse_the_memory_of_dropped_results():
    program, x = check(torch.neg, torch.ones(1000)), pumice.tensor(torch.ones(1000))
    assert len({program(x)._memory.address for _ in range(8)}) == 1


def test_a_large_clone_goes_by_kernel():
    array = np.arange(9 << 20, dtype=np.float32)
    np.testing.assert_array_equal(pumice.tensor(array).clone().numpy(), array)


def test_a_large_input_on_the_device_may_come_back_to_the_host():
    x = torch.randn(1 << 19)
    compute = compute_of(pumice.compile(lambda x: x.view(2, -1), (x,)))
    (result,) = compute.execute([pumice.tensor(x)._memory], {}, [False], waits=True)
    assert torch.equal(torch.from_numpy(result), x.view(2, -1))
