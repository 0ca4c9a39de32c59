import random

import pytest
import torch
import torch.nn.functional as F
from support.candidates import each_candidate
from support.oracle import check, kernels
from support.stand_in import nodes_of

import pumice
from pumice.ir import DType, Graph, Value, build, ops
from pumice.kernels.attention.tiled import TiledAttention
from pumice.kernels.registry import supporting
from pumice.spirv import Capabilities, MatrixShape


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


@pytest.mark.parametrize(("queries", "keys", "width"), [(1, 300, 64), (200, 200, 128), (130, 64, 40)])
@pytest.mark.slow
def test_half_attention_is_one_kernel(queries, keys, width):
    q, k, v = tensors(torch.float16, queries, keys, width)
    assert kernels(check(F.scaled_dot_product_attention, q * 3, k, v)) == ["attention"]


def test_keys_and_values_that_lie_transposed():
    q, k, v = tensors(torch.float16, keys=72)
    check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k.mT, v.mT), q, k.mT.contiguous(), v.mT.contiguous()
    )


def test_attention_written_out_is_recognised_and_keeps_its_nan():
    def attend(q, k, v, bias, hidden):
        return ((q @ k.mT / 4 + bias).masked_fill(hidden, -torch.inf)).softmax(-1) @ v

    hidden = torch.rand(40, 70) > 0.8
    hidden[3] = True
    program = check(attend, *tensors(torch.float16), torch.randn(4, 40, 70).half(), hidden, atol=4e-3)
    assert [name for name in kernels(program) if name != "pointwise"] == ["attention"]


@pytest.mark.parametrize("software", [True, False])
@pytest.mark.parametrize(("keys", "width", "value_width"), [(700, 64, 64), (5, 20, 12), (33, 264, 8)])
def test_a_single_query(restrict, dtype, software, keys, width, value_width):
    restrict(software=software)
    visible = torch.rand(2, 4, 1, keys) > 0.3
    visible[1, 2] = False

    def attend(*args):
        return F.scaled_dot_product_attention(*args, enable_gqa=True)

    program = check(attend, *tensors(dtype, 1, keys, width, shared=2, value_width=value_width), visible)
    assert kernels(program) == ["attention"]


def random_score_step(rng, dtype, queries, keys):
    """What a model may do to its scores, as a function of them and of a new argument; and that argument."""
    shape = rng.choice([(queries, keys), (1, keys), (2, 1, 1, keys), (queries, 1)])
    hidden, bias = torch.rand(shape) < rng.choice([0.3, 0.9]), torch.randn(shape).to(dtype)
    lowest = torch.finfo(dtype).min
    number = rng.choice([-torch.inf, lowest, lowest, -1e4, 0.0])
    return rng.choice(
        [
            (lambda scores, mask: scores.masked_fill(mask, number), hidden),
            (lambda scores, mask: torch.where(mask, scores, number), ~hidden),
            (lambda scores, mask: scores + mask, bias),
            (lambda scores, mask: mask + scores, (hidden * lowest).to(dtype)),
            (lambda scores, _: (scores / -2).clamp(min=lowest), hidden),
        ]
    )


@pytest.mark.parametrize(("dtype", "queries"), [(torch.float32, 1), (torch.float16, 20), (torch.float32, 5)])
@pytest.mark.slow
def test_attention_written_out_with_extreme_masks_and_keys(dtype, queries):
    rng, keys = random.Random(queries), 12
    chains = [[random_score_step(rng, dtype, queries, keys) for _ in range(1 + at % 3)] for at in range(6)]
    padding = torch.arange(keys) >= 10

    def attend(q, k, v, masks):
        results = []
        for chain, own in zip(chains, masks, strict=True):
            scores = q @ k.mT / 4
            for (step, _), mask in zip(chain, own, strict=True):
                scores = step(scores, mask)
            results.append(scores.masked_fill(padding, torch.finfo(dtype).min).softmax(-1) @ v)
        return results

    q, k, v = tensors(dtype, queries, keys, heads=2, shared=2)
    k[0, :, 10], k[1, :, 11, 0] = torch.nan, torch.inf  # as in the unwritten part of a cache
    masks = [[mask for _, mask in chain] for chain in chains]
    program = check(attend, q, k, v, masks, atol=8e-3 if dtype is torch.float16 else None)
    assert kernels(program).count("attention") == len(chains)


