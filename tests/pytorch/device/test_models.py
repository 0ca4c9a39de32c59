import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from support.oracle import assert_same, relative_error
from torch import nn

import pumice
from pumice.runtime import compute_graph

pytestmark = pytest.mark.slow


def test_resnet50():
    model, x = (
        hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval(),
        torch.randn(1, 3, 64, 64),
    )
    expected = model(x).logits
    assert relative_error(model.to("vk")(x.to("vk")).logits.cpu(), expected) < 1e-4


def test_bert():
    name = "google-bert/bert-base-uncased"
    inputs = hf.AutoTokenizer.from_pretrained(name)(
        ["Pumice floats.", "Why?"], padding=True, return_tensors="pt"
    )
    model = hf.AutoModel.from_pretrained(name).eval()
    expected = model(**inputs).last_hidden_state
    assert relative_error(model.to("vk")(**inputs.to("vk")).last_hidden_state.cpu(), expected) < 1e-4


def test_transformers_generates_with_gpt2():
    model, ids = (
        hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2"),
        torch.tensor([[47, 388, 501, 318]]),
    )
    expected = model.generate(ids, max_new_tokens=3)
    assert torch.equal(model.to("vk").generate(ids.to("vk"), max_new_tokens=3).cpu(), expected)


@pytest.fixture
def no_host_copies(waits, monkeypatch):
    monkeypatch.setattr(compute_graph, "send", lambda *_: pytest.fail("sent from the host"))
    return waits


@pytest.mark.parametrize("home", ["cpu", "vk"])
def test_a_compiled_program_takes_and_gives_vk_tensors(home, no_host_copies):
    layer, x = nn.Linear(6, 4), torch.randn(6, 7)
    model = nn.Sequential(nn.ReLU(inplace=True), copy.deepcopy(layer).to(home))
    given = x.to("vk")
    program = pumice.compile(model, (given.T[1:],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    no_host_copies.clear()
    results = [program(given.T[1:]), program(given.view(7, 6)[2:])]
    assert not no_host_copies and {y.device.type for y in results} == {"vk"}
    expected = [layer(x.T[1:].relu_()), layer(x.view(7, 6)[2:].relu_())]
    assert_same([y.cpu() for y in (*results, given)], [*expected, x])
    with pytest.raises(pumice.InputError, match=r"got float16\[7, 6\]"):
        program(given.T.half())


def test_attention_stays_whole(monkeypatch, streamed):
    nodes, prepare = [], compute_graph.ComputeGraph.prepare
    monkeypatch.setattr(
        compute_graph.ComputeGraph,
        "prepare",
        lambda *args: nodes.extend(args[0].execute_nodes) or prepare(*args),
    )
    x = torch.randn(2, 2, 20, 16).half()

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    for run in attend, torch.compile(attend, backend="pumice"):
        assert_same(run(x.to("vk")).cpu(), attend(x))
    assert [node.label for node in nodes if node.flops] == ["attention"]
    assert {getattr(command, "label", "") for command in streamed} & {"attention", "matmul"} == {"attention"}


def convolutional():
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64, 3)), torch.randn(12, 1, 8, 8)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(9, 16), layer, nn.Flatten(), nn.Linear(80, 3)), torch.randint(
        9, (12, 5)
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("build", [convolutional, transformer])
def test_training_follows_the_cpu_for_fifty_steps(build, compiled, no_host_copies):
    model, x = build()
    curves = []
    for device, network in ("vk", copy.deepcopy(model).to("vk")), ("cpu", model):
        run = torch.compile(network, backend="pumice") if compiled and device == "vk" else network
        optimizer, losses = torch.optim.AdamW(network.parameters(), lr=2e-3), []
        inputs, labels = x.to(device), (torch.arange(12) % 3).to(device)
        for _ in range(50):
            optimizer.zero_grad()
            with torch.enable_grad():
                losses.append(F.cross_entropy(run(inputs), labels))
                losses[-1].backward()
            optimizer.step()
        assert len(no_host_copies) == len(curves), "only the losses of the first run have been read"
        curves.append(torch.stack(losses).cpu())
    assert_same(*curves, rtol=1e-3, atol=1e-4)
    assert curves[0][-1] < curves[0][0] / 2


def test_compiled_dropout_draws_on_the_gpu(no_host_copies):
    x = torch.ones(5000, device="vk", requires_grad=True)
    run, results = torch.compile(lambda x: (F.dropout(x, 0.5), F.dropout(x, 0.5)), backend="pumice"), []
    for seed in 1, None, 1:
        if seed:
            torch.manual_seed(seed)
        with torch.enable_grad():
            results.append(torch.stack(run(x)))
    with torch.enable_grad():
        results[0].sum().backward()
    assert not no_host_copies
    first, second, again = (y.cpu() for y in results)
    assert torch.equal(first, again) and torch.equal(x.grad.cpu(), first.sum(0))
    for a, b in (first, second), first:
        assert abs((a == b).float().mean() - 0.5) < 0.04


def test_the_digits_example_learns(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--epochs", "3"])
    with torch.enable_grad():
        runpy.run_path(Path(__file__).parents[3] / "examples" / "train_digits.py", run_name="__main__")
    assert float(re.findall(r"([\d.]+)%", capsys.readouterr().out)[-1]) > 85


def test_graph_breaks_inference_mode_and_changed_weights():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)

    def model(layer, x):
        y = layer(x)
        return y * y.tolist()[0][0], torch.ones(2) + x.shape[0], y.long() % 3

    there, compiled = copy.deepcopy(layer).to("vk"), torch.compile(model, backend="pumice")
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            got = compiled(there, x.to("vk"))
            assert [y.device.type for y in got] == ["vk", "cpu", "vk"]
            assert_same([y.cpu() for y in got], model(layer, x))
        for module in layer, there:
            module.weight.data.mul_(2)


@pytest.mark.parametrize(("kind", "bias"), [(nn.LSTM, True), (nn.GRU, True), (nn.GRU, False)])
def test_recurrent_layers_and_their_gradients(kind, bias):
    layer, x, found = kind(3, 4, bias=bias), torch.randn(2, 2, 3), []
    for place in "cpu", "vk":
        own = copy.deepcopy(layer).to(place)
        with torch.enable_grad():
            result = own(x.to(place))[0]
            result.square().sum().backward()
        found.append([part.detach().cpu() for part in (result, *(x.grad for x in own.parameters()))])
    assert_same(found[1], found[0])


def test_a_transformer_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    want = encoder(x, src_key_padding_mask=padding)
    got = encoder.to("vk")(x.to("vk"), src_key_padding_mask=padding.to("vk"))
    assert_same(got.cpu()[~padding], want[~padding])
