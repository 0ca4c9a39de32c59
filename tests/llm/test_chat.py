"""What `pumice chat` shows, and what it says of text and folders that it cannot use."""

import io
import json
import random
import shutil

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers as hf
from support.commands import command, fails, succeeds
from support.language import save_chat_model, small
from tokenizers import decoders

import pumice
from pumice.llm.streaming import TextStream

WORDS = ["</s>", "▁a", "b", "▁"]


def with_byte_fallback():
    """As Llama 2's, which drops a text's first space and has a token for each byte."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    vocabulary = {name: at for at, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def byte_level():
    """As GPT-2's. Some of its tokens end one character and begin the next."""
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = split, decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=270, initial_alphabet=split.alphabet())
    backend.train_from_iterator(["軽石 é🪨 石軽石"], trainer)
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def streamed(tokenizer, tokens):
    stream = TextStream(tokenizer)
    return [*map(stream.step, tokens), stream.flush()]


def fallback_tokens(*parts):
    return [x for part in parts for x in (part if isinstance(part, bytes) else [256 + WORDS.index(part)])]


@pytest.mark.parametrize("make", [with_byte_fallback, byte_level, hf.ByT5Tokenizer])
def test_the_pieces_add_up_to_the_text(make):
    tokenizer, draw = make(), random.Random(0)
    for _ in range(100):
        text = "".join(draw.choices("ab é軽石🪨\ufffd", k=draw.randrange(12)))
        tokens = tokenizer(text).input_ids
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


def test_stray_bytes_come_out_as_the_tokenizer_decodes_them():
    tokenizer, draw = byte_level(), random.Random(0)
    for _ in range(300):
        tokens = draw.choices(range(len(tokenizer) + 1), k=draw.randrange(12))
        assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("parts", "pieces"),
    [
        (["▁a", "é".encode(), "軽".encode(), "</s>", "▁a"], ["a", "é", "軽", " a"]),
        (["b", "▁a", b"\xe8"], ["b", " a", "\ufffd"]),
        (["é".encode(), b"\xe8"], ["é", "\ufffd"]),
        (["é".encode(), b"\xe8", "b", "▁a", "é".encode()], ["é", "\ufffdb", " a", "é"]),
    ],
)
def test_a_character_shows_once_and_as_soon_as_it_is_whole(parts, pieces):
    assert list(filter(None, streamed(with_byte_fallback(), fallback_tokens(*parts)))) == pieces


@pytest.mark.slow
def test_a_reply_that_is_cut_within_a_character(tmp_path, monkeypatch):
    """The model is a table of each token's successor."""
    said = list("?é\x1b軽🪨".encode())
    config = hf.GPT2Config(vocab_size=260, n_embd=16, n_layer=1, n_head=1, tie_word_embeddings=False)
    model = hf.GPT2LMHeadModel(config)
    for weight in model.parameters():
        weight.zero_()
    model.transformer.ln_f.weight += 1
    model.transformer.wte.weight[said[:-1]] = model.lm_head.weight[said[1:]] = torch.eye(len(said) - 1, 16)
    pumice.CausalLM(model, 16).save(tmp_path / "lm.pumice", with_byte_fallback())
    chat = "chat", tmp_path / "lm.pumice", "-p", "?", "--max-new-tokens", 7
    assert succeeds(*chat) == "é\x1b軽\ufffd\n"
    assert command(*chat, is_terminal=True)[0] == "é\\x1b軽\ufffd\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_chat_model(small("llama"), path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.slow
def test_text_that_is_not_utf8(original, monkeypatch):
    latin = "w5 é".encode("latin-1")
    for option in "--prompt", "--system":
        argument = latin.decode(errors="surrogateescape")
        fails(f"{option} is not valid UTF-8, at character 4", "chat", original, option, argument)
    lines = b"\xef\xbb\xbf\r\nw5\r\n" + latin
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines), "utf-8"))
    printed, complaint = command("chat", original, "--max-new-tokens", 1, "--max-length", 16)
    assert printed.count("\n") == 1 and "the message is not valid UTF-8, at character 4" in complaint


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"]
)
def test_a_folder_with_a_damaged_file(folder, name):
    (folder / name).write_bytes("é".encode("latin-1") * 20)
    fails("Cannot load a", "chat", folder, "-p", "w5")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantised with awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised with gptq"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantised with bitsandbytes"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"num_hidden_layers": 3}, "lacks 9 of the weights, such as model.layers.2."),
        ({"intermediate_size": 48}, "has the shape [32, 64], and its config needs [32, 48]"),
    ],
)
def test_a_folder_that_transformers_cannot_load(folder, changes, cause, capfd):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    capfd.readouterr()
    fails(cause, "chat", folder, "-p", "w5")
    assert capfd.readouterr().err == ""


def test_scales_that_transformers_would_drop_are_an_error(folder):
    config, weights = folder / "config.json", folder / "model.safetensors"
    changes = {"quantization_config": {"quant_method": "homemade"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    tensors = safetensors.torch.load(weights.read_bytes()) | {"lm_head.scales": torch.ones(100)}
    safetensors.torch.save_file(tensors, weights)
    fails("quantised with homemade", "chat", folder, "-p", "w5")
