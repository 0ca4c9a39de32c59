"""A compiled program reads pinned inputs where they lie."""

import mmap

import numpy as np
import pytest
import torch

import pumice
from pumice.errors import DeviceError
from pumice.runtime import compute_graph
from pumice.vulkan import host_pages

ROWS, ONE = 2100, torch.ones(1024)


@pytest.fixture(scope="module")
def program():
    rows = torch.export.Dim("rows")
    return pumice.compile(torch.add, (torch.ones(2, 1024), ONE), dynamic_shapes=(({0: rows}, None),))


@pytest.fixture
def staged(device, monkeypatch):
    """The sizes of the large arrays that the host has copied."""
    seen, send = [], compute_graph.send

    def noting(array, *rest):
        seen.extend([array.nbytes] * (array.ndim > 1))
        send(array, *rest)

    monkeypatch.setattr(compute_graph, "send", noting)
    return seen


def on_pages(rows=ROWS):
    pages = mmap.mmap(-1, 4096 * rows, access=mmap.ACCESS_COPY)
    return torch.from_numpy(np.frombuffer(pages, np.float32)).view(rows, 1024).normal_()


@pytest.mark.parametrize("is_unified", [False, True])
def test_pinned_tensors_and_earlier_results_need_no_copy_or_import(
    program, staged, device, monkeypatch, is_unified
):
    monkeypatch.setattr(device, "shares_host_memory", is_unified)
    pinned = torch.randn(ROWS, 1024).pin_memory()
    given, borrow, imported = (pinned, pinned[7:700], program(pinned, ONE)), device.host_pages.borrow, []
    monkeypatch.setattr(device.host_pages, "borrow", lambda x: imported.append(x.ndim) or borrow(x))
    for x in given * 2:
        assert torch.equal(program(x.normal_(), ONE), x + 1)
    assert 2 not in imported and (not staged or not device.capabilities.imports_host_memory)


def test_what_another_back_end_has_pinned_is_imported_once_it_comes_again(
    program, staged, device, monkeypatch
):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    program(torch.ones(ROWS, 1024), ONE)
    blocks, imports = len(device._context.blocks), device.capabilities.imports_host_memory
    for _ in range(3):  # one of which is likely to get the address of another
        staged.clear()
        pinned = on_pages()
        for x in pinned, pinned, pinned[7:700], pinned:
            assert torch.equal(program(x.normal_(), ONE), x + 1)
        assert len(staged) == (1 if imports else 4) and len(device._context.blocks) >= blocks + imports
        held = len(device._context.blocks)
        del pinned, x
        assert len(device._context.blocks) == held - imports


def test_anything_else_is_staged(program, staged, monkeypatch):
    def refuse(*_, **__):
        raise DeviceError("these pages cannot be imported")

    pinned = torch.randn(1024, 1024).pin_memory()
    given = [pinned.T, pinned[::2], pinned.view(-1)[1:-1023].view(-1, 1024), on_pages(300)]
    given += [on_pages()] * 2
    assert all(torch.equal(program(x, ONE), x + 1) for x in given)
    monkeypatch.setattr(host_pages, "Block", refuse)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    refused = [on_pages()] * 3
    assert all(torch.equal(program(x, ONE), x + 1) for x in refused)
    assert staged == [x.nbytes for x in (*given, *refused)]


@pytest.mark.parametrize("is_idle", [True, False])
def test_an_input_may_change_once_a_queued_call_returns(program, staged, device, monkeypatch, is_idle):
    pinned, tickets, run = torch.randn(ROWS, 1024).pin_memory(), [], device.run
    want, one = pinned + 1, pumice.tensor(ONE)
    monkeypatch.setattr(device, "is_idle", lambda: is_idle)
    monkeypatch.setattr(device, "run", lambda *given: tickets.append(run(*given)) or tickets[-1])
    result = program(pinned, one)
    assert all(ticket <= device.queue.finished for ticket in tickets)
    pinned.zero_()
    assert bool(staged) != (is_idle and device.capabilities.imports_host_memory)
    assert np.array_equal(result.numpy(), want)
