"""One plan serves many shapes, strides and numbers, and none that it is wrong for."""

import gc
import math
import random
import struct

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import python_without
from support.oracle import assert_same, whole_numbers

from pumice.pytorch.device import operators
from pumice.spirv import Opcode
from pumice.spirv.opcodes import MemoryAccess

aten = torch.ops.aten


def on_vk(item):
    """With the same strides and offset."""
    if not isinstance(item, torch.Tensor):
        return item
    whole = torch.empty(0, dtype=item.dtype).set_(item.untyped_storage()).to("vk")
    return whole.as_strided(item.shape, item.stride(), item.storage_offset())


def agrees(function, *arguments):
    got = function(*map(on_vk, arguments))
    assert_same(got.cpu(), function(*arguments))
    return got


def test_a_repeated_call_makes_no_plan(plans):
    x = torch.randn(4, 8).to("vk")
    calls = [
        x.abs,
        x.isinf,
        x.isfinite,
        lambda: torch.arange(10, device="vk"),
        lambda: torch.eye(4, device="vk"),
    ]
    calls.append(lambda: torch.neg(x, out=x.new_empty(0)))
    for _ in range(2):
        plans.clear()
        for call in calls:
            call()
    assert not plans


@pytest.mark.slow
def test_a_thousand_new_shapes_cost_no_plan_no_pipeline_and_no_memory(device, plans, streamed, monkeypatch):
    def layer(x, weight):
        y = F.layer_norm(F.linear(x, weight) * 0.5 + 1, weight.shape[:1]).softmax(-1)
        return torch.cat([y, y[:, 1:].neg()], 1).mean(1) + torch.arange(len(weight), device=x.device)

    def run(shapes):
        for batch, length, inner, outer in shapes:
            agrees(layer, torch.randn(batch, length, inner), torch.randn(outer, inner))
        torch.vk.synchronize()
        streamed.clear()
        gc.collect()
        return len(plans), device.pipelines.built, len(gc.get_objects()) + gc.get_freeze_count()

    monkeypatch.setattr(operators, "_MOST_BOUND", 16)
    draw = random.Random(0).randint
    shapes = [(draw(2, 5), draw(5, 40), draw(2, 40), draw(2, 40)) for _ in range(1050)]
    *counts, objects = run(shapes[:50])
    *later_counts, later_objects = run(shapes[50:])
    assert counts == later_counts and later_objects - objects < 4000


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (
            lambda x, w: F.group_norm(x, 4, w, w),
            torch.randn(a, 4 * b, c, 3),
            torch.randn(4 * b),
        ),
        lambda a, b, c: (
            lambda x, w: F.conv2d(x, w, padding=1),
            torch.randn(2, b, c, 5),
            torch.randn(a, b, 3, 3),
        ),
        lambda a, b, c: (
            F.scaled_dot_product_attention,
            torch.randn(2, a, b, 8),
            *torch.randn(2, 2, a, c + 20, 8),
        ),
        lambda a, b, c: (lambda x: F.pad(x, (a, 0, 0, c)).tril(b), torch.randn(a, b)),
        lambda a, b, c: (lambda x: x.topk(b)[0], torch.randn(a, b + c)),
        lambda a, b, c: (F.embedding, torch.randint(a, (b,)), torch.randn(a, c)),
        lambda a, b, c: (lambda x, y: x[:, 1 : 1 + b].copy_(y), torch.randn(a, b + c), torch.randn(a, b)),
        lambda a, b, c: (torch.isin, torch.randint(9, (a, b)), torch.randint(9, (c + 20,))),
        lambda a, b, c: (torch.mm, torch.randn(a // 2, b), torch.randn(c, b).T),
        lambda a, b, c: (F.linear, torch.randn(3, a, b), torch.randn(c, b), torch.randn(c)),
    ],
    ids=[
        "group_norm",
        "conv",
        "attention",
        "pad",
        "topk",
        "embedding",
        "slice_assignment",
        "isin",
        "few_rows",
        "linear",
    ],
)
@pytest.mark.slow
def test_other_sizes_of_a_class_make_no_plan(plans, function):
    agrees(*function(5, 9, 13))
    plans.clear()
    for sizes in (9, 5, 9), (13, 17, 5), (17, 13, 17):
        agrees(*function(*sizes))
    assert not plans


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("space", "side", "settings"),
    [
        ((5, 8), 1, {}),
        ((3, 7), 1, {}),
        ((5, 8), 1, {"groups": 2}),
        ((5, 8), 1, {"padding": 1}),
        ((5, 16), 3, {"padding": 1, "stride": 2}),
    ],
)
@pytest.mark.slow
def test_convolutions_in_both_memory_formats(dtype, space, side, settings):
    x = whole_numbers(3, 16, *space, dtype=dtype)
    weight = whole_numbers(40, 16 // settings.get("groups", 1), side, side, dtype=dtype)
    for image in x, x.contiguous(memory_format=torch.channels_last):
        got = F.conv2d(on_vk(image), on_vk(weight), **settings).cpu()
        assert_same(got, F.conv2d(image, weight, **settings), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.int64])
