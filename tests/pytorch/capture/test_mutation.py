import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, compute_of, through_the_cpu
from support.routes import agrees, by_dynamo, by_export
from torch import nn

import pumice


def stateful(forward, **buffers):
    module = type("Stateful", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


def follow(model, calls, **options):
    """Twice through `calls` beside eager, with a reset between."""
    program = pumice.compile(model, calls[0], **options)
    for _ in range(2):
        eager = copy.deepcopy(model)
        for args in calls:
            assert_same(program(*args), eager(*args))
        program.reset()
    return program


def test_a_cache_is_written_in_place_and_reset():
    def forward(self, key, slot):
        self.keys[:, slot] = key
        self.steps += 1
        return (key @ self.keys.mT).softmax(-1) * self.steps

    model = stateful(forward, keys=torch.randn(2, 512, 16), steps=torch.tensor(0))
    program = follow(
        model, [(torch.randn(2, 1, 16), torch.tensor([at])) for at in (0, 511, 0)], fallback=False
    )
    assert program.report.activation_bytes < model.keys.nbytes / 4
    nodes = compute_of(program).recording({}).nodes
    assert not any(node.verbatim for node in nodes if node.kind.name != "STAGING")
    assert model.steps == 0


def test_old_contents_stay_readable_after_the_write():
    def forward(self, x, slot):
        before = self.cache.clone()
        self.cache.index_copy_(0, slot, x)
        return self.cache.sum(0) @ before.T, before

    follow(
        stateful(forward, cache=torch.randn(4, 4)), [(torch.randn(1, 4), torch.tensor([at])) for at in (1, 3)]
    )


def test_buffers_swap():
    def forward(self, x):
        held = self.a.clone()
        self.a.copy_(self.b.T)
        self.b.copy_(held)
        return x + self.a - 2 * self.b

    follow(stateful(forward, a=torch.randn(3, 3), b=torch.randn(3, 3)), [(torch.randn(3),)] * 3)


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
def test_state_across_partitions():
    def forward(self, x):
        late = through_the_cpu(self.total + x).sum() * self.total
        self.total.add_(1)
        self.inverse.copy_(through_the_cpu(1 / (self.inverse + x)))
        return late, self.inverse.clone()

    follow(
        stateful(forward, total=torch.eye(2), inverse=torch.eye(2) * 3),
        [(torch.rand(2, 2),) for _ in range(3)],
    )


def test_batch_norm_in_training_mode_keeps_its_statistics():
    norm = nn.BatchNorm1d(4)
    model = stateful(lambda self, x: (self.norm(x), self.shared(x * 2), self.norm.running_var * 2))
    model.norm = model.shared = norm
    follow(model, [(torch.randn(8, 4),) for _ in range(2)], fallback=False)


@pytest.mark.parametrize("kind", [torch.clone, lambda x: x.numpy().copy(), pumice.tensor])
def test_a_changed_input_is_written_back(kind):
    def model(x, y):
        F.dropout(x, training=False)[0].add_(y)
        return x * 2

    x, y = torch.randn(2, 3), torch.randn(3)
    ours = kind(x)
    result = pumice.compile(model, (x, y))(ours, y.numpy())
    np.testing.assert_allclose(np.asarray(result), model(x, y), rtol=1e-6)
    np.testing.assert_allclose(np.asarray(ours), x, rtol=1e-6)


def test_a_changed_input_may_not_overlap_another():
    program = pumice.compile(lambda x, y: x.add_(1) * y, (torch.ones(4), torch.ones(4)))
    both = torch.ones(6)
    with pytest.raises(pumice.InputError, match=r"argument x: .* must not share memory with y"):
        program(both[:4], both[2:])
    assert both.tolist() == [1] * 6


def test_as_strided_needs_the_examples_layout():
    program = pumice.compile(
        lambda x: x.as_strided((2, 2), (1, 2), 1) + 1, (torch.ones(3, 3),), fallback=False
    )
    x = torch.arange(9.0).view(3, 3)
    assert program(x).tolist() == [[2, 4], [3, 5]]
    with pytest.raises(pumice.InputError, match="contiguous"):
        program(x.T)


def test_a_copy_into_a_buffer_converts_and_broadcasts():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.ones(2, 3, dtype=torch.int8))
            self.register_buffer("row", torch.ones(2, 3))
            self.register_buffer("single", torch.zeros(1))

        def forward(self, x):
            flat = self.row.flatten()
            self.counts.copy_(x * 3)
            self.row[:] = x[0]
            self.single[:] = 5
            return self.counts * 2, flat.sum(), self.single + x

    x = torch.randn(2, 3)
    assert_same(pumice.compile(Model(), (x,), fallback=False)(x), Model()(x))


def test_an_input_may_not_change_its_shape():
    with pytest.raises(pumice.UnsupportedError, match="changes the shape of its input x in place"):
        pumice.compile(lambda x: x.t_().add_(1)[0], (torch.ones(2, 3),))


@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_a_rank_reaches_its_out(route):
    def model(x):
        ranks = torch.zeros(3, dtype=torch.int64)
        torch.linalg.matrix_rank(x, out=ranks[1:])
        return ranks

    agrees(route, False, model, lambda: torch.eye(4).repeat(2, 1, 1))
