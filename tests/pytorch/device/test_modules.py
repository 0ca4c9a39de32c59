"""PyTorch's own samples of every `torch.nn` module, forward and backward."""

import copy
import random
import warnings

import pytest
import torch
from support.oracle import assert_same
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.slow
MOST_SAMPLES = 6
FLOAT = torch.float32


def moved(tree, device):
    def move(x):
        if isinstance(x, torch.nn.utils.rnn.PackedSequence):
            return x._replace(data=move(x.data)).to(device)
        return (
            x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
            if isinstance(x, torch.Tensor)
            else x
        )

    return pytree.tree_map(move, tree, is_leaf=lambda x: isinstance(x, torch.nn.utils.rnn.PackedSequence))


def outcome(module, call, device):
    """Results, gradients and buffers."""
    module, (args, kwargs) = copy.deepcopy(module).to(device), moved((call.args, call.kwargs), device)
    leaves = [
        x
        for x in (*pytree.tree_leaves((args, kwargs)), *module.parameters())
        if getattr(x, "requires_grad", 0)
    ]
    if getattr(module, "inplace", False):
        args = [x.clone() for x in args]
    results = [x for x in pytree.tree_leaves(module(*args, **kwargs)) if x is not None]
    losses = [
        (x * torch.arange(x.numel()).cos().view(x.shape).to(device)).sum() for x in results if x.requires_grad
    ]
    gradients = torch.autograd.grad(losses, leaves, allow_unused=True) if losses and leaves else ()
    return [x.detach().cpu() for x in (*results, *gradients, *module.buffers()) if x is not None]


def without_chance(module):
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        if isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    return module


@pytest.mark.parametrize("entry", module_db, ids=lambda entry: entry.formatted_name)
def test_module(entry):
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some have operators that run on the CPU
        samples = entry.module_inputs_func(
            entry, device="cpu", dtype=FLOAT, requires_grad=True, training=True
        )
        samples = [x for x in samples if x.forward_input is not None]
        for sample in random.Random(entry.name).sample(samples, min(MOST_SAMPLES, len(samples))):
            made, call = sample.constructor_input, sample.forward_input
            module = without_chance(entry.module_cls(*made.args, **made.kwargs).to(FLOAT))
            if entry.is_lazy:
                assert (
                    copy.deepcopy(module).to("vk")(*moved(call.args, "vk")).shape == module(*call.args).shape
                )
            assert_same(outcome(module, call, "vk"), outcome(module, call, "cpu"), rtol=1e-3, atol=1e-4)