@pytest.mark.parametrize("shape", [(3, 16, 5), (16, 8, 24), (7, 3, 8)])
def test_transposes(dtype, shape):
    x = torch.arange(math.prod(shape)).reshape(shape).to(dtype)
    for order in (0, 2, 1), (2, 1, 0):
        moved = x.permute(order)
        agrees(torch.Tensor.contiguous, moved)
        agrees(torch.maximum, moved.contiguous().flip(0), moved)


def test_a_loop_divides_by_a_size_plus_a_number():
    """Its reciprocal is taken at the kernel's start, so the sum must be known there."""
    x = torch.randn(1, 2, 4, 5)
    assert_same(F.adaptive_avg_pool2d(on_vk(x), 3).cpu(), F.adaptive_avg_pool2d(x, 3))


def test_ranks_that_merge_share_a_plan(plans):
    for shape in (4, 6), (24,), (2, 1, 3, 8), (2, 2, 2, 2, 2):
        agrees(torch.atan2, torch.randn(shape), torch.randn(shape))
        agrees(torch.atan2, *(torch.randn(shape).movedim(0, -1) for _ in range(2)))
    assert len(plans) <= 1


@pytest.mark.slow
def test_sizes_that_do_not_agree_still_raise_after_those_that_did():
    for function, right, wrong in (
        (torch.mm, [(9, 5), (5, 7)], [(9, 5), (7, 7)]),
        (torch.add, [(3, 5), (3, 5)], [(3, 5), (3, 7)]),
        (lambda *parts: torch.cat(parts), [(3, 5), (7, 5)], [(3, 5), (7, 9)]),
        (lambda x, at: x.gather(0, at.long() * 0), [(3, 7), (3, 5)], [(3, 5), (3, 7)]),
        (lambda x: x.topk(5)[0], [(7,)], [(3,)]),
        (lambda x, w: F.conv1d(x, w), [(2, 3, 9), (3, 3, 5)], [(2, 3, 3), (3, 3, 5)]),
    ):
        agrees(function, *map(torch.randn, right))
        with pytest.raises(RuntimeError):
            function(*(torch.randn(shape).to("vk") for shape in wrong))


@st.composite
def views(draw, shape):
    own = [draw(st.sampled_from([size, size, 1])) for size in shape][draw(st.integers(0, 1)) :]
    order, step, start = (
        draw(st.permutations(range(len(own)))),
        draw(st.integers(1, 2)),
        draw(st.integers(0, 1)),
    )
    whole = torch.randn([own[axis] * step + start for axis in order])
    return whole[(slice(start, None, step),) * len(own)].permute(
        [order.index(axis) for axis in range(len(own))]
    )


@pytest.mark.slow
@settings(max_examples=120)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=2, max_size=4))
def test_elementwise_results_are_laid_out_as_on_the_cpu(data, shape):
    a, b = data.draw(views(shape)), data.draw(views(shape))
    got, want = agrees(torch.add, a, b), a + b
    assert all(x == y for x, y, size in zip(got.stride(), want.stride(), want.shape, strict=True) if size > 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8, torch.int64])
@pytest.mark.slow
def test_numbers_are_passed_by_value(plans, dtype):
    def apply(x, n):
        return torch.stack(
            [x * n, torch.add(x, x, alpha=n), n - x, x >= n, x.clamp(max=n), x.masked_fill(x < n, n)]
        )

    x = torch.arange(-6, 6).to(dtype)
    agrees(apply, x, 2)
    plans.clear()
    for number in 0, -3, 5, *([0.1, -1e-3] if dtype.is_floating_point else [torch.iinfo(dtype).max]):
        agrees(apply, x, number)
    assert not plans


