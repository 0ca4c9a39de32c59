"""Sparse tensors move with their module, as Whisper's do, and the CPU computes with them."""

import copy

import pytest
import torch
from support.oracle import assert_same


def test_a_sparse_buffer_moves_with_its_module():
    module, dense = torch.nn.Linear(2, 2), torch.randn(3, 4).relu()
    module.register_buffer("heads", dense.to_sparse())
    heads = module.to("vk").half().heads
    assert heads.indices().is_vk and torch.equal(heads.indices().cpu(), dense.nonzero().T)
    assert torch.equal(module.cpu().heads.to_dense(), dense.half())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.to_sparse().to_dense(),
        lambda x: torch.sparse.mm(x.relu().to_sparse(), x.T),
        lambda x: x.to_sparse().mul_(3).add_(x.relu().to_sparse()).to_dense(),
        lambda x: x.clone().add_(x.relu().to_sparse(), alpha=2),
    ],
)
def test_arithmetic(function):
    x = torch.randn(3, 4)
    with pytest.warns(UserWarning, match="on the CPU"):
        got = function(x.to("vk"))
    assert got.is_vk
    assert_same(got.cpu(), function(x))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
@pytest.mark.slow
def test_sparse_gradients(optimizer):
    def trained(table):
        steps = optimizer(table.parameters(), 0.1)
        for ids in [1, 3, 1], [0, 3]:
            with torch.enable_grad():
                table(torch.tensor(ids, device=table.weight.device)).square().sum().backward()
            steps.step()
        return table.weight.cpu()

    table = torch.nn.Embedding(5, 4, sparse=True)
    with pytest.warns(UserWarning, match="on the CPU"):
        got = trained(copy.deepcopy(table).to("vk"))
    assert_same(got, trained(table))
