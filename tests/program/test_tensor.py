import numpy as np
import pytest
import torch
from support.oracle import check, compute_of
from torch import nn

import pumice
from pumice.ir import DType
from pumice.runtime import compute_graph, recording
from pumice.vulkan import Device, queue

BASE = np.arange(120, dtype=np.float32).reshape(4, 5, 6)
HOST_FORMS = {
    "transposed": BASE.transpose(2, 0, 1),
    "stepped backwards": BASE[::-1, 1:, ::-2],
    "broadcast": np.broadcast_to(BASE[0, 0], (3, 6)),
    "fortran": np.asfortranarray(BASE),
    "big-endian": BASE.astype(">f4"),
    "in pieces": np.arange(600_001, dtype=np.float32),
    "large and transposed": np.arange(600_000, dtype=np.float32).reshape(600, -1).T,
    "rank 0": np.float32(3),
    "empty": BASE[:0],
    "list": [[1, 2], [3, 4]],
    "torch": torch.tensor(BASE).permute(1, 2, 0)[1:, ::2],
}


@pytest.mark.parametrize("form", HOST_FORMS)
def test_round_trip(form):
    expected = np.asarray(HOST_FORMS[form])
    tensor = pumice.tensor(HOST_FORMS[form])
    assert (tensor.shape, tensor.dtype.name, tensor.device) == (
        expected.shape,
        expected.dtype.name,
        pumice.devices()[0],
    )
    np.testing.assert_array_equal(tensor.numpy(), expected)


@pytest.mark.parametrize("source", DType)
def test_copy_converts_and_broadcasts(source):
    data = (np.arange(21).reshape(3, 1, 7) % 5 * 1.5).astype(source.numpy)
    for target in DType:
        result = pumice.tensor(np.ones((2, 3, 4, 7), target.numpy)).copy_(pumice.tensor(data)).numpy()
        np.testing.assert_array_equal(result, np.broadcast_to(data.astype(target.numpy), (2, 3, 4, 7)))


@pytest.mark.parametrize("shape", [(), (16,), (3, 1), (2, 1, 16), (2, 3, 16)])
def test_copy_from_the_host(shape):
    data = np.random.default_rng(0).random(shape)
    result = pumice.tensor(np.zeros((2, 3, 16), np.float32)).copy_(data).numpy()
    np.testing.assert_array_equal(result, np.broadcast_to(data.astype(np.float32), (2, 3, 16)))


def test_clones_and_host_arrays_are_independent():
    array = BASE.copy()
    tensor = pumice.tensor(array)
    array[:] = -1
    clone = tensor.clone()
    tensor.copy_(7.0).numpy()[:] = 0
    np.testing.assert_array_equal(clone.numpy(), BASE)
    assert (tensor.numpy() == 7).all()


def test_bad_sources_are_refused_and_change_nothing():
    tensor = pumice.tensor(BASE)
    for source, message in (
        (np.zeros(5), r"shape \[5\] to \[4, 5, 6\]"),
        (pumice.tensor(np.zeros((2, 4, 5, 6))), "cannot broadcast"),
        (np.zeros(6, np.complex64), "cannot hold complex64"),
        ([[1], [2, 3]], "not an array"),
    ):
        with pytest.raises(pumice.InputError, match=message):
            tensor.copy_(source)
    np.testing.assert_array_equal(tensor.numpy(), BASE)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_programs_chain_on_the_device_without_the_host(monkeypatch, precision):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    program = pumice.compile(layer, (pumice.tensor(x),), precision=precision)
    first = program(pumice.tensor(x))
    first.numpy()
    allocate = Device.allocate
    with monkeypatch.context() as patch:
        patch.setattr(queue.Queue, "wait", lambda *_: pytest.fail("waited"))
        patch.setattr(Device, "allocate", lambda self, size: allocate(self, size))  # takes no `on_host`
        patch.setattr(recording.Recording, "__init__", lambda *_: pytest.fail("recorded again"))
        second = program(first)
        third = program(second)
    assert isinstance(third, pumice.Tensor)
    for got, want in (first, layer(x)), (second, layer(layer(x))), (third, layer(layer(layer(x)))):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=2e-3 if precision else 1e-5)


def test_kernels_use_a_callers_tensors_in_place():
    program = check(torch.add, x := torch.randn(9), x)
    program(pumice.tensor(x), pumice.tensor(x))
    assert len(next(reversed(compute_of(program)._recordings.values())).nodes) == 1


def test_host_and_device_arguments_mix_in_queued_calls():
    program = check(torch.sub, torch.zeros(9), torch.ones(9))
    results = [program(pumice.tensor(torch.zeros(9)), torch.full((9,), float(n))) for n in range(5)]
    assert [result.numpy()[0] for result in results] == [0, -1, -2, -3, -4]


def test_a_bad_index_in_a_queued_call_is_raised_at_the_next_wait():
    program = check(nn.Embedding(5, 4), good := torch.tensor([1, 4]))
    result = program(pumice.tensor([1, 5]))
    with pytest.raises(IndexError):
        result.clone().numpy()
    assert program(pumice.tensor(good)).numpy().shape == (2, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_other_libraries_get_a_copy_on_the_host(dtype):
    on_device = pumice.tensor(expected := torch.arange(6).reshape(2, 3).to(dtype))
    for convert in torch.from_dlpack, torch.as_tensor, torch.tensor:
        torch.testing.assert_close(convert(on_device), expected)
    if dtype is not torch.bfloat16:
        np.testing.assert_array_equal(np.from_dlpack(on_device), expected)
    with pytest.raises(BufferError, match="without a copy"):
        on_device.__dlpack__(copy=False)


@pytest.mark.parametrize("rows", [(600, 600, 600), (600, 300, 600)])
def test_a_large_input_is_staged_while_the_call_before_runs(device, monkeypatch, rows):
    """Unless its size has changed, and with that the places in the staging memory."""
    shapes = {0: torch.export.Dim("rows")}, None, None
    examples = torch.ones(600, 1024), torch.ones(1024), torch.ones(1024)
    program = pumice.compile(lambda x, y, z: x * y + z, examples, dynamic_shapes=shapes)
    z, queue, send, wait = pumice.tensor(examples[2]), device.queue, compute_graph.send, device.queue.wait
    waited, staged, calls = [0], [], []
    monkeypatch.setattr(queue, "make_room", lambda: None)
    monkeypatch.setattr(queue, "wait", lambda ticket: waited.append(ticket) or wait(ticket))
    monkeypatch.setattr(compute_graph, "send", lambda *given: staged.append(max(waited)) or send(*given))
    for at, count in enumerate(rows):
        result = program(np.full((count, 1024), at, np.float32), np.full(1024, at, np.float32), z)
        calls.append((result, queue.submitted))
    (large, small), second_call = staged[-2:], calls[1][1]
    assert small == second_call and large == (second_call - 1 if rows[1] == 600 else second_call)
    assert all((result.numpy() == at * at + 1).all() for at, (result, _) in enumerate(calls))
