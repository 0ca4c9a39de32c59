from dataclasses import replace

import pytest
import torch
from torch import nn

import pumice
from pumice.ir import Scalar
from pumice.kernels.math import scalar
from pumice.pytorch.translate.registry import TRANSLATIONS, aten


class Stack(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.first, self.loud, self.last = (nn.Linear(16, 16) for _ in range(3))
        self.loud.weight.data *= gain
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        h = self.first(x.mul_(2)) * 100
        h = torch.relu(self.loud(h))
        return self.last(torch.tanh(h / 50) * h + self.calls), torch.rand(2)


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_right_model_matches_and_is_left_alone(precision):
    model, x = Stack(), torch.ones(4, 16)
    found = pumice.verify(model, (x,), precision=precision)
    assert found and found.operator is None and "match" in str(found)
    assert 0 < found.error < found.tolerance == (1e-2 if precision else 1e-4)
    assert (model.calls, x.max()) == (0, 1)


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
def test_the_first_overflow_is_named_even_inside_a_fused_kernel():
    model, x = Stack(gain=1e4), torch.randn(4, 16)
    assert pumice.verify(model, (x,))
    for given in (model, (x,)), (torch.export.export(model, (x.clone(),)),):
        found = pumice.verify(*given, precision="fp16")
        assert (found.matches, found.overflow, found.operator) == (False, True, "aten.linear.default")
        assert found.module == "loud" and found.line.endswith("h = torch.relu(self.loud(h))")
        assert "overflows float16" in str(found) and __file__ in str(found)


def test_an_input_too_large_for_half():
    found = pumice.verify(nn.Linear(8, 8), (torch.full((4, 8), 1e6),), precision="fp16")
    assert found.overflow and "an operand overflows" in found.cause


def test_an_overflow_that_is_forgiven_is_not_blamed():
    a, b, c = (nn.Linear(8, 8) for _ in range(3))

    def model(x):
        return (a(x) * 1e9).amax(0, keepdim=True).sigmoid() + (a(x) * 1e9).sigmoid(), c((b(x) + 9).exp() ** 2)

    found = pumice.verify(model, (torch.randn(4, 8),), precision="fp16")
    assert found.overflow and found.operator == "aten.pow.Tensor_Scalar"


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
def test_a_wrong_kernel_is_found_among_those_fused_with_it(monkeypatch):
    monkeypatch.setitem(scalar._RULES, Scalar.TANH, lambda x: x * 0.5)
    found = pumice.verify(Stack(), (torch.randn(4, 16),))
    assert (found.operator, found.overflow) == ("aten.tanh.default", False)
    assert "torch.tanh" in found.line and "from eager's" in found.cause


def test_wrong_integers(monkeypatch):
    right = TRANSLATIONS[aten.cumsum.default]
    wrong = replace(right, function=lambda *args, **named: right.function(*args, **named) + 1)
    monkeypatch.setitem(TRANSLATIONS, aten.cumsum.default, wrong)
    found = pumice.verify(lambda x: (x * 2).cumsum(0) - 1, (torch.arange(5),))
    assert found.operator == "aten.cumsum.default" and "5 of its 5" in found.cause


def test_state_in_python_is_told_apart_from_a_wrong_operator():
    counter = iter(range(2, 99))
    found = pumice.verify(lambda x: x * next(counter), (torch.ones(3),))
    assert not found and found.operator is None and "torch.export captured" in str(found)


def test_the_tolerance():
    model, x = nn.Linear(64, 64), torch.randn(4, 64)
    assert pumice.verify(model, (x,), precision="fp16", tolerance=1e-6).operator == "aten.linear.default"
    with pytest.raises(pumice.InputError, match="tolerance"):
        pumice.verify(model, (x,), tolerance=-1)
