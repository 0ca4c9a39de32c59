"""Kernels with several results, small work that shares a dispatch, and results written in place."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, check, compute_of, kernels
from torch import nn

import pumice


def adam(weight, grad, mean, square, step=3):
    mean, square = mean.lerp(grad, 0.1), square * 0.999 + 0.001 * grad * grad
    corrected = square.sqrt() / (1 - 0.999**step) ** 0.5 + 1e-8
    return weight - 0.01 / (1 - 0.9**step) * mean / corrected, mean, square


class Adam(nn.Module):
    def __init__(self, *shapes):
        super().__init__()
        for number, shape in enumerate(shapes):
            for name in "weight", "mean", "square":
                self.register_buffer(f"{name}{number}", torch.rand(shape))

    def forward(self, *grads):
        for number, grad in enumerate(grads):
            weight, mean, square = (getattr(self, f"{x}{number}") for x in ("weight", "mean", "square"))
            for state, new in zip((weight, mean, square), adam(weight, grad, mean, square), strict=True):
                state.copy_(new)


def dispatched(program):
    """What a call dispatches when the caller's tensors are on the device."""
    compute = compute_of(program)
    return compute.recording({}, [*compute.inputs, *compute.outputs]).nodes


def assert_same_states(program, model):
    states = {weight.name: torch.tensor(now.array) for weight, now in program._executable.snapshot().items()}
    assert_same([states[name] for name, _ in model.named_buffers()], list(model.buffers()))


@pytest.mark.parametrize("shape", [(7,), (300, 257), (512, 256)])
@pytest.mark.parametrize("software", [True, False])
def test_adam_updates_its_state_in_place_in_one_dispatch(restrict, shape, software):
    restrict(software=software, cores=1)
    model = Adam(shape)
    program = pumice.compile(model, (torch.randn(shape),), fallback=False)
    for grad in torch.randn(3, *shape):
        program(grad), model(grad)
    assert_same_states(program, model)
    (node,) = dispatched(program)
    assert (len(node.reads), len(node.writes), len(node.overwrites)) == (4, 3, 3)


def test_adam_with_a_step_that_is_a_tensor_is_one_dispatch():
    def update(step, *rest):
        return *adam(*rest, step=step + 1), step + 1

    assert len(dispatched(check(update, torch.tensor(4.0), *torch.rand(4, 300, 257)))) == 1


def test_small_parameters_share_a_dispatch():
    model, grads = Adam((5,), (33, 20)), (torch.randn(5), torch.randn(33, 20))
    program = pumice.compile(model, grads, fallback=False)
    program(*grads), model(*grads)
    assert_same_states(program, model)
    assert len(dispatched(program)) == 1


