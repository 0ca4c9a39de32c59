"""Work whose loops would turn more often than lavapipe 22 lets them."""

import torch
import torch.nn.functional as F
from support.oracle import assert_same, check
from torch.export import Dim


def integers(*shape):
    """Their sums are exact in any order, and grow with every term."""
    return torch.randint(1, 3, shape).float()


def test_windows():
    def slide(image, signal, taps):
        return F.avg_pool2d(image, 270, 1, divisor_override=1), F.conv1d(signal, taps)

    check(slide, integers(1, 271, 270), integers(1, 1, 70_003), integers(1, 1, 70_001), rtol=0, atol=0)


def test_products():
    weight, inner = integers(2, 70_001), 2**20 + 1
    check(lambda x: F.linear(x, weight), integers(1, 70_001), rtol=0, atol=0)
    check(torch.bmm, integers(1, 2, inner), integers(1, inner, 2), rtol=0, atol=0)


def test_sizes_that_grow_after_compiling():
    def model(x, y):
        return x.sum(0), x.cumsum(0), x.T @ y, x[:, 0] @ y[:, 0], x.log_softmax(0).amax(0)

    length = {0: Dim("length")}
    program = check(model, integers(4, 2), integers(4, 3), dynamic_shapes=(length, length))
    x, y = integers(1_100_001, 2), integers(1_100_001, 3)
    assert_same(program(x, y), model(x, y), rtol=0, atol=0.01)


def test_attention_to_keys_that_grow():
    def inputs(keys):
        ramp = torch.linspace(0, 1, keys)[:, None]
        return torch.randn(1, 1, 1, 2), torch.randn(1, 1, keys, 2), torch.rand(1, 1, keys, 2) + ramp

    keys, many = {2: Dim("keys")}, inputs(2_500_000)
    program = check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v), *inputs(5), dynamic_shapes=(None, keys, keys)
    )
    want = F.scaled_dot_product_attention(*(x.double() for x in many)).float()
    assert_same(program(*many), want, rtol=0, atol=5e-3)


def test_every_template_on_a_small_budget(restrict):
    restrict(loop_iterations=31, cores=1, matrix_shapes=())

    def model(rows, image, weight):
        by_rows = rows.cumsum(1), rows.T.flatten().softmax(0), rows.sum(0), rows[:9] @ rows[:5].T
        return (
            by_rows,
            F.conv2d(image, weight),
            F.max_pool2d(image, 5),
            F.conv2d(image, weight[:, :1], groups=8),
        )

    check(model, integers(301, 35), integers(1, 8, 6, 7), integers(8, 8, 5, 5))


def test_pieces_of_dynamic_sizes_at_their_edges(restrict):
    restrict(loop_iterations=63)

    def model(x, y):
        return x.long().sum(1), x.cummax(1), x.half() @ y.half(), x.argmin(1), x.T.var(0)

    rows, length = Dim("rows"), Dim("length")
    shapes = {0: rows, 1: length}, {0: length}
    program = check(model, integers(3, 5), integers(5, 4), dynamic_shapes=shapes)
    for length in 2, 7, 8, 9, 16, 17, 100:
        x, y = integers(4, length), integers(length, 4)
        assert_same(program(x, y), model(x, y))