@pytest.mark.slow
def test_numbers_that_the_type_cannot_hold_mean_what_they_do_on_the_cpu():
    small, half = torch.arange(-6, 6, dtype=torch.int8), torch.linspace(0, 1, 11).half()
    for function, x in (
        (lambda x: x + 300, small),
        (lambda x: x < 2.5, small),
        (lambda x: x / 4, small),
        (lambda x: x * 1e5 * 1e-5, half / 2),
        (lambda x: x == 0.1, half),
        (lambda x: x[3] * 0.1, half),
        (lambda x: x * torch.tensor(2**40), small.long()),
    ):
        agrees(function, x)
    for refused in (
        lambda x: x.fill_(300),
        lambda x: x.div_(2),
        lambda x: x.add_(0.5),
        lambda x: x.mul_(x.float()),
    ):
        with pytest.raises(RuntimeError):
            refused(small.to("vk"))


def test_the_default_type_is_followed():
    for dtype in torch.float64, torch.float32:
        torch.set_default_dtype(dtype)
        assert (torch.arange(4, device="vk") / 2).dtype is dtype


def opcodes(plan):
    (node,) = plan.graph.nodes
    words, at = struct.unpack(f"<{len(node.kernel.code) // 4}I", node.kernel.code), 5
    while at < len(words):
        yield words[at] & 0xFFFF, words[at + 1 : at + (words[at] >> 16)]
        at += words[at] >> 16


def access_bytes(plan):
    loads = [operands for code, operands in opcodes(plan) if code == Opcode.Load]
    return {operands[4] for operands in loads if operands[3:4] == (MemoryAccess.Aligned,)}


@pytest.mark.slow
def test_kernels_for_any_size_use_wide_accesses_and_matrices(device, plans, restrict):
    restrict(check_bounds=False)
    x = torch.randn(24, 40).half()
    for view in x, x[:, 8:32], x[:, 1:9]:
        agrees(lambda y: operators.Operator(aten.neg.default)(y) if y.is_vk else -y, view)
    assert [access_bytes(plan) == {16} for plan in plans] == [True, True, False]
    operators.Operator(aten.mm.default)(on_vk(x), on_vk(x).T)
    assert access_bytes(plans[-1]) == {16}
    assert any(code == Opcode.CooperativeMatrixMulAddKHR for code, _ in opcodes(plans[-1])) == bool(
        device.capabilities.matrix_shapes
    )


@pytest.mark.slow
def test_a_gpus_size_classes_are_few_and_do_not_depend_on_the_first_call(plans, restrict):
    restrict(software=False, cores=2)
    sizes = [16, 24, 48, 56, 104, 136, 520, 600]

    def kernels(sizes):
        plans.clear()
        matmul, softmax = map(operators.Operator, (aten.mm.default, aten._softmax.default))
        for size in sizes:
            a = torch.randn(size, 16)
            product = matmul(on_vk(a), on_vk(a).T)
            assert_same(product.cpu(), a @ a.T)
            assert_same(softmax(product, 1, False).cpu(), product.cpu().softmax(1))
        return sorted(node.kernel.code for plan in plans for node in plan.graph.nodes)

    rising = kernels(sizes)
    assert 4 <= len(rising) < len(sizes) and rising == kernels(sizes[::-1])


@pytest.mark.slow
def test_a_second_process_takes_its_plans_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE", str(tmp_path))
    code = """
import sys, torch, pumice.eager
def work(x):
    y = torch.nn.functional.layer_norm(x @ x.T * 0.5, [len(x)]).abs()
    y[:, 1:] = y.max(1, keepdim=True)[0]
    return y
x = torch.randn({}, 5)
torch.testing.assert_close(work(x.to("vk")).cpu(), work(x))
print("pumice.pytorch.device.planning" in sys.modules, "torch._dynamo" in sys.modules)
"""
    assert [python_without([], code.format(rows)).stdout for rows in (9, 13)] == [
        "True True\n",
        "False False\n",
    ]
    for entry in (tmp_path / "plans").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert python_without([], code.format(9)).stdout == "True True\n"


@pytest.mark.slow
def test_a_loop_that_walks_backwards_loads_nothing_past_its_end(restrict):
    restrict(check_bounds=False)  # which hides it: lavapipe crashed on the address before the flipped weight
    x, weight = torch.randn(16, 8, 3).half(), torch.randn(3, 8, 1).half().permute(1, 2, 0)
    settings = None, [3], [0], [1], True, [0], 8
    got = operators.Operator(aten.convolution.default)(on_vk(x), on_vk(weight), *settings)
    assert_same(got.cpu(), aten.convolution(x, weight, *settings))