REDUCTIONS = {
    "var_mean": lambda x, dim: torch.var_mean(x, dim),
    "std_mean": lambda x, dim: torch.std_mean(x, dim, keepdim=True),
    "max": lambda x, dim: x.max(dim),
    "min": lambda x, dim: x.min(dim, keepdim=True),
    "aminmax": lambda x, dim: x.aminmax(dim=dim),
    "siblings": lambda x, dim: (x.sum(dim) / 3, (x > 0).any(dim), x.amax(dim)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("shape", "dim"), [((37, 200), 1), ((37, 24), 0), ((3, 9000), 1), ((50,), 0)])
def test_reductions_of_the_same_rows_are_one_kernel(name, shape, dim):
    x = torch.randn(shape).round(decimals=1)  # with ties
    (node,) = dispatched(check(lambda x: tuple(REDUCTIONS[name](x, dim)), x, atol=1e-3))
    assert len(node.reads) == 1 < len(node.writes)


@pytest.mark.parametrize("name", ["var_mean", "max", "min"])
@pytest.mark.parametrize(("shape", "dim"), [((6, 70_001), 1), ((40_960, 6), 0)])
def test_long_rows_are_read_once_too(name, shape, dim):
    x = torch.randn(shape).round(decimals=1)
    rows = x.movedim(dim, 1)
    rows[0] += 1000
    rows[1, -1] = 9
    if name != "var_mean":  # where PyTorch's mean of infinities depends on their order
        rows[2], rows[3] = -torch.inf, torch.inf
    rows[4, [5000, 30_000]] = torch.nan
    nodes = dispatched(check(lambda x: tuple(REDUCTIONS[name](x, dim)), x))
    assert [sum(source.type.numel >= x.numel() for source in node.reads) for node in nodes] == [1, 0]


@pytest.mark.slow
def test_long_rows_in_a_saved_program_with_a_dynamic_batch():
    def model(x):
        return (
            *torch.var_mean(x, (1, 2)),
            x.half().std((1, 2)),
            x.argmax(),
            (x * 9).to(torch.int8).flatten(1).argmin(1),
        )

    batch = {0: torch.export.Dim("batch", max=8)}
    program = pumice.compile(model, (torch.randn(2, 181, 183),), dynamic_shapes=(batch,), fallback=False)
    x = torch.randn(3, 181, 183)
    assert_same(copy.deepcopy(program)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_norm_saves_its_statistics_from_the_same_kernel(dtype):
    args = torch.randn(9, 40).to(dtype), torch.randn(40).to(dtype), torch.randn(40).to(dtype)
    (node,) = dispatched(check(lambda x, *affine: torch.native_layer_norm(x, [40], *affine, 1e-5), *args))
    assert len(node.writes) == 3


def test_a_result_that_another_thread_needs_is_stored_first():
    def model(x):
        rows, doubled = x.sum(1, keepdim=True), x * 2
        return rows, x - rows.T, (x * rows.T).sum(1), doubled, doubled + doubled.T, doubled + doubled[:1]

    check(model, torch.randn(24, 24))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
def test_a_result_is_read_as_it_was_stored(dtype):
    def model(x):
        square = x * x
        return square, square.float() * 3

    program = check(model, (torch.randn(64) * 50).to(dtype), rtol=0, atol=0)
    assert kernels(program) == ["pointwise"]


def test_elementwise_work_overwrites_an_activation_that_dies():
    weight = torch.randn(64, 64)

    def model(x):
        h = x @ weight
        return (h * h.sum(0)[:1].sin() + h.amax()).relu() @ weight

    program = check(model, torch.randn(300, 64), atol=0.05)
    (node,) = [node for node in dispatched(program) if node.overwrites]
    owners = compute_of(program).recording({}).plan.owners
    assert all(owners[old] is owners[new] for old, new in node.overwrites)


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("a", torch.randn(40, 40))
        self.register_buffer("b", torch.randn(40, 40))

    def forward(self, x):
        a, b, *results = self.step(self.a.clone(), self.b.clone(), x)
        self.a.copy_(a)
        self.b.copy_(b)
        return results


STEPS = {
    "transposed": lambda a, b, x: (a + a.T, b + b[:1], x),
    "swapped": lambda a, b, x: (b + x, a * x, x),
    "old contents returned": lambda a, b, x: (a + x, b * 2, a, b.T),
    "old contents read later": lambda a, b, x: (a + x, b, (a + x) @ a),
    "one result for both": lambda a, b, x: (a + b, a + b, (a + b).sum()),
    "read by another section": lambda a, b, x: (a + 1, b + x, a[::2, 3] * 2),
}


@pytest.mark.parametrize("name", STEPS)
def test_state_is_overwritten_only_where_nobody_can_tell(name):
    model = Stateful(STEPS[name])
    program = pumice.compile(model, (torch.randn(40, 40),), fallback=False)
    for x in torch.randn(3, 40, 40):
        assert_same(program(x), model(x), atol=1e-3)
    assert_same_states(program, model)


def random_step(seed):
    """Square tensors, so that a row mistaken for a column still has the right shape."""
    moves = [
        lambda x, y: x + y,
        lambda x, y: (x * y).tanh(),
        lambda x, y: torch.maximum(x, y) - 0.5,
        lambda x, y: x.lerp(y, 0.3),
        lambda x, y: x.mean(1, keepdim=True),
        lambda x, y: x.amax(1, keepdim=True) + y.mean(1, keepdim=True),
        lambda x, y: x.mean(0, keepdim=True),
        lambda x, y: (x.mean(1) * 2)[:, None],
        lambda x, y: (x.amin(1) + 1)[None] + y.mean(1, keepdim=True),
        lambda x, y: x.mean().sin()[None, None],
        lambda x, y: x.T,
        lambda x, y: x.flip(0),
        lambda x, y: x[:1, :1].cos(),
        lambda x, y: x.softmax(1),
        lambda x, y: F.pad(x, (1, -1)) if x.shape[1] > 1 else x,
        lambda x, y: x.expand(40, 40) @ y.expand(40, 40) / 40,
    ]

    def step(*given):
        chance, values = random.Random(seed), list(given)
        for _ in range(14):
            move = chance.choice(moves if chance.random() < 0.6 else moves[:6])
            values.append(move(chance.choice(values[-4:]), chance.choice(values)))
        a, b = (old * 0.5 + chance.choice(values) for old in given[:2])
        return a, b, *chance.sample(values, 6), values[-1]

    return step


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_with_many_results(restrict, seed):
    restrict(software=seed % 2 == 0)
    model = Stateful(random_step(seed))
    program = pumice.compile(copy.deepcopy(model), (torch.randn(40, 40),), fallback=False)
    for x in torch.randn(2, 40, 40):
        assert_same(program(x), model(x))
    assert_same_states(program, model)


@pytest.mark.parametrize("width", [24, 1000])
def test_a_norm_takes_on_the_residual_sum_before_it(width):
    def model(x, y):
        return (total := x + y.tanh()), F.layer_norm(total, (width,))

    program = check(model, torch.randn(5, width), torch.randn(5, width))
    assert [node.label for node in dispatched(program)] == ["reduce"]
