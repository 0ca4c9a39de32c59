import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, through_the_cpu
from torch import nn

import pumice
from pumice.program import tensor
from pumice.runtime import ComputeGraph


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def uploads(monkeypatch):
    """The shapes of the tensors uploaded so far. A call's own inputs go another way."""
    seen = []
    upload = tensor.put_array
    monkeypatch.setattr(tensor, "put_array", lambda *args: seen.append(args[1].shape) or upload(*args))
    prepack = ComputeGraph._prepack
    monkeypatch.setattr(
        ComputeGraph, "_prepack", lambda *args: seen.append(args[1].weight.shape) or prepack(*args)
    )
    return seen


def fast(model, **options):
    return torch.compile(model, backend="pumice", options={"fallback": False} | options)


def test_the_backend_is_found_without_an_import():
    code = "import torch; print(torch.compile(lambda x: x + 1, backend='pumice')(torch.ones(2)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[2.0, 2.0]"


def test_graph_breaks_and_new_shapes():
    layer = nn.Linear(8, 8)

    def model(x, power):
        h = layer(x)
        h = h.sin() if h.sum().item() > 0 else h.cos()
        return layer(h).transpose(0, 1) * power / x.shape[0] ** 0.5

    compiled = fast(model)
    for rows, power in (2, 1), (5, 2), (9, 3), (1, 3), (33, -4):
        x = torch.randn(rows, 8)
        got, want = compiled(x, power), model(x, power)
        assert_same(got, want)
        assert got.stride() == want.stride() or rows == 1


def step_with(**settings):
    def change(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW(model.parameters(), lr=0.1, **settings).step()

    return change


def other_weights(model):
    return {name: value + 1 for name, value in model.state_dict().items()}


def new_data(model):
    model[0].weight.data = torch.randn(8, 8)


def untracked_write(model):
    model[0].weight.data.mul_(2)
    torch.autograd.graph.increment_version(model[0].weight)


CHANGES = {
    "announced write through .data": untracked_write,
    "load_state_dict": lambda model: model.load_state_dict(other_weights(model)),
    "assign": lambda model: model.load_state_dict(other_weights(model), assign=True),
    "data": new_data,
    "optimiser": step_with(foreach=True),
    "fused optimiser": step_with(fused=True),
    "running statistics": lambda model: model[1].train()(torch.randn(9, 8) + 3) is model.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_uploaded_once_and_changes_are_seen(uploads, change):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(4, 8)
    compiled = fast(model)
    for _ in range(3):
        assert_same(compiled(x), model(x))
        count = len(uploads)
        assert_same(compiled(x), model(x))
        assert len(uploads) == count > 0
        CHANGES[change](model)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.slow
def test_graphs_for_new_shapes_share_the_weights(uploads, precision):
    layers = nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Linear(6, 700)
    model = nn.Sequential(*layers).eval()
    compiled, counts = fast(model, precision=precision), []
    for changed in False, True:
        for batch in (2, 1, 5, 3) if changed else (2, 5):
            x = torch.randn(batch, 4, 8)
            assert_same(compiled(x), model(x), atol=1e-2 if precision else 1e-4)
            counts.append(len(uploads))
        model.load_state_dict({name: x * 0.5 for name, x in model.state_dict().items()})
    assert counts[0] == counts[1] < counts[2] == counts[5]


def test_inference_tensors_as_weights():
    with torch.inference_mode():
        model, x = nn.Linear(8, 8), torch.randn(4, 8)
        compiled = fast(model)
        for _ in range(2):
            assert_same(compiled(x), model(x))
            model.load_state_dict(other_weights(model))


def test_one_graph_serves_several_modules(uploads):
    layers, x = [nn.Linear(8, 8) for _ in range(3)], torch.randn(4, 8)
    apply = fast(lambda layer, x: layer(x))
    counts = []
    for _ in range(3):
        assert_same([apply(layer, x) for layer in layers], [layer(x) for layer in layers])
        counts.append(len(uploads))
    assert counts[1] == counts[2]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.project = nn.Embedding(11, 16), nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, ids):
        q, k, v = self.project(self.norm(self.table(ids))).view(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True)).flatten(1)


def convolutional():
    layers = [nn.Conv2d(4, 8, 3, 2, 1, groups=2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(
        *layers, nn.ConvTranspose2d(8, 4, 2, 2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )


@pytest.mark.parametrize(
    ("build", "x"), [(Attending, torch.arange(12).view(2, 6) % 5), (convolutional, torch.randn(2, 4, 9, 9))]
)
@pytest.mark.slow
def test_training_follows_eager(uploads, build, x):
    ours = build()
    theirs, compiled = copy.deepcopy(ours), fast(ours)
    for _ in range(2):
        for model, run in (ours, compiled), (theirs, theirs):
            model.zero_grad()
            with torch.enable_grad():
                F.cross_entropy(run(x), torch.tensor([0, 2])).backward()
        assert_same([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
        assert_same(list(ours.buffers()), list(theirs.buffers()))
        for model in ours, theirs:
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    shapes = [tuple(p.shape) for p in ours.parameters()]
    assert sorted(shape for shape in uploads if shape in shapes) == sorted(2 * shapes)


def test_options():
    layer, x = nn.Linear(64, 64), torch.randn(4, 64)
    assert 1e-5 < (fast(layer, precision="fp16")(x) - layer(x)).abs().max() < 5e-3
    with pytest.raises(pumice.UnsupportedError, match="nextafter"):
        fast(lambda x: through_the_cpu(x))(torch.eye(3))
    with pytest.raises(Exception, match="options: got speed, expected any of precision"):
        fast(lambda x: x + 2, speed=11)(x)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.slow
def test_pytorchs_own_transformer_layers(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0, activation, batch_first=True, norm_first=norm_first
    ).eval()

    def model(x, padding, later):
        attended = layer.self_attn(x, x, x, key_padding_mask=padding, average_attn_weights=norm_first)
        return (
            attended,
            layer(x, later if norm_first else None, padding),
            layer.self_attn(x, x, x, need_weights=False),
        )

    args = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()
    assert_same(fast(model)(*args), model(*args))


@pytest.mark.parametrize("dynamic", [False, True])
def test_bytes_are_resampled_in_eagers_fixed_point(dynamic):
    def resized(x):
        sizes = {"scale_factor": 0.7}, {"size": (41, 9)}
        return [nn.functional.interpolate(x, mode=y, **z) for y in ("bilinear", "bicubic") for z in sizes]

    x = torch.randint(256, (1, 2, 32, 5), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="upsample_bi"):
        found = torch.compile(resized, backend="pumice", dynamic=dynamic)(x)
    assert all(map(torch.equal, found, resized(x)))
