"""PyTorch's own settings for every optimiser, for a few steps against the CPU."""

import copy

import pytest
import torch
from support.oracle import assert_same
from torch.testing._internal.common_optimizers import optim_db

pytestmark = pytest.mark.slow
STEPS = 3


def parameters_after_steps(kind, settings, device):
    torch.manual_seed(0)
    shapes = [(4, 3), (3, 4)] if kind.__name__ == "Muon" else [(4, 3), (3,)]  # which takes only matrices
    parameters = [torch.nn.Parameter(torch.randn(shape).to(device)) for shape in shapes]
    optimizer = kind(parameters, **copy.deepcopy(settings))

    def closure():
        optimizer.zero_grad()
        loss = sum((x.square() + x.sin()).sum() for x in parameters)
        loss.backward()
        return loss

    with torch.enable_grad():
        for _ in range(STEPS):
            optimizer.step(closure)
    return [x.detach().cpu() for x in parameters]


@pytest.mark.parametrize(
    "info", [x for x in optim_db if not x.only_supports_sparse_grads], ids=lambda x: x.name
)
def test_every_optimiser(info):
    kind = info.optim_cls
    # Muon orthogonalises in bfloat16.
    tolerances = {"rtol": 0, "atol": 2e-3} if kind.__name__ == "Muon" else {"rtol": 1e-4, "atol": 1e-5}
    for sample in info.optim_inputs_func(device="cpu"):
        want = parameters_after_steps(kind, sample.kwargs, "cpu")
        forms = [{x: True} for x in info.supported_impls if x != "differentiable"]
        for form in [{"foreach": False}, *forms] if forms else [{}]:
            assert_same(parameters_after_steps(kind, sample.kwargs | form, "vk"), want, **tolerances)
