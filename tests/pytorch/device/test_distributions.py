"""Each distribution against its own, by Kolmogorov and Smirnov's statistic."""

import math

import pytest
import torch
from scipy import stats

pytestmark = pytest.mark.slow
COUNT = 20_000


def full(*numbers):
    return torch.tensor(numbers, dtype=torch.float32, device="vk")[:, None].expand(-1, COUNT)


def blank(dtype=torch.float32):
    return torch.empty(1, COUNT, dtype=dtype, device="vk")


RATES, SHAPES, TRIALS = (
    (0.01, 0.9, 4.5, 37, 3e6),
    (0.2, 1, 2.5, 1e6),
    ((1, 0.3), (12, 0.9), (1e6, 2e-6), (1e6, 0.5)),
)
CASES = {
    "cauchy": (lambda: blank().cauchy_(1, 2), [stats.cauchy(1, 2)]),
    "log_normal": (lambda: blank().log_normal_(1, 0.5), [stats.lognorm(0.5, scale=math.e)]),
    "geometric": (lambda: blank().geometric_(0.2), [stats.geom(0.2)]),
    "random": (lambda: blank(torch.int64).random_().cpu() / 2**63, [stats.uniform()]),
    "whole_floats": (lambda: blank(torch.float16).random_(), [stats.randint(0, 2049)]),
    "rrelu": (lambda: -torch.rrelu(full(-1), 0.1, 0.3, True), [stats.uniform(0.1, 0.2)]),
    "poisson": (lambda: torch.poisson(full(*RATES)), list(map(stats.poisson, RATES))),
    "gamma": (lambda: torch._standard_gamma(full(*SHAPES)), list(map(stats.gamma, SHAPES))),
    "beta": (lambda: torch.distributions.Beta(full(0.5), full(3)).sample(), [stats.beta(0.5, 3)]),
    "binomial": (
        lambda: torch.binomial(*(full(*x) for x in zip(*TRIALS, strict=True))),
        [stats.binom(int(n), p) for n, p in TRIALS],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_distribution(name):
    draw, expected = CASES[name]
    for found, distribution in zip(draw().cpu().double(), expected, strict=True):
        numbers, counts = found.unique(return_counts=True)
        gaps = counts.cumsum(0).numpy() / COUNT - distribution.cdf(numbers.numpy())
        assert abs(gaps).max() < 2 / math.sqrt(COUNT), distribution.args  # by chance, once in 1,500


def test_parameters_at_their_limits():
    assert torch.poisson(full(0)).eq(0).all()
    assert torch.binomial(full(7, 7, 0), full(0, 1, 0.5)).cpu().T.eq(torch.tensor([0, 7, 0])).all()
    with pytest.raises(RuntimeError):
        torch.poisson(full(-1)).cpu()


def test_permutations_put_each_element_in_each_place_alike():
    drawn = torch.stack([torch.randperm(4, device="vk") for _ in range(600)]).cpu()
    _, counts = drawn.unique(dim=0, return_counts=True)
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 1e-3
    assert torch.randperm(2000, dtype=torch.float16, device="vk").cpu().sort()[0].tolist() == list(
        range(2000)
    )
