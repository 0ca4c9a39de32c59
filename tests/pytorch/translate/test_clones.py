import numpy as np
import torch
import torch.nn.functional as F
from support.oracle import check, compute_of, kernels
from torch import nn

import pumice


def dispatched(program):
    return [node.kind.name for node in compute_of(program).recording({}).nodes if node.kind.name != "STAGING"]


def test_clones_inside_a_graph_are_dropped():
    def model(x):
        return F.dropout(x.clone().sin().T.contiguous().clone(), training=False).cos().clone()

    program = check(model, torch.randn(3, 4))
    assert (program.report.copies, kernels(program)) == (0, ["pointwise"])


def test_a_returned_clone_of_an_input_stays_but_shares_memory_in_the_plan():
    x = torch.randn(3, 4)
    program = check(lambda x: x.clone()[1:], x)
    assert (program.report.copies, dispatched(program)) == (1, [])
    assert not np.shares_memory(program(x).numpy(), x.numpy())


def test_a_returned_clone_of_a_weight_cannot_change_it():
    layer = nn.Linear(4, 4)
    program = check(lambda x: (layer.weight.clone(), layer(x)), x := torch.randn(2, 4))
    assert program.report.copies == 1
    program(pumice.tensor(x))[0].copy_(0.0)
    torch.testing.assert_close(program(x)[0], layer.weight.detach())


def test_clones_of_a_returned_value_get_memory_of_their_own():
    def model(x):
        h = x.cos()
        return h.clone(), h, h.clone(), h

    program = check(model, x := torch.randn(2, 5))
    assert program.report.copies == 2
    first, original, second, again = program(pumice.tensor(x))
    assert again is original
    first.copy_(1.0)
    original.copy_(2.0)
    np.testing.assert_allclose(second.numpy(), x.cos().numpy(), atol=1e-6)
    assert (first.numpy() == 1).all()


def test_a_clone_outlives_later_temporaries():
    def model(x):
        kept = x.softmax(0).clone()
        for _ in range(4):
            x = (x @ x).softmax(1)
        return x, kept

    check(model, torch.randn(8, 8))
