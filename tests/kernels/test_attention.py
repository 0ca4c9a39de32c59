import pytest
import torch
import torch.nn.functional as F
from support.oracle import check


def tensors(dtype, queries=40, keys=70, width=16, heads=4, shared=4, value_width=None):
    shapes = (heads, queries, width), (shared, keys, width), (shared, keys, value_width or width)
    return [torch.randn(2, *shape).to(dtype) for shape in shapes]


@pytest.fixture(params=[torch.float32, torch.float16])
def dtype(request):
    return request.param


def test_plain_with_odd_sizes(dtype):
    check(F.scaled_dot_product_attention, *tensors(dtype, 33, 45, 20, value_width=12))


def test_causal_with_grouped_heads(dtype):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, scale=0.3)

    check(attend, *tensors(dtype, 70, 70, shared=2))


def test_a_boolean_mask_that_hides_whole_rows(dtype):
    visible = torch.rand(2, 1, 40, 70) > 0.5
    visible[1, :, 5] = False
    visible[0, :, :, :66] = False
    check(F.scaled_dot_product_attention, *tensors(dtype), visible)


def test_an_additive_mask(dtype):
    bias = torch.randn(4, 1, 70).masked_fill(torch.rand(70) > 0.7, torch.finfo(dtype).min).to(dtype)
    check(F.scaled_dot_product_attention, *tensors(dtype), bias)
