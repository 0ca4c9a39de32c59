import pytest
import torch
import torch.nn.functional as F
from support.oracle import check, compute_of, kernels, relative_error
from torch import nn

import pumice


def test_a_chain_with_views_and_broadcasts_is_one_kernel():
    def chain(x, y):
        return torch.cat([(x.T * 2 + y).tanh()[1::2].flip(0), F.pad(x.T, (0, 0, 1, 2), value=3)]).exp()

    assert kernels(check(chain, torch.randn(12, 9), torch.randn(12))) == ["pointwise"]


def test_a_very_long_chain_is_cut_up():
    def chain(x):
        for _ in range(300):
            x = x * 0.99 + 0.01
        return x

    assert 1 < len(kernels(check(chain, torch.randn(5)))) < 20


def test_overlapping_views_do_not_multiply_the_work():
    def smooth(x):
        for _ in range(24):
            x = (x[1:] + x[:-1]) / 2
        return x

    program = check(smooth, torch.randn(40))
    assert max(len(node.kernel.code) for node in compute_of(program).execute_nodes) < 50_000


def test_arguments_beyond_the_push_constants_spill():
    program = check(lambda *xs: sum(x * (at + 1) for at, x in enumerate(xs)), *torch.randn(20, 7))
    assert any(node.kernel.overflow for node in compute_of(program).execute_nodes)


def test_a_grid_too_long_for_one_row_is_folded(restrict):
    restrict(max_groups=7)
    check(lambda x: (x + 1, x.sum(1), x @ x.T), torch.randn(151, 67))


def test_threads_take_several_runs_of_a_large_tensor(restrict):
    restrict(software=False, cores=1)
    check(lambda x, y: (x.T + y).relu(), torch.randn(163, 207), torch.randn(163))


def test_an_epilogue_passes_through_views():
    conv, position = nn.Conv2d(4, 16, 4, 4), torch.randn(6, 16)
    program = check(lambda x: conv(x).flatten(2).transpose(1, 2) + position, torch.randn(2, 4, 8, 12))
    assert kernels(program) == ["conv"]


def random_batch_norm(norm):
    for statistic in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        statistic.uniform_(0.5, 2)
    return norm.eval()


def test_batch_norm_is_folded_into_the_weights():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), random_batch_norm(nn.BatchNorm2d(8)), nn.ReLU())
    program = check(model, torch.randn(2, 4, 6, 6))
    assert kernels(program) == ["conv"]
    assert program.report.weight_bytes == 4 * (8 * 4 * 9 + 8)


def test_batch_norm_leaves_a_shared_convolution_alone():
    conv, norm = nn.Conv2d(4, 8, 3), random_batch_norm(nn.BatchNorm2d(8))
    check(lambda x: (norm(y := conv(x)), y, norm(conv(x * 2))), torch.randn(2, 4, 6, 6))


def test_projections_of_one_input_are_one_product():
    layers = [nn.Linear(16, 16), nn.Linear(16, 8, bias=False), nn.Linear(16, 8)]
    program = check(
        lambda x: [layer(x).view(5, -1, 4).transpose(0, 1) for layer in layers], torch.randn(5, 16)
    )
    assert kernels(program) == ["matmul"]


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_tied_weight_is_held_once(precision):
    model = nn.Sequential(nn.Embedding(100, 32), nn.Tanh(), nn.Linear(32, 100, bias=False))
    model[2].weight = model[0].weight
    program = check(model, torch.randint(100, (2, 5)), precision=precision, atol=5e-2 if precision else None)
    assert program.report.weight_bytes == 100 * 32 * (2 if precision else 4)


def test_fp16_keeps_the_range_of_masks_statistics_and_positions():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)

    def model(x, hidden, time):
        h = first(x) * 1000
        h = h * (h * h).mean(-1, keepdim=True).rsqrt() + (time * 1.001).sin()
        return second(((h @ h.mT) + hidden * torch.finfo(torch.float32).min).softmax(-1) @ h)

    args = torch.randn(2, 8, 16), torch.tensor([0.0, 1.0]).view(2, 1, 1), torch.tensor(70_000.0)
    result = pumice.compile(model, args, precision="fp16")(*args)
    assert result.dtype == torch.float32
    assert relative_error(result, model(*args)) < 1e-2


def shuffled(x, rounds):
    for _ in range(rounds):
        x = x.reshape(6, 40).t().reshape(10, 24).t()
    return x.reshape(15, 16)


def test_chains_of_reshapes_and_transposes_keep_their_kernels_small():
    def model(x):
        return shuffled(x, 20), shuffled(x @ x.T @ x, 4) + x, shuffled(x, 6).T @ x, shuffled(x, 5).softmax(-1)

    program = check(model, torch.randn(15, 16))
    assert max(len(node.kernel.code) for node in compute_of(program).execute_nodes) < 300_000


def test_a_wide_stack_is_made_in_parts():
    program = check(lambda x: torch.stack([row * 2 for row in x], -1).sum(-1), torch.randn(70, 3))
    assert kernels(program) == ["pointwise", "pointwise", "reduce"]
