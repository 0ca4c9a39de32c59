"""Gradients that go wrong if the backward pass rounds differently from the forward pass."""

import torch
import torch.nn.functional as F
from support.oracle import assert_same

import pumice.eager  # noqa: F401
from pumice.pytorch.dynamo import aot


def gradients(function, *inputs, device="cpu"):
    with torch.enable_grad():
        leaves = [x.detach().to(device).requires_grad_() for x in inputs]
        return [x.cpu() for x in torch.autograd.grad(function(*leaves).square().sum(), leaves)]


def test_the_input_of_a_maximum_is_not_recomputed_to_find_its_place(monkeypatch):
    def model(x, weight):
        y = F.rms_norm(x, (9,), weight)
        return (y - y.sum(-1, keepdim=True)).amax(0)

    def recording(*args, partition=aot.partition, **kwargs):
        graphs.extend(partition(*args, **kwargs))
        return graphs[-2:]

    graphs, inputs = [], (torch.randn(3, 5, 9), torch.randn(9))
    monkeypatch.setattr(aot, "partition", recording)
    assert_same(gradients(torch.compile(model, backend="pumice"), *inputs), gradients(model, *inputs))
    assert not {torch.ops.aten.sub.Tensor, torch.ops.aten.eq.Tensor} <= {
        x.target for x in graphs[1].graph.nodes
    }


def test_attention_with_scores_so_large_that_one_key_wins():
    query, key, value = torch.randn(3, 4, 2, 6, 6).unbind()
    inputs = query * 1e3, key * 1e3, value
    exact = gradients(F.scaled_dot_product_attention, *(x.double() for x in inputs))
    found = gradients(F.scaled_dot_product_attention, *inputs, device="vk")
    assert_same(found, [x.float() for x in exact], rtol=1e-5, atol=1e-5)
