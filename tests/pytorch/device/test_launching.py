"""What operators add to the stream. All tests check that no barrier is missing; these, that none is spare."""

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same

from pumice.vulkan import Barrier


@pytest.fixture
def launched(streamed):
    def launched(work):
        """The labels of what it adds, once its operators have been compiled."""
        work()
        torch.vk.synchronize()
        streamed.clear()
        work()
        torch.vk.synchronize()
        labels = ["barrier" if isinstance(x, Barrier) else x.label for x in streamed]
        return labels[1:] if labels[0] == "barrier" else labels  # the one that begins a command buffer

    return launched


def test_independent_operators_have_no_barrier_between_them(launched):
    a, b = torch.randn(2, 64).to("vk")
    assert launched(lambda: [a.sin(), a * b, b.sum()]) == ["pointwise", "pointwise", "reduce"]
    assert launched(lambda: [a.neg_(), b.neg_()]) == ["pointwise", "pointwise"]


def test_each_kind_of_conflict_has_one(launched):
    x = torch.randn(64).to("vk")
    ordered = ["pointwise", "barrier", "pointwise"]
    assert launched(lambda: x.sin().cos()) == ordered
    assert launched(lambda: [x.sin(), x.neg_()]) == ordered
    assert launched(lambda: [x.zero_(), x[32:].zero_()]) == ordered
    assert launched(lambda: [x.sin().shape, x.cos()]) == ordered  # the second takes the first one's memory


def test_copies_and_fills_are_one_dispatch(launched):
    x, y = (torch.randn(8, 8).to("vk") for _ in range(2))
    for work in (
        lambda: x.fill_(2),
        lambda: x.T.contiguous(),
        lambda: x.copy_(y.T),
        x.half,
        lambda: x[:, :3].fill_(1),
    ):
        assert len(launched(work)) == 1


def test_attention_leaves_heads_ready_to_merge(launched):
    x = torch.randn(2, 9, 3, 16).half().to("vk").transpose(1, 2)
    assert launched(lambda: F.scaled_dot_product_attention(x, x, x).transpose(1, 2).contiguous()) == [
        "attention"
    ]


@pytest.mark.parametrize("reduction", [torch.var_mean, torch.max])
def test_two_results_of_a_reduction_are_one_dispatch(launched, reduction):
    given = (x := torch.randn(19, 44)).to("vk")
    assert launched(lambda: reduction(given, 1)) == ["reduce"]
    assert_same([result.cpu() for result in reduction(given, 1)], list(reduction(x, 1)))


@pytest.mark.parametrize(
    ("side", "labels"), [(1, ["conv"]), (3, ["pointwise", "pointwise", "barrier", "conv"])]
)
def test_a_convolution_repacks_only_what_it_must_and_writes_its_result_itself(launched, side, labels):
    given = [torch.randn(shape).to("vk") for shape in ((2, 8, 5, 8), (16, 8, side, side), (16,))]
    found = launched(lambda: F.conv2d(*given, padding=side // 2))
    assert [label for label in found if label != "update"] == labels  # which carries the checked bounds


def test_a_loop_is_recorded_only_until_it_repeats(streamed):
    there, total = torch.zeros(64).to("vk"), torch.zeros(64)

    def step(x, scale):
        return x.add_((x.cos() + 2) * scale)

    encoded = []
    for scale in 1, 1, 1, 1, 1, 0.5, 1:
        streamed.clear()
        step(there, scale)
        torch.vk.synchronize()
        encoded.append(any(getattr(x, "label", "") == "pointwise" for x in streamed))
        assert_same(there.cpu(), step(total, scale))
    assert encoded[-3:] == [False, True, False]


def test_a_replay_after_its_memory_was_given_back():
    for turn in range(6):
        x = torch.full((1 << 16,), float(turn)).to("vk")
        torch.vk.synchronize()
        y = x.neg()
        torch.vk.synchronize()
        assert y.cpu().unique().tolist() == [-turn]
        del x, y
        torch.vk.empty_cache()
