"""Whom an error from queued work reaches: the thread that queued it, and whoever reads its consequences."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import pumice
import pumice.eager
from pumice.runtime.taint import log_of
from pumice.vulkan import queue, stream

TABLE = torch.arange(10.0).view(5, 2)
GOOD, BAD, WANT = [1, 4], [1, 5], [[2, 3], [8, 9]]


@pytest.fixture(scope="module", params=["pumice.Tensor", "program on vk", "vk", "torch.compile"])
def way(request):
    """`look_up` and `derive` queue work, and `read` waits for it."""
    table = TABLE.to("vk")
    if request.param == "pumice.Tensor":
        program = pumice.compile(lambda ids: TABLE[ids], (torch.tensor(GOOD),))
        return SimpleNamespace(
            look_up=lambda ids: program(pumice.tensor(ids)),
            derive=lambda x: x.clone(),
            read=lambda x: x.numpy().tolist(),
        )
    if request.param == "program on vk":
        function = pumice.compile(lambda ids: TABLE[ids], (torch.tensor(GOOD),))
    elif request.param == "torch.compile":
        function = torch.compile(lambda ids: table[ids], backend="pumice")
    else:
        function = table.__getitem__
    return SimpleNamespace(
        look_up=lambda ids: function(torch.tensor(ids).to("vk")),
        derive=lambda x: (x * 1).T.to(torch.float16).T,
        read=lambda x: x.tolist(),
    )


@pytest.fixture
def other():
    """Runs a function in a second thread, always the same one."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *call: pool.submit(*call).result()


def in_a_thread_that_ends(*call):
    with ThreadPoolExecutor(1, "worker") as pool:
        return pool.submit(*call).result()


def test_an_error_stays_with_its_thread_and_its_results(way, other):
    before, bad, after = (way.look_up(ids) for ids in (GOOD, BAD, GOOD))
    assert other(lambda: way.read(way.look_up(GOOD))) == WANT
    assert other(way.read, before) == other(way.read, after) == WANT
    other(torch.vk.synchronize)
    derived = other(way.derive, bad)
    with pytest.raises(IndexError, match="thread MainThread queued"):
        other(way.read, derived)
    with pytest.raises(IndexError, match=r"index out of range$"):
        way.read(after)
    assert way.read(after) == WANT
    for faulty in bad, derived:
        with pytest.raises(IndexError):
            way.read(faulty)
    assert way.read(bad.copy_(TABLE[GOOD])) == WANT


def test_a_thread_that_has_ended(way):
    bad = in_a_thread_that_ends(way.look_up, BAD)
    assert in_a_thread_that_ends(lambda: way.read(way.look_up(GOOD))) == way.read(way.look_up(GOOD)) == WANT
    with pytest.raises(IndexError, match="thread worker_0 queued"):
        way.read(bad)
    del bad
    assert way.read(way.look_up(GOOD)) == WANT  # in the same memory


def test_a_tensor_that_was_changed_in_place_is_usable_once_the_error_is_known(other):
    x = torch.zeros(5, device="vk")
    x[torch.tensor(BAD, device="vk")] = 1
    with pytest.raises(IndexError):
        other(x[1:].tolist)
    with pytest.raises(IndexError):
        torch.vk.synchronize()
    assert x[1].item() == in_a_thread_that_ends(x[1].item) == 1


class Total(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.total, self.returns = nn.Buffer(torch.zeros(2)), returns

    def forward(self, ids):
        self.total += TABLE[ids].sum(0)
        return self.total * 1 if self.returns else None


@pytest.mark.parametrize("returns", [False, True])
def test_state_that_an_unreported_error_has_changed(other, returns):
    program = pumice.compile(Total(returns), (torch.tensor(GOOD),))
    program(pumice.tensor(BAD))
    with pytest.raises(IndexError, match="thread MainThread queued"):
        other(program, np.array(GOOD))
    program.reset()
    in_a_thread_that_ends(program, np.array(GOOD))
    with pytest.raises(IndexError):
        pumice.tensor([0]).numpy()


def test_the_log_stays_short_without_a_wait(device):
    """It holds only unfinished work: at most the submits in flight and the next, however slow the device."""
    table, ids = TABLE.to("vk"), torch.tensor(GOOD, device="vk")
    most, entries = (queue._MOST_IN_FLIGHT + 1) * stream._ENOUGH_COMMANDS, log_of(device)._entries
    for _ in range(2 * most):
        table[ids]
        assert len(entries) <= most
    assert all(ticket > device.queue.finished for ticket, *_ in entries)
    torch.vk.synchronize()
    assert not entries