@pytest.mark.parametrize("subgroups", [True, False])
@pytest.mark.slow
def test_every_config_without_matrices(monkeypatch, restrict, subgroups):
    restrict(matrix_shapes=(), **({} if subgroups else {"subgroup_size": None}))
    dtype, share = (torch.float32, slice(None)) if subgroups else (torch.float16, slice(1, None, 3))
    q, k, v = tensors(dtype, 140, 150, 44, heads=2, shared=1, value_width=136)

    def attend(*args):
        return F.scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True)

    for _ in each_candidate(monkeypatch, TiledAttention, share):
        assert kernels(check(attend, q * 2, k, v)) == ["attention"]


def test_without_matrices_sizes_may_be_dynamic_and_operands_transposed(restrict):
    restrict(matrix_shapes=())

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q.mT, k.mT, v.mT)

    def operands(queries, keys):
        return [x.mT.contiguous() for x in tensors(torch.bfloat16, queries, keys, 10, value_width=7)]

    lengths = [{3: torch.export.Dim.DYNAMIC}] * 3
    program = pumice.compile(attend, tuple(operands(40, 70)), dynamic_shapes=lengths)
    assert kernels(program) == ["attention"]
    for given in operands(2, 3), operands(65, 33):
        torch.testing.assert_close(program(*given), attend(*given), rtol=0, atol=2e-2)


@pytest.mark.parametrize("matrices", [(), (MatrixShape(16, 16, 16),)], ids=["without", "with"])
@pytest.mark.parametrize(("kind", "width"), [(DType.FLOAT16, 64), (DType.FLOAT32, 64), (DType.FLOAT16, 512)])
def test_the_scores_of_a_long_sequence_are_never_stored(matrices, kind, width):
    offers = Capabilities(
        32, matrices, max_threads=1024, shared_bytes=48 << 10, float16=True, many_registers=True
    )
    x = Value(ops.Input("x"), [], kind, (1, 4, 16384, width))
    graph = Graph((x,), (build.attention(x, x, x, None, ops.Attention(1.0, causal=False)),))
    assert max(y.type.numel for node in nodes_of(graph, offers) for y in node.arguments) == x.numel


@pytest.mark.parametrize(("over_a_cache", "expected"), [(True, ["TiledAttention"]), (False, [])])
def test_few_scores_of_heads_too_wide_for_matrices_are_stored_unless_over_a_cache(over_a_cache, expected):
    offers = Capabilities(
        16, (MatrixShape(8, 16, 16),), max_threads=1024, shared_bytes=48 << 10, float16=True
    )
    x = Value(ops.Input("x"), [], DType.FLOAT16, (1, 4, 256, 128))
    op, start = (
        ops.Attention(1.0, causal=True, shifted=over_a_cache),
        Value(ops.Input("start"), [], DType.INT32, ()),
    )
    attention = build.attention(x, x, x, None, op, start if over_a_cache else None)
    assert [type(x).__name__ for x in supporting(attention, offers)[:1]] == expected


@pytest.mark.parametrize("is_hidden", [False, True])
def test_many_keys_of_one_query_are_shared_among_workgroups(restrict, is_hidden):
    restrict(software=False, cores=12)
    query, key, value = (
        torch.randn(1, heads, length, 12) for heads, length in [(4, 1), (2, 1600), (2, 1600)]
    )
    visible = torch.rand(4, 1, 1600) > 0.5
    visible[0], visible[1, :, 3:] = not is_hidden, False
    program = check(
        lambda *given: F.scaled_dot_product_attention(*given, enable_gqa=True), query * 3, key, value, visible
    )
    assert kernels(program) == ["partialattention", "pointwise"]
