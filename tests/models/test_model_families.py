"""Small models of many families, built from their configs and compiled as they are."""

import pytest
import torch
import transformers as hf
from support.oracle import assert_same, check
from torch import nn
from torch.export import Dim

import pumice

pytestmark = pytest.mark.slow
TEXT = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
IDS = torch.arange(14).view(2, 7) * 3
PADDED = {"input_ids": IDS, "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long()}
IMAGES = {"pixel_values": torch.randn(2, 3, 32, 32)}
WHISPER = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
FAMILIES = {
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=4)),
        PADDED,
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2)), {"input_ids": IDS}),
    "t5": (
        lambda: hf.T5Model(
            hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        ),
        PADDED | {"decoder_input_ids": IDS[:, :3]},
    ),
    "whisper": (
        lambda: hf.WhisperModel(
            hf.WhisperConfig(**WHISPER, d_model=16, num_mel_bins=8, max_source_positions=10)
        ),
        {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": IDS[:, :3]},
    ),
    "swin": (
        lambda: hf.SwinModel(
            hf.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
        ),
        IMAGES,
    ),
    "convnext": (
        lambda: hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    build, inputs = FAMILIES[name]
    model = build().eval()
    got, want = pumice.compile(model, (), inputs, fallback=False)(**inputs), model(**inputs)
    assert type(got) is type(want)
    assert type(got.get("past_key_values")) is type(want.get("past_key_values"))
    assert_same(got, want)


def test_a_cache_goes_in_and_comes_out():
    model = FAMILIES["llama"][0]().eval()

    def step():
        return {"input_ids": IDS[:, 6:], "past_key_values": model(IDS[:, :6]).past_key_values}

    got = pumice.compile(model, (), step(), fallback=False)(**step())
    assert got.past_key_values.get_seq_length() == 7
    assert_same(got, model(**step()))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    check(kind(6, 8, num_layers=2, bidirectional=True, batch_first=True).eval(), torch.randn(2, 4, 6))


def test_fifty_lengths_through_bert_build_no_new_pipelines(device):
    model = hf.BertModel(hf.BertConfig(**TEXT)).eval()
    shapes = {name: {0: Dim.AUTO, 1: Dim.AUTO} for name in PADDED}
    program = pumice.compile(model, (), PADDED, dynamic_shapes=shapes, fallback=False)
    built = device.pipelines.built
    for length in range(1, 51):
        ids = torch.randint(50, (1 + length % 3, length))
        inputs = {"input_ids": ids, "attention_mask": (ids >= ids[:, :1]).long()}
        assert_same(program(**inputs), model(**inputs))
    assert device.pipelines.built == built
    with pytest.raises(pumice.InputError, match="argument input_ids"):
        program(input_ids=torch.zeros(1, 513).long(), attention_mask=torch.ones(1, 513).long())
