"""Attention's gradients and dropout are fused, and store no scores."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import other_layouts
from support.oracle import assert_same
from torch.nn.attention import SDPBackend, sdpa_kernel


def operands(dtype, queries=37, keys=45, shared=2, widths=(12, 12, 20)):
    shapes = zip((4, shared, shared), (queries, keys, keys), widths, strict=True)
    return [torch.randn(2, length, heads, width).to(dtype).transpose(1, 2) for heads, length, width in shapes]


def with_gradients(function, tensors, device, dtype=None):
    leaves = [x.to(device, dtype).requires_grad_() for x in tensors]
    with torch.enable_grad():
        result = function(*leaves)
        given = torch.linspace(-1, 1, result.numel()).mul(50).sin().view(result.shape).half().to(result)
        return [
            x.detach().cpu().to(tensors[0].dtype)
            for x in (result, *torch.autograd.grad(result, leaves, given))
        ]


def masks():
    visible = torch.rand(2, 1, 37, 45) > 0.4
    visible[1, :, 5] = False
    lowest = torch.zeros(37, 45).masked_fill(~visible[1, 0], torch.finfo(torch.float32).min)
    return {"causal": None, "boolean": visible, "lowest": lowest}


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.float32, "causal"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [
                (torch.float16, "causal"),
                (torch.float16, "boolean"),
                (torch.float32, "lowest"),
                (torch.float64, "boolean"),
            ]
        ),
    ],
)
def test_gradients_with_masks_and_grouped_heads(dtype, kind):
    tensors, mask = operands(dtype), masks()[kind]

    def attend(q, k, v):
        given = None if mask is None else mask.to(q.device)
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=mask is None, enable_gqa=True)

    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(attend, tensors, "cpu", torch.promote_types(dtype, torch.float32))
    assert_same(with_gradients(attend, tensors, "vk"), expected)


@pytest.mark.slow
def test_one_head_of_keys_for_all_queries():
    tensors = operands(torch.float32, 6, 6, shared=1, widths=(8, 8, 8))
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert_same(with_gradients(attend, tensors, "vk"), with_gradients(attend, tensors, "cpu"))
    assert_same(attend(*(x.to("vk") for x in tensors)).cpu(), attend(*tensors))


@pytest.mark.parametrize(("dtype", "compiles"), [(torch.float32, True), (torch.float16, False)])
@pytest.mark.slow
def test_dropout_drops_its_share_and_the_gradients_follow_it(dtype, compiles):
    tensors = operands(dtype, 40, 24, shared=4, widths=(8, 8, 24))

    def attend(*args):
        return F.scaled_dot_product_attention(*args, dropout_p=0.3)

    function, identity = torch.compile(attend) if compiles else attend, torch.eye(24).expand(2, 4, 24, 24)
    torch.manual_seed(1)
    kept = (
        with_gradients(function, [*tensors[:2], torch.empty_like(tensors[2]).copy_(identity)], "vk")[0] != 0
    )
    assert abs(kept.float().mean() - 0.7) < 0.02 and len(kept.flatten(0, 2).unique(dim=0)) > 300
    torch.manual_seed(1)
    got = with_gradients(function, tensors, "vk")
    expected = with_gradients(
        lambda q, k, v: ((q @ k.mT / 8**0.5).softmax(3) * kept / 0.7) @ v, tensors, "cpu", torch.float32
    )
    assert_same(got, expected)
    assert not torch.equal(with_gradients(function, tensors, "vk")[0], got[0])


@pytest.mark.slow
def test_the_cpus_kernels_and_second_derivatives_drop_the_same():
    tensors, seed = operands(torch.float32, 5, 7), torch.tensor([-5, 2**31 - 1], dtype=torch.int32)

    def passes(device):
        args = *(x.to(device) for x in tensors), None, seed.to(device), 0.5, True, 0.4
        result, statistics = torch.ops.pumice.attention(*args)
        return [
            x.cpu()
            for x in (
                result,
                statistics,
                *torch.ops.pumice.attention_backward(result, statistics, *args),
            )
        ]

    def penalty(q, k, v):
        result = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return torch.autograd.grad(result.square().sum(), q, create_graph=True)[0]

    assert_same(passes("vk"), passes("cpu"))
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(penalty, tensors, "cpu")
    assert_same(with_gradients(penalty, tensors, "vk"), expected)


@pytest.mark.parametrize(("dtype", "dropout"), [(torch.float16, 0.0), (torch.float32, 0.1)])
@pytest.mark.slow
def test_memory_is_linear_in_the_length(dtype, dropout):
    tensors = [torch.randn(1, 1, 1024, 4).to(dtype) for _ in "qkv"]
    torch.vk.reset_peak_memory_stats()
    before = torch.vk.memory_allocated()
    with_gradients(
        lambda *x: F.scaled_dot_product_attention(*x, dropout_p=dropout, is_causal=True), tensors, "vk"
    )
    assert torch.vk.max_memory_allocated() - before < 1024 * 1024 / 4


@pytest.mark.slow
def test_passes_in_the_transposed_product(monkeypatch, device):
    other_layouts.pretend(monkeypatch, device, other_layouts.like_rdna3)
    tensors = [x[:1] for x in operands(torch.float16, 19, 21, shared=4, widths=(8, 8, 8))]
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=0.37)
    assert_same(with_gradients(attend, tensors, "vk"), with_gradients(attend, tensors, "cpu", torch.float32))


@torch.enable_grad()
def test_a_query_may_be_written_afterwards_where_pytorch_would_not_fuse():
    def gradient(x):
        query = x.requires_grad_() * 2
        attended = F.scaled_dot_product_attention(query, x, x.mT.contiguous().mT)
        query.zero_()
        return torch.autograd.grad(attended.square().sum(), x)[0].cpu()

    x = torch.randn(1, 2, 3, 4)
    assert_same(gradient(x.to("vk")), gradient(x))


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)])
def test_the_result_lies_as_on_the_cpu(order, learns):
    query = torch.randn(2, 3, 5, 4).permute(order).contiguous().permute([order.index(x) for x in range(4)])
    key = torch.randn(2, 3, 6, 4)
    with torch.set_grad_enabled(learns):
        got, want = (
            F.scaled_dot_product_attention(query.to(device).requires_grad_(learns), *[key.to(device)] * 2)
            for device in ("vk", "cpu")
        )
    assert got.stride() == want.stride()
    assert_same(got.detach().cpu(), want.detach())
