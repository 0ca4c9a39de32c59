"""What `precision="fp16"` must not round."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.oracle import check, relative_error
from torch import nn

import pumice

POSITIONS = torch.arange(6000.0) + 0.37


def in_half(model, *args):
    return pumice.compile(model, args, precision="fp16", fallback=False)(*args)


@pytest.mark.slow
def test_rotary_positions_beyond_what_half_counts():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, vocab_size=16, initializer_range=0.2))
    positions = torch.arange(8192)[None]

    def last_of_a_long_text(ids):
        cos, sin = model.rotary_emb(torch.zeros(1), positions)
        return model.layers[0](model.embed_tokens(ids), position_embeddings=(cos[:, -24:], sin[:, -24:]))

    ids = torch.randint(16, (1, 24))
    assert relative_error(in_half(last_of_a_long_text, ids), last_of_a_long_text(ids)) < 5e-3


def test_times_frequencies_and_coordinates():
    first, last, mixing = nn.Linear(8, 2), nn.Linear(2, 8), torch.randn(2, 2)
    points = torch.stack([POSITIONS, POSITIONS.flip(0)], 1)

    def model(x, ids, pixels):
        features = {
            "times": torch.stack([(POSITIONS * x[0, 0]).sin(), POSITIONS - x[0, 1] - 3000], 1)[2990:3010],
            "looked up": F.embedding(ids, points).cos(),
            "neighbours": F.embedding(ids + 1, points) - F.embedding(ids, points),
            "indexed": points[ids] + -5000,
            "normalised": F.embedding(ids, points) + -5000,
            "distances": torch.cdist(pixels.repeat(2, 1) / 100 + 90, pixels / 100 + 90)[:20, :2],
            "anchors": (boxes := points[5000:5020] + first(x)) - boxes.amin(0),
            "fourier": (pixels @ mixing).sin(),
            "offsets": (points[5000:5020] + first(x)).cos(),
        }
        return {name: last(y) for name, y in features.items()}

    args = torch.rand(20, 8), torch.randint(4990, 5010, (20,)), torch.rand(20, 2) * 1000
    got, want = in_half(model, *args), model(*args)
    assert {name for name in want if relative_error(got[name], want[name]) > 5e-3} == set()


def test_a_mask_of_the_lowest_number_as_an_input():
    def attention_weights(q, mask):
        return (q @ q.mT + mask).softmax(-1)

    mask = (torch.rand(12, 12) < 0.3) * torch.finfo(torch.float32).min
    mask[4] = torch.finfo(torch.float32).min
    check(attention_weights, torch.randn(12, 8), mask, precision="fp16", atol=5e-3)


@pytest.mark.parametrize(
    ("weights", "variance", "inputs"), [(600, 1e-6, 1e-3), (1e-3, 1e10, 1e3), (1e6, 1, 1e-3)]
)
def test_weights_and_scales_beyond_the_range_of_half(weights, variance, inputs):
    model = nn.Sequential(nn.Conv1d(4, 4, 3, bias=False), nn.BatchNorm1d(4, eps=1e-12)).eval()
    model[0].weight.uniform_(weights / 2, weights)
    model[1].running_var.fill_(variance)
    x = (torch.rand(1, 4, 6) + 1) * inputs
    assert relative_error(in_half(model, x), model(x)) < 2e-3


def test_embeddings_and_experts_are_stored_in_half():
    words, experts = nn.Embedding(64, 16), torch.randn(4, 16, 16)

    def model(ids, chosen):
        return F.layer_norm(words(ids) * 4, [16]) @ experts[chosen]

    program = check(model, torch.randint(64, (2, 5)), torch.tensor([3, 1]), precision="fp16", atol=2e-2)
    assert program.report.weight_bytes == 2 * (words.weight.numel() + experts.numel())


def test_a_comparison_with_one_operand():
    check(lambda x: (x.signbit(), x // -3), torch.randn(5), precision="fp16")


def test_top_k_tells_apart_logits_that_half_would_not():
    layer, x = torch.nn.Linear(8, 2100), torch.zeros(1, 8)
    layer.bias.copy_(1 + torch.randperm(2100) * 2e-7)
    program = pumice.compile(lambda x: ((y := layer(x)), y.topk(3).indices), (x,), precision="fp16")
    logits, best = program(x)
    assert best.tolist() == logits.topk(3).indices.tolist() == [layer.bias.topk(3).indices.tolist()]
