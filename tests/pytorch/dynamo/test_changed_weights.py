"""`torch.compile` keeps copies of weights on the device, and must notice when the originals change."""

import gc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same
from torch import nn
from torch.autograd.graph import increment_version

import pumice
from pumice.pytorch.dynamo import backend
from pumice.pytorch.weights import changes, storages


@pytest.fixture(autouse=True)
def large_and_unwarned(monkeypatch):
    """Every model counts as too large to compare."""
    torch.compiler.reset()
    monkeypatch.setattr(changes, "MOST_COMPARED_BYTES", 0)
    never_eager = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
    with never_eager, warnings.catch_warnings():
        warnings.filterwarnings("error", "These weights")
        yield


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 8), nn.InstanceNorm1d(4, track_running_stats=True)
        self.table, self.plain = nn.Buffer(torch.randn(4, 8)), torch.randn(4, 8)
        self.moments = nn.Buffer(torch.ones(2, 4))
        self.eval()

    def forward(self, x):
        x = self.norm(self.layer(x) + self.table * self.plain)
        return F.batch_norm(x, self.moments[0], self.moments[1])


class Special(nn.Parameter):
    pass


X = torch.linspace(-1, 1, 64).view(2, 4, 8)


def compiled(model, **options):
    return torch.compile(model, backend="pumice", options=options)


def shifted(module):
    return {name: x + 1 for name, x in module.state_dict().items()}


def fused_step(model):
    model.layer.weight.grad = torch.ones(8, 8)
    torch.optim.SGD([model.layer.weight], lr=0.5, fused=True).step()


def through_a_raw_pointer(model):
    model.layer.weight.untyped_storage().copy_(torch.randn(8, 8).untyped_storage())
    increment_version(model.layer.weight)


CHANGES = {
    ".data": lambda model: model.layer.weight.data[3, 5].add_(1),
    ".data, often": lambda model: [model.layer.weight.data.mul_(1.01) for _ in range(40)],
    ".data of a buffer": lambda model: model.table.data.copy_(torch.randn(4, 8)),
    ".data of a state_dict's entry": lambda model: model.state_dict()["layer.bias"].data.add_(1),
    "plain attribute": lambda model: model.plain.data.add_(1),
    "there and back": lambda model: model.bfloat16().float(),
    "set_": lambda model: model.layer.weight.set_(torch.randn(8, 8)),
    "set_ of a buffer": lambda model: model.table.set_(model.table.flip(0)),
    "assign": lambda model: model.load_state_dict(shifted(model), assign=True),
    "fused optimiser": fused_step,
    "instance norm": lambda model: model.norm.train()(X + 3) is model.eval(),
    "compiled instance norm": lambda model: compiled(model.norm.train())(X + 3) is model.eval(),
    "statistics in a matrix": lambda model: F.batch_norm(X * 3, *model.moments, training=True),
    "announced": through_a_raw_pointer,
}


@pytest.mark.parametrize("trains", [False, True])
def test_changes_of_every_kind_are_seen(trains):
    model = Model()
    fast = compiled(model)
    for name, change in [*CHANGES.items()] * 2:
        with torch.set_grad_enabled(trains):
            before = fast(X).detach()
        change(model)
        with torch.set_grad_enabled(trains):
            assert_same(after := fast(X).detach(), model(X).detach())
        assert not torch.equal(before, after), name


@pytest.mark.parametrize("change", [".data", "there and back", "instance norm", "statistics in a matrix"])
def test_the_first_change_to_folded_weights(change):
    model = Model()
    fast = compiled(model)
    fast(X)
    CHANGES[change](model)
    assert_same(fast(X), model(X))


def test_new_storage_at_an_old_address():
    memory, layer, x = bytearray(256), nn.Linear(8, 8), X[0]
    fast = compiled(layer)
    with pytest.warns(UserWarning, match="These weights"):
        for _ in range(3):
            layer.weight.data = torch.frombuffer(memory, dtype=torch.float32).view(8, 8).normal_()
            assert_same(fast(x), layer(x))


@pytest.mark.parametrize("compared", [0, 1 << 20])
def test_aliases_with_versions_of_their_own(monkeypatch, compared):
    monkeypatch.setattr(changes, "MOST_COMPARED_BYTES", compared)
    layer, flat = nn.Linear(8, 8), torch.randn(72)
    nn.utils.vector_to_parameters(flat, layer.parameters())
    fast, early = compiled(layer), layer.bias.data
    gc.freeze()  # as servers do once their model is loaded
    fast(X)
    late = layer.weight.data.detach()
    for alias in flat, early, late, flat:
        alias.mul_(2)
        assert_same(fast(X), layer(X))


def test_reading_uploads_nothing_and_hinders_nothing(monkeypatch):
    layer = nn.Linear(8, 8)
    fast, kept = compiled(layer), layer.state_dict()
    fast(X)
    with monkeypatch.context() as patch:
        patch.setattr(backend._Runner, "_build", lambda *_: pytest.fail("compiled again"))
        patch.setattr(storages.Watched, "compare", lambda *_: pytest.fail("read the weights"))
        layer.weight.data.norm(), layer.to("cpu"), layer(X), fast(X)
    assert layer.weight.untyped_storage().resizable() and kept
    assert torch.Tensor.data is torch._C.TensorBase.data
    whole = torch.compile(lambda x, y: x.data * torch.from_numpy(y.numpy()), backend="eager", fullgraph=True)
    assert_same(whole(Special(X), X), X * X)


