"""Wherever PyTorch saves and restores random state, the same numbers must be drawn again."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.language import prompt, small
from support.oracle import assert_same
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

compiled = partial(torch.compile, backend="pumice")


@pytest.fixture(autouse=True)
def with_gradients_and_fallbacks(stays_on_the_gpu):
    warnings.filterwarnings("ignore", '"vk" runs|Pumice runs')
    with torch.enable_grad():
        yield


def noisy(x):
    """Linear in `x`, with draws on the GPU and one that runs on the CPU."""
    coins = torch.randint(1, 4, x.shape, device=x.device)
    return F.dropout(F.dropout(x, 0.25) * torch.rand_like(x), 0.5) * coins


def squared(x):
    return noisy(x) * x


def selectively():
    return checkpointing.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


WAYS = {
    "reentrant": lambda x: checkpoint(squared, x, use_reentrant=True),
    "not reentrant": lambda x: checkpoint(squared, x, use_reentrant=False),
    "by keyword": lambda x: checkpoint(squared, x=x, use_reentrant=False),
    "nested": lambda x: checkpoint(
        lambda x: checkpoint(noisy, x, use_reentrant=False) * x, x, use_reentrant=False
    ),
    "selective": lambda x: checkpoint(squared, x, use_reentrant=False, context_fn=selectively),
    "sequential": lambda x: checkpoint_sequential([noisy, squared, nn.Identity()], 3, x, use_reentrant=False),
    "around compiling": lambda x: checkpoint(compiled(squared), x, use_reentrant=False),
    "reentrant around compiling": lambda x: checkpoint(compiled(squared), x, use_reentrant=True),
}
WAYS |= {f"compiled {name}": compiled(WAYS[name]) for name in ("reentrant", "not reentrant", "selective")}


@pytest.mark.parametrize(
    ("way", "place"), [(x, place) for x in WAYS for place in ("vk", "cpu") if place == "vk" or "compil" in x]
)
def test_checkpointing_replays_the_draws(way, place):
    """Each is `c * x^2` with a random `c`, so at ones its gradient is twice its result."""
    results = []
    for _ in range(2):
        x = torch.ones(200, device=place, requires_grad=True)
        results.append(WAYS[way](x))
        torch.rand(1, device=place)
        before = torch.get_rng_state(), torch.vk.get_rng_state()
        results[-1].sum().backward()
        assert_same(x.grad.cpu(), 2 * results[-1].detach().cpu())
        assert_same((torch.get_rng_state(), torch.vk.get_rng_state()), before)
    assert results[0].any().item() and not torch.equal(*results)


def test_compiled_checkpointing_saves_only_the_mask():
    function = compiled(lambda x: checkpoint(lambda x: F.dropout(x.sin()).cos(), x, use_reentrant=False))
    x, saved = torch.ones(200, device="vk", requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        function(x)
    assert sorted(saved, key=str) == [torch.bool, torch.float32]


def test_a_backward_graph_that_would_draw_again_is_refused():
    with (
        torch._functorch.config.patch(activation_memory_budget=0),
        pytest.raises(Exception, match="draw other numbers"),
    ):
        compiled(squared)(torch.ones(200, device="vk", requires_grad=True))


@pytest.mark.slow
def test_gradient_checkpointing_in_transformers():
    model, ids, gradients = small("gpt2").train().to("vk"), prompt(6).to("vk"), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(ids, use_cache=False).logits.square().sum().backward()
        gradients.append([x.grad.cpu() for x in model.parameters()])
        model.gradient_checkpointing_enable()
    assert_same(*gradients)


def test_forking_and_compiling_leave_the_generator_as_it_was():
    function, x = compiled(noisy), torch.ones(200, device="vk")
    with torch.random.fork_rng():
        first = function(x)
    state = torch.vk.get_rng_state()
    assert torch.equal(function(x), first) and not torch.equal(function(x), first)
    torch.vk.set_rng_state(state)  # which alone decides, also what is drawn on the CPU
    assert torch.equal(function(x), first)


def test_chunks_of_vmap_draw_the_same_if_asked():
    ones = torch.ones(4, 200, device="vk")
    rows = torch.vmap(lambda x: x * torch.rand(200, device="vk"), randomness="same", chunk_size=2)(ones).cpu()
    assert (rows == rows[0]).all() and rows.std() > 0.2


def test_seeding_within_a_compiled_function():
    def function(x):
        before = F.dropout(x)
        torch.vk.manual_seed(5)
        state = torch.vk.get_rng_state()
        seeded = F.dropout(x)
        torch.vk.set_rng_state(state)
        return before, seeded, F.dropout(x)

    function, x = compiled(function), torch.ones(200, device="vk")
    first, second = function(x), function(x)
    assert all(torch.equal(first[1], other) for other in (first[2], *second[1:]))
    assert not torch.equal(first[0], second[0])
