"""Compiled gradients: what the backward pass keeps, and how it rounds."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, check, relative_error

import pumice.eager  # noqa: F401
from pumice.ir import DType
from pumice.lowering import Lowering
from pumice.program.program import Program
from pumice.pytorch.device import interop, memory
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


def test_small_gradients_survive_half_precision():
    def model(x, weight):
        return (x @ weight).tanh() @ weight * 1e-5

    inputs = torch.randn(4, 8), torch.randn(8, 8)
    found = gradients(torch.compile(model, backend="pumice", options={"precision": "fp16"}), *inputs)
    assert max(map(relative_error, found, gradients(model, *inputs))) < 1e-2


def test_cross_entropy_keeps_only_its_logits_and_their_gradient(monkeypatch):
    def loss(x, weight):
        logits = (x.half() @ weight.half()).float()
        return F.cross_entropy(logits, labels, ignore_index=1)

    def noting(lowering, *rest, load=Lowering.load, **named):
        written = (
            x.type for node in lowering.compute.execute_nodes if not node.verbatim for x in node.writes
        )
        stored.extend(x.dtype for x in written if x.shape == (6, 503))
        return load(lowering, *rest, **named)

    stored, labels, inputs = [], torch.tensor([0, 502, 1, 7, 7, 1]), (torch.randn(6, 8), torch.randn(8, 503))
    monkeypatch.setattr(Lowering, "load", noting)
    found = gradients(torch.compile(loss, backend="pumice"), *inputs)
    assert max(map(relative_error, found, gradients(loss, *inputs))) < 2e-3
    assert stored == [DType.FLOAT16] * 2


def test_a_one_hot_scatter_checks_its_positions():
    def one_hot(positions):
        return torch.zeros(2, 5).scatter(1, positions, -1.0)

    program = check(one_hot, torch.tensor([[4], [0]]))
    for wrong in 5, -1:
        with pytest.raises(IndexError):
            program(torch.tensor([[1], [wrong]]))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_saved_and_permuted_tensors_cross_between_graphs_without_copies(monkeypatch, dynamic):
    def model(x, first, second):
        return F.conv2d(F.conv2d(x, first, padding=1).tanh(), second, stride=2).permute(2, 0, 3, 1)

    def noting(tensor, memory_of=interop.memory_of):
        given.append(tensor.is_contiguous())
        return memory_of(tensor)

    given, compiled = [], torch.compile(model, backend="pumice", dynamic=dynamic)
    monkeypatch.setattr(interop, "memory_of", noting)
    x, weights = (
        torch.randn(3, 7, 6, 4).movedim(-1, 1),
        (torch.randn(8, 4, 3, 3) / 4, torch.randn(4, 8, 1, 1)),
    )
    assert_same(
        gradients(compiled, x, *weights, device="vk"), gradients(model, x, *weights), rtol=1e-4, atol=1e-3
    )
    assert given and all(given)
    with torch.enable_grad():
        leaves = [y.to("vk").requires_grad_() for y in (x.contiguous(), *weights)]
        assert compiled(*leaves).stride() == model(*leaves).stride()


def test_a_later_step_asks_the_device_for_no_memory(monkeypatch):
    compiled = torch.compile(lambda x, weight: (x @ weight).tanh() @ weight, backend="pumice")
    inputs = torch.randn(40, 24), torch.randn(24, 24)
    expected = [gradients(compiled, *inputs, device="vk") for _ in range(2)][-1]
    monkeypatch.setattr(interop.device().local_heap, "allocate", None)
    assert_same(gradients(compiled, *inputs, device="vk"), expected)


def test_a_graph_that_was_compiled_again_keeps_no_activations():
    def held():
        torch.vk.synchronize()
        return interop.device().local_heap.used_bytes - memory.usage.allocated - memory.usage.cached

    compiled = torch.compile(lambda x, flag: ((x @ x.T).tanh() @ x).sum() + len(flag), backend="pumice")
    x = torch.randn(256, 4, device="vk")
    first = compiled(x, "a")
    before = held()
    compiled(x, "bb")
    assert held() - before < 256 * 256 * 4 / 2
    assert_same(compiled(x, "a").cpu(), first.cpu())


def test_later_calls_skip_the_general_checks_unless_a_tensor_lies_otherwise(monkeypatch):
    general, call = [], Program._call
    monkeypatch.setattr(Program, "_call", lambda *given: general.append(1) or call(*given))

    def function(x, a, b):
        return (x.permute(1, 0) + a * 2 + b * 2).sin()  # the last two gradients are one value

    def results(run, device, start):
        x, a, b = (y.to(device)[start:].view(shape).detach().requires_grad_() for y, shape in operands)
        with torch.enable_grad():
            y = run(x, a, b)
        return y, *torch.autograd.grad(y, (x, a, b), torch.ones_like(y))

    compiled, counts, strides = torch.compile(function, backend="pumice", dynamic=False), [], []
    for start in 0, 0, 1, 4:
        operands = [(torch.randn(start + math.prod(shape)), shape) for shape in ((3, 4), (3,), (3,))]
        found = results(compiled, "vk", start)
        for got, want in zip(found, results(function, "cpu", start), strict=True):
            assert_same(got.cpu(), want)
        strides.append([x.stride() for x in found])
        assert len({x.data_ptr() for x in found}) == len(found)
        counts.append(len(general))
        general.clear()
    assert counts == [2, 0, 1, 0]
    assert strides == [strides[0]] * 4 and strides[0][0] == (1, 4)


class Accumulating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.full((3,), 2.0), requires_grad=False)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, accumulates):
        return self.total.add_(x * self.scale) if accumulates else x * self.scale


@torch.enable_grad()
def test_a_parameter_that_is_unfrozen_later_gets_its_gradient():
    compiled = torch.compile(model := Accumulating(), backend="pumice")
    x = torch.arange(3.0, requires_grad=True)
    for is_trained in False, False, True:
        model.scale.requires_grad_(is_trained)
        compiled(x, False).sum().backward()
    assert_same(model.scale.grad, x.detach())


@torch.enable_grad()
def test_a_buffer_that_a_call_gave_a_history_still_passes_gradients_on():
    compiled = torch.compile(Accumulating(), backend="pumice")
    for _ in range(3):
        x = torch.ones(3, requires_grad=True)
        (gradient,) = torch.autograd.grad(compiled(x, True).sum(), x)
        assert gradient.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "write",
    [
        lambda y, views, others: torch._foreach_mul_(views, others),
        lambda y, views, others: torch._foreach_addcmul_(views, others, others, [2.0, 3.0]),
        lambda y, views, others: torch._foreach_lerp_(views, others, 0.3),
        lambda y, views, others: torch._foreach_lerp_(views, others, 0.7),
        lambda y, views, others: torch._foreach_mul_([y], 2),
    ],
)
def test_a_foreach_write_reaches_the_gradients_of_bases_and_views(write):
    def model(x):
        y = x / 4
        write(y, views := [y[:2], y[2:]], [x[:2].sin(), x[2:].cos()])
        return y + 3 * torch.cat(views)

    def results(function):
        with torch.enable_grad():
            y = function(x := torch.arange(1.0, 5).requires_grad_())
            return y.detach(), *torch.autograd.grad(y.sum(), x)

    torch.compiler.reset()
    torch.testing.assert_close(results(torch.compile(model, backend="pumice")), results(model))


def test_the_gradient_of_a_foreach_write_to_views_that_overlap():
    """Eager PyTorch's own is wrong for some of these."""

    def model(x):
        y = x * 1
        torch._foreach_mul_([y[:2], y[1:]], 2)
        return y

    torch.compiler.reset()
    with torch.enable_grad():
        torch.compile(model, backend="pumice")(x := torch.ones(4, requires_grad=True)).sum().backward()
    assert x.grad.tolist() == [2, 4, 2, 2]