def test_uploads_go_with_their_weights(device):
    layer = nn.Linear(8, 8)
    fast = compiled(layer)
    for _ in range(5):
        layer.weight.data = layer.weight.data + 1
        fast(X)
    gc.collect()
    assert len(backend._uploads[device]) == 2


def inference_tensors():
    with torch.inference_mode():
        model = nn.Sequential(nn.Linear(8, 8))
    return model, torch.inference_mode()(lambda: model[0].weight[3, 5].add_(1))


def from_numpy():
    model, array = nn.Sequential(nn.Linear(8, 8)), np.ones((8, 8), np.float32)
    model[0].weight.data = torch.from_numpy(array)
    return model, lambda: np.add.at(array, (3, 5), 1)


def to_numpy():
    model = nn.Sequential(nn.Linear(8, 8))
    return model, lambda: np.add.at(model[0].weight.detach().numpy(), (3, 5), 1)


@pytest.mark.parametrize("make", [inference_tensors, from_numpy, to_numpy])
def test_writes_without_a_trace_are_found_in_small_weights(monkeypatch, make):
    monkeypatch.setattr(changes, "MOST_COMPARED_BYTES", 1 << 20)
    model, change = make()
    fast = compiled(model)
    for _ in range(3):
        assert_same(fast(X), model(X))
        change()


@pytest.mark.parametrize("make", [inference_tensors, from_numpy])
def test_large_weights_get_one_warning_and_can_be_refreshed(make):
    model, change = make()
    fast = compiled(model)
    with pytest.warns(UserWarning, match="increment_version") as caught, torch.inference_mode():
        for module in model, model[0], nn.Sequential(model):
            assert_same(fast(X), model(X))
            module.load_state_dict(shifted(module))
        assert_same(fast(X[:1]), model(X[:1]))
        change()
        increment_version(model[0].weight)
        assert_same(fast(X), model(X))
    assert sum("increment_version" in str(x.message) for x in caught) == 1
    for _ in range(2):
        change()
        torch.compiler.reset()
        with pytest.warns(UserWarning, match="increment_version"):
            assert_same(fast(X), model(X))


def test_a_mapped_checkpoint_needs_no_warning(tmp_path):
    layer = nn.Linear(8, 8)
    torch.save(shifted(layer), tmp_path / "saved")
    layer.load_state_dict(torch.load(tmp_path / "saved", mmap=True), assign=True)
    fast = compiled(layer)
    assert_same(fast(X), layer(X))
    layer.weight.data.neg_()
    assert_same(fast(X), layer(X))


def test_memory_limit_counts_weights_that_are_trained():
    layer, x = nn.Linear(1024, 512), torch.randn(2, 1024)
    with torch.enable_grad():
        with pytest.raises(
            pumice.OutOfMemoryError, match=r"2.0 MiB of weights.* memory_limit leaves 1.0 MiB"
        ):
            compiled(layer, memory_limit=1 << 20)(x)
        assert_same(compiled(layer, memory_limit=3 << 20)(x).detach(), layer(x).detach())


def test_changed_weights_that_fit_only_as_constants_are_folded_again(device):
    layer, x = nn.Linear(1024, 512), torch.randn(2, 1024)
    fast = compiled(layer, memory_limit=3 << 19, precision="fp16")
    for _ in range(2):
        assert_same(fast(x), layer(x), atol=1e-2)
        layer.weight.neg_()
    assert not backend._uploads[device]


def test_what_an_observer_updates_without_a_new_version():
    model = torch.nn.Module()
    for name, first in ("low", torch.inf), ("high", -torch.inf), ("scale", [1.0]):
        model.register_buffer(name, torch.tensor(first))
    model.register_buffer("zero", torch.zeros(1, dtype=torch.int32))

    def read(x):
        return x * model.low, x * model.high, x * model.zero

    compiled, on = torch.compile(read, backend="pumice"), torch.ones(1, dtype=torch.int64)
    for high in 1.0, 5.0, 9.0, 30.0:
        torch.fused_moving_avg_obs_fake_quant(
            torch.tensor([1 - 2 * high**2, high]), on, on, *model.buffers(), 0.5, 0, 255, -1
        )
        assert_same(compiled(torch.ones(2)), read(torch.ones(2)))


def test_weights_are_told_from_inputs_behind_an_effect_token(monkeypatch):
    """Such a token orders the check that a matrix is not singular."""
    layer, found, runner = torch.nn.Linear(3, 3), [], backend._Runner

    def noting(options, normalizes, traced):
        trees = list(traced.signature.parameters.values())
        found.extend(trees[at].shape for at in sorted(traced.persistent))
        return runner(options, normalizes, traced)

    def model(x):
        return layer(torch.linalg.inv(x)[:, :1].expand(2, 3))

    monkeypatch.setattr(backend, "_Runner", noting)
    x = torch.randn(2, 2) + 4 * torch.eye(2)
    assert_same(torch.compile(model, backend="pumice")(x), model(x))
    assert found == [(3, 3), (3,)]
