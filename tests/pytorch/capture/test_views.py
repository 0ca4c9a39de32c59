"""Writes through views, and results that are views, by every way into Pumice."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, check

import pumice
import pumice.eager


def by_torch_compile(model, *_, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="pumice", options={"fallback": False}, **options)


ROUTES = {
    "compile": lambda model, *args: pumice.compile(model, args, fallback=False),
    "torch.compile": by_torch_compile,
}


@pytest.mark.parametrize("route", ROUTES)
def test_writes_through_unfold_expand_and_a_transpose(route):
    def model(x, rows):
        x.unfold(0, 2, 2).neg_()
        wide, tall = x * torch.inf, (x + 1).T
        windows = x.T.unfold(1, 2, 3)[1:].flatten(0, 0)
        windows.add_(windows.flip(0))
        wide.expand(3, *x.shape)[1, 0].fill_(7)
        return wide, windows * 2, tall.index_fill_(1, rows, 4)

    x, rows = torch.randn(5, 3), torch.tensor([0, -1])
    ours = x.clone()
    assert_same([ROUTES[route](model, x, rows)(ours, rows), ours], [model(x, rows), x])


def test_gradients_of_a_write_through_unfold():
    def model(x):
        doubled = x * 2
        doubled.unfold(0, 2, 3).mul_(x[:2])
        return doubled.square().sum()

    x = torch.randn(7, requires_grad=True)
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(run(x), x) for run in (by_torch_compile(model), model)))


@pytest.mark.parametrize("device", ["cpu", "vk"])
def test_results_share_memory_across_a_graph_break(device):
    def model(x):
        made = x + 1
        row, turned, own = made[1], made.T, x.T
        torch._dynamo.graph_break()
        row.mul_(3)
        own[0] = 9
        return made, turned * 2, own.detach(), own

    x = torch.randn(3, 4)
    ours = x.to(device, copy=True)
    assert_same([y.cpu() for y in (*by_torch_compile(model)(ours), ours)], [*model(x), x])


def test_a_returned_view_of_an_input_with_dynamic_sizes_and_an_offset():
    def model(x):
        return x.unflatten(0, (2, -1)), x[:, x.shape[1] // 2 :], x.sum()

    compiled = by_torch_compile(model, dynamic=True)
    for length in 5, 8:
        x = torch.randn(3, length, 2)[1:]
        assert_same(compiled(x), model(x))


def test_a_returned_view_of_a_changed_input_with_dynamic_sizes():
    def model(x):
        return x.mul_(2)[1:, 1]

    compiled = by_torch_compile(model, dynamic=True)
    for length, start, step in (5, 0, 1), (7, 1, 1), (6, 2, 2):
        ours = (x := torch.randn(length, 6)).clone()
        assert_same([compiled(ours[start:, ::step]), ours], [model(x[start:, ::step]), x])


def test_an_input_may_change_between_the_forward_and_the_backward_pass():
    def model(x, counts):
        result = x / (counts.abs() + 1)
        counts += 1
        return result, x.T

    x, counts = torch.randn(2, 3, requires_grad=True), torch.ones(3)
    with torch.enable_grad():
        result, _ = by_torch_compile(model)(x, counts)
        counts += 1
        assert_same(torch.autograd.grad(result.sum(), x)[0], torch.full((2, 3), 0.5))


def test_batch_norm_on_the_device_lays_its_result_out_as_the_cpu_does():
    for x in torch.randn(3, 2, 8).permute(2, 1, 0), torch.randn(2, 3, 3, 4).permute(0, 3, 1, 2):
        got, want = (F.batch_norm(y, None, None, training=True) for y in (x.to("vk"), x))
        assert_same([got.cpu(), got.stride()], [want, want.stride()])


def test_equal_results_on_the_device_each_own_their_memory():
    x = torch.randn(512)
    program = pumice.compile(lambda x: (x * 2, x * 2, x * 2), (x,))
    torch.zeros(512, device="vk")  # so that blocks of this size are reused
    first = program(x.to("vk"))[0]
    others = [torch.full((512,), 7.0, device="vk") for _ in range(4)]
    assert_same([first.cpu(), others[0].sum().cpu()], [x * 2, torch.tensor(7.0 * 512)])


def test_a_gradient_that_torch_compile_would_lose_is_refused():
    x, weight = torch.randn(2, 3, requires_grad=True).unbind()
    with torch.enable_grad(), pytest.raises(Exception, match="written in place to a detached input"):
        by_torch_compile(lambda x, y: x.detach().add_(y))(x.requires_grad_(), weight.requires_grad_())


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_the_elements_that_the_cpu_does(mode):
    def resize(x):
        image = x.expand(1, 4, 2, -1)
        by_size = [F.interpolate(y, (*y.shape[2:-1], 41), mode=mode) for y in (x[None, None], image)]
        return *by_size, F.interpolate(image.contiguous(), (130, 47), mode=mode)

    def rescale(image):
        return [F.interpolate(image, scale_factor=(1, by), mode=mode) for by in (1.05, 2.03, 0.7)]

    check(rescale, torch.randn(1, 1, 2, 10), rtol=0, atol=0)
    compiled = by_torch_compile(resize)
    for length in 2, 10, 14, 2:  # the later ones are dynamic
        x = torch.arange(float(length))
        assert_same(compiled(x), resize(x), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_keeps_a_nan_to_its_neighbourhood(mode):
    def resize(x):
        ways = {"size": (7, 40)}, {"size": (5, 9), "align_corners": True}, {"scale_factor": (0.5, 0.25)}
        return [F.interpolate(x, mode=mode, antialias=True, **way) for way in ways]

    x = torch.randn(1, 2, 23, 31)
    x[0, 0, 4, 20] = torch.nan
    check(resize, x)


def test_returned_views_of_a_changed_matmul_with_dynamic_sizes():
    def model(x, weight):
        y = x @ weight  # PyTorch shapes it with `_unsafe_view`
        column = y[1::3, -1]
        y.mul_(2)
        return column, y

    compiled, weight = by_torch_compile(model), torch.randn(5, requires_grad=True)
    for rows in 13, 2, 16:
        x = torch.randn(rows, 6, 5)
        with torch.enable_grad():
            assert_same(compiled(x, weight), model(x, weight))