@pytest.mark.parametrize(
    "view", [lambda y: y.unfold(1, 3, 1), lambda y: y.as_strided((3, 4), (2, 1)), lambda y: y[:, ::2].t()]
)
def test_the_gradient_of_a_result_whose_elements_overlap_or_have_gaps(view):
    def model(x):
        return view(x * 2)

    def gradient(function):
        with torch.enable_grad():
            y = function(x := torch.ones(4, 6, requires_grad=True))
            return torch.autograd.grad(y, x, torch.arange(1.0 * y.numel()).view(y.shape))

    torch.compiler.reset()
    torch.testing.assert_close(gradient(torch.compile(model, backend="pumice")), gradient(model))


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.filterwarnings("ignore:Pumice runs")
def test_a_view_of_an_input_is_returned_behind_an_effect_token(needs_gradient):
    """Such a token orders the check that a matrix is not singular."""

    def model(x, matrix):
        return torch.linalg.inv(matrix), x[:, x.shape[1] // 2 :]

    torch.compiler.reset()
    compiled, matrix = torch.compile(model, backend="pumice", dynamic=True), torch.eye(3) * 2
    for columns in 11, 6:
        with torch.enable_grad():
            arguments = torch.randn(4, columns), matrix.requires_grad_(needs_gradient)
            torch.testing.assert_close(compiled(*arguments), model(*arguments), check_stride=True)
