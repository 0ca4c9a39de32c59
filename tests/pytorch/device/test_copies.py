import itertools
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import assert_same

DIRECTIONS = [("cpu", "vk"), ("vk", "vk"), ("vk", "cpu")]
VIEWS = {
    "whole": lambda x: x[:24].view(4, 6),
    "odd start": lambda x: x[3:27].view(4, 6),
    "transposed": lambda x: x[8:32].view(6, 4).T,
    "gaps": lambda x: x.view(8, 12)[1::2, 1::2],
}


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
@pytest.mark.parametrize(
    "types", [(torch.float32,) * 2, (torch.float64, torch.int8), (torch.int64, torch.half)], ids=str
)
def test_any_strides_types_and_broadcasting(source, target, types):
    data = (torch.randn(96) * 20).to(types[0])
    reads = [*VIEWS.values(), lambda x: x[5:11], lambda x: x[7], lambda x: x[:4, None].expand(4, 6)]
    for read, write in zip(reads * 2, itertools.cycle(VIEWS.values())):
        expected = torch.ones(96, dtype=types[1])
        whole = expected.to(target, copy=True)
        view = write(whole)
        assert view.copy_(read(data.to(source))) is view
        write(expected).copy_(read(data))
        assert torch.equal(whole.cpu(), expected)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.uint16, torch.float8_e4m3fn]
)
def test_every_type_makes_the_round_trip(dtype):
    x = (torch.rand(5, 7) * 9).to(dtype)
    assert str(x.to("vk").cpu()) == str(x)
    with (
        nullcontext()
        if dtype in (torch.bool, torch.bfloat16, torch.complex64)
        else pytest.warns(match="copy_.* on the CPU")
    ):
        assert str(x.to("vk").T[1:].clone().cpu()) == str(x.T[1:])


def test_conjugated_and_negated_views():
    x, views = torch.randn(5, dtype=torch.complex64), (lambda x: x.conj(), lambda x: x.conj().imag)
    got = [[view(x).to("vk").cpu(), view(x.to("vk")).cpu(), view(x.to("vk")).clone().cpu()] for view in views]
    assert_same(got, [[view(x)] * 3 for view in views])


def test_large_copies_and_layouts():
    x = torch.randn(2, 3, 400, 500).contiguous(memory_format=torch.channels_last)
    sent, expected = x.to("vk", non_blocking=True), x.clone()
    x.zero_()
    back = sent.to("cpu", non_blocking=True)
    assert torch.equal(back, expected) and back.stride() == sent.stride() == expected.stride()
    assert back.resize_(2 * back.numel()).numel() == 2 * expected.numel()


@pytest.mark.parametrize("device", ["cpu", "vk"])
def test_overlapping_writes_and_wrong_shapes_raise_as_on_the_cpu(device):
    x = torch.arange(8.0).to(device)
    for source in torch.ones(3), torch.ones(3).to(device):
        with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
            x[:1].expand(3).copy_(source)
        with pytest.raises(RuntimeError, match="must match"):
            x.copy_(source)
    for write in x[1:].copy_, x[1:].add_:
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            write(x[:-1])
    x[:1].expand(3).fill_(5)
    assert x[::2].copy_(x[1::2]).tolist() == [1, 3, 5, 7]


def test_only_a_copy_to_the_host_waits(waits):
    x = torch.randn(600, 600).to("vk")
    y = (x[:9] * torch.tensor(2.0) + torch.ones(600, device="vk")).half()
    y[0] = torch.zeros(600)
    assert not waits
    assert y[0, 0].item() == 0 and len(waits) == 1


VIEWING = [
    lambda x: x.transpose(0, -1),
    lambda x: x[1:] if len(x) > 1 else x,
    lambda x: x[..., ::2],
    lambda x: x.unsqueeze(0),
    lambda x: x[-1] if x.dim() > 1 else x,
    lambda x: x.reshape(-1),
    lambda x: x.clone(),
    lambda x: x.contiguous(),
    lambda x: x.double().float(),
]
WRITING = [
    lambda x, _: x.mul_(-2),
    lambda x, _: x.fill_(1.5),
    lambda x, other: x.add_(other.sum()),
    lambda x, other: x.copy_(other.flatten()[0].clone()),
    lambda x, _: x.copy_(x.flip(0)),
    lambda x, _: x.copy_(torch.arange(x.shape[-1])),
    lambda x, _: x.masked_fill_(x > 3, 0),
    lambda x, _: x.cumsum_(0),
    lambda x, _: x.index_put_((torch.tensor([0]),), x[-1] + 1),
    lambda x, _: torch.neg(x, out=x),
]
STEPS = st.tuples(st.integers(0, len(VIEWING) + len(WRITING) - 1), st.integers(0, 9), st.integers(0, 9))


@settings(max_examples=60)
@given(st.lists(STEPS, min_size=3, max_size=9))
def test_sequences_of_views_copies_and_writes(steps):
    results = []
    for device in "cpu", "vk":
        tensors = [(torch.arange(24.0).view(2, 3, 4) % 7).to(device)]
        for action, first, second in steps:
            x, other = tensors[-1 - first % len(tensors)], tensors[second % len(tensors)]
            if action < len(VIEWING):
                tensors.append(VIEWING[action](x))
            else:
                WRITING[action - len(VIEWING)](x, other)
        results.append([x.cpu() for x in tensors])
    assert_same(*results)


def test_a_copy_keeps_every_stride():
    x = torch.randn(2, 3, 1, 1).as_strided((2, 3, 1, 1), (3, 1, 3, 3))
    assert x.to("vk").clone().stride() == x.to("vk").half().stride() == x.stride()
