"""PyTorch's tracing changes global state, so compiling in several threads must take turns."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import torch
from support.oracle import assert_same
from torch import nn

import pumice
import pumice.eager


def test_every_way_of_compiling_at_once():
    ways = [
        lambda model, x: pumice.compile(model, (x,))(x),
        lambda model, x: pumice.compile(model, (x,))(x),
        lambda model, x: torch.compile(model, backend="pumice")(x),
        lambda model, x: torch.tanh(
            torch.addmm(*(y.to("vk") for y in (model[0].bias, x, model[0].weight.T)))
        ).cpu(),
    ]
    models = [nn.Sequential(nn.Linear(5, 3 + at), nn.Tanh()) for at in range(len(ways))]
    x, start = torch.randn(2, 5), Barrier(len(ways), timeout=60)

    def run(way, model):
        start.wait()
        with torch.no_grad():
            return way(model, x)

    with ThreadPoolExecutor(len(ways)) as pool:
        results = list(pool.map(run, ways, models, timeout=300))
    assert_same(results, [model(x) for model in models])
