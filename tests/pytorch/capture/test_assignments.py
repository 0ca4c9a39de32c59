"""Models that assign to their buffers and parameters, or that go through `.data`."""

import copy
import threading

import pytest
import torch
from support.oracle import assert_same
from torch import nn

import pumice


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.weight = step, nn.Parameter(torch.arange(9.0).view(3, 3) / 4)
        self.register_buffer("a", torch.arange(9.0).view(3, 3))
        self.register_buffer("b", torch.ones(3, 3), persistent=False)
        self.register_buffer("count", torch.tensor(1))

    def forward(self, x):
        return self.step(self, x)


class Outer(nn.Module):
    """Its own buffer has the name of an inner one."""

    def __init__(self, inner, again=None):
        super().__init__()
        self.inner, self.again = inner, again
        self.register_buffer("a", torch.full((3,), 5.0))

    def forward(self, x):
        return self.inner(x), self.a * 2, self.again and self.again(x)


def follow(model):
    calls, eager = [torch.randn(3, 3) for _ in range(3)], copy.deepcopy(model)
    before = copy.deepcopy(model.state_dict())
    program = pumice.compile(model, (calls[0],), fallback=False)
    for x in calls:
        assert_same(program(x), eager(x))
    assert_same(dict(model.state_dict()), dict(before))
    return program


def several(self, x):
    old = self.a
    self.a, self.b = self.b.T + x, self.a
    self.count = self.count + 1
    self.count = self.count * 2
    self.weight = nn.Parameter(self.weight + x)
    return {"old": old, "row": old[1], "new": self.a, "others": self.b * self.count + self.weight}


@pytest.mark.parametrize(
    "wrap", [lambda x: x, Outer, lambda x: Outer(x, x)], ids=["outermost", "inner", "shared"]
)
def test_the_next_call_sees_what_was_assigned(wrap):
    follow(wrap(Stateful(several)))


def test_what_the_models_own_hooks_assign():
    model = Stateful(lambda self, x: x * self.a)
    model.register_forward_pre_hook(lambda self, _: setattr(self, "a", self.a * 2))
    model.register_forward_hook(lambda self, *_: setattr(self, "a", self.a + 1))
    follow(model)


def test_assignments_that_no_call_would_see_leave_no_state():
    def step(self, x):
        self.a = self.a.to(torch.half)
        self.b, self.count = x * 2, x.sum(0)
        self.weight.data = self.weight.data.to(x.device)
        return self.a * self.b + self.count * self.weight

    assert not follow(Outer(Stateful(step)))._executable.snapshot()


def widened(self, x):
    self.count = self.count + 0.5
    return self.count * x


def narrowed(self, x):
    total = self.a.sum()
    self.a = x[0]
    return total


def tied(self, x):
    self.a.add_(1)
    seen = self.b * 1
    self.a = self.b = x + 1
    return seen


def transposed(self, x):
    self.a = self.a.T + 1
    self.a.reshape(-1).add_(1)
    return self.a * x


def through_data(self, x):
    self.a.data = self.a + x
    return self.a * 1


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (widened, "replaces inner.count by a tensor of another shape or type"),
        (narrowed, "replaces inner.a by a tensor of another shape or type"),
        (tied, "replaces inner.a by a tensor that another attribute shares"),
        (transposed, "replaces inner.a by a tensor with other strides"),
        (through_data, "assigns to a tensor's .data"),
    ],
)
def test_what_a_write_in_place_could_not_stand_for_is_refused(step, message):
    with pytest.raises(pumice.UnsupportedError, match=message):
        pumice.compile(Outer(Stateful(step)), (torch.ones(3, 3),))


def test_a_buffer_whose_old_memory_another_keeps_is_refused():
    model = Stateful(several)
    model.register_buffer("row", model.a[0])
    with pytest.raises(pumice.UnsupportedError, match="replaces a although row shares its memory"):
        pumice.compile(model, (torch.ones(3, 3),))


def test_a_module_that_a_function_closes_over_is_refused_and_left_as_it_was():
    model = Stateful(several)
    given = dict(model.named_buffers())
    with pytest.raises(pumice.UnsupportedError, match="replaces a in a module that it only refers to"):
        pumice.compile(lambda x: model(x), (torch.ones(3, 3),))
    assert all(x is given[name] for name, x in model.named_buffers())


def test_what_another_thread_assigns_meanwhile_stays():
    other, new = Stateful(None), torch.zeros(3, 3)

    def step(_, x):
        (thread := threading.Thread(target=setattr, args=(other, "a", new))).start()
        thread.join()
        return x + 1

    pumice.compile(Stateful(step), (torch.ones(3, 3),))
    assert other.a is new


def test_writes_through_data():
    def step(self, x):
        self.a.data.mul_(2)
        self.weight.data[0] = x[1]
        (y := x * 1).data.add_(1)
        return self.a + self.weight * y

    follow(Stateful(step))
