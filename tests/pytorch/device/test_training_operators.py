"""Gradients at sizes that OpInfo's samples do not reach, against the CPU."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same

pytestmark = pytest.mark.slow


def compare(function, *inputs, run=lambda f: f, **tolerances):
    found = []
    for device, wrapped in ("vk", run(function)), ("cpu", function):
        given = [
            x.detach().to(device).requires_grad_(x.is_floating_point() or x.is_complex()) for x in inputs
        ]
        with torch.enable_grad():
            result = wrapped(*given)
        seed = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(result, [x for x in given if x.requires_grad], seed.to(device))
        found.append([x.detach().cpu() for x in (result, *gradients)])
    assert_same(*found, **tolerances)


def test_ctc_with_several_states_for_each_thread_and_new_lengths(plans):
    def loss(times, lengths):
        return lambda x, labels: F.ctc_loss(
            x.log_softmax(2), labels, times, lengths, 4, "none", zero_infinity=True
        )

    x, labels = torch.randn(420, 4, 5, dtype=torch.float64), torch.randint(4, (4, 270))
    compare(loss([420, 3, 0, 50], [270, 9, 0, 0]), x, labels, atol=1e-8, rtol=1e-8)
    made = len(plans)
    compare(loss([419, 300, 7, 60], [270, 100, 1, 20]), x, labels, atol=1e-8, rtol=1e-8)
    assert len(plans) == made


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_many_bags_some_of_them_empty(mode):
    offsets = torch.randint(900, (300,)).sort()[0].index_fill(0, torch.tensor([0]), 0)
    compare(
        lambda table, *x: F.embedding_bag(x[0], table, x[1], mode=mode, padding_idx=3),
        torch.randn(20, 6),
        torch.randint(20, (900,)),
        offsets,
    )


@pytest.mark.parametrize("run", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_a_spectral_loss_after_resampling(run):
    def loss(x, filter):
        grown = F.interpolate(F.pad(x, (1, 1, 0, 0), "replicate"), (6, 12), mode="bicubic")
        return torch.fft.rfft(F.adaptive_avg_pool2d(grown, (4, 10))).conj() * filter.mT

    compare(loss, torch.randn(1, 2, 3, 5), torch.randn(6, 4, dtype=torch.complex64), run=run)


@pytest.mark.parametrize(
    "layout", [lambda a: a, lambda a: a.mT, lambda a: a[:, 1:, 1:]], ids=["rows", "columns", "gaps"]
)
def test_autograd_finds_the_factors_that_it_expects(layout):
    def model(a):
        return (
            layout(a).det() + layout(a).slogdet()[1] + torch.linalg.solve(layout(a), layout(a)[0, 0]).sum(1)
        )

    compare(model, torch.randn(2, 4, 4) + torch.eye(4) * 3)


def test_a_compiled_graph_with_a_factorisation_a_branch_and_a_mask():
    def model(x):
        lower = torch.linalg.cholesky(x @ x.T + torch.eye(4, device=x.device))
        y = torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * y, (lower,))
        return y[x > 0]

    compare(model, torch.randn(4, 4), run=lambda f: torch.compile(f, fullgraph=True))


def test_a_singular_matrix_gives_pytorchs_very_error():
    messages = []
    for device in "cpu", "vk":
        with pytest.raises(torch.linalg.LinAlgError) as caught:
            torch.linalg.inv(torch.stack([torch.eye(3), torch.ones(3, 3)]).to(device))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_conjugated_view_is_not_taken_for_its_memory():
    z = torch.randn(3, 3, dtype=torch.complex64)
    for function in lambda z: z @ z, lambda z: z.conj() @ z, lambda z: z.clone().conj().copy_(z * 2).imag:
        assert_same(function(z.to("vk")).cpu(), function(z))
