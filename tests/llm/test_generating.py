import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from support.commands import fails, succeeds
from support.files import python_without
from support.language import Recorder, prompt, save_chat_model, small
from support.oracle import assert_same

import pumice
from pumice.execution.budget import DeviceBudget
from pumice.execution.entry_point import EntryPoint
from pumice.execution.executable import Executable
from pumice.ir import DType, Graph, Value, ops
from pumice.kernels.attention import by_row, split_keys
from pumice.llm import sampling, session

SAVED = Path(__file__).parents[1] / "saving" / "version_1_language_model.pumice"


@pytest.fixture(scope="module")
def model():
    model = small("llama")
    model.generation_config.update(eos_token_id=None, max_new_tokens=9)
    return model


@pytest.fixture(scope="module")
def lm(model):
    return pumice.CausalLM(model, max_length=40)


@pytest.fixture
def prefilled(lm, monkeypatch):
    """How many tokens each step of several took."""
    counts, run = [], EntryPoint.run

    def counting(entry, inputs, sizes, **named):
        counts.extend(sizes.values())
        return run(entry, inputs, sizes, **named)

    monkeypatch.setattr(EntryPoint, "run", counting)
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        {"max_length": 12, "max_new_tokens": None},
        {"max_length": 12},
        {"max_length": 500},
        {"repetition_penalty": 1.8, "num_beams": 1},
        {"encoder_repetition_penalty": 1.0, "use_cache": False, "renormalize_logits": True},
    ],
    ids=str,
)
def test_settings_and_the_models_defaults(lm, model, settings):
    ids = prompt(7)
    assert torch.equal(lm.generate(ids, **settings), model.generate(ids, **settings))


def test_a_left_padded_batch_whose_rows_end_apart(lm, model):
    ids = prompt(8, batch=3).masked_fill(torch.arange(8) < torch.tensor([[0], [5], [2]]), 0)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    free = model.generate(**inputs)
    assert torch.equal(lm.generate(ids), free), "padding is inferred, as in transformers"
    settings = {"eos_token_id": [int(free[row, 9 + 2 * row]) for row in range(3)], "pad_token_id": 7}
    assert torch.equal(ended := lm.generate(**inputs, **settings), model.generate(**inputs, **settings))
    assert ended.shape[1] < free.shape[1]


def test_the_penalty_leaves_out_left_padding_and_nothing_else(lm, model):
    """Rows are compared with themselves unpadded, as older releases of transformers penalise the padding."""
    ids, mask, starts = torch.arange(10, 31).view(3, 7), torch.ones(3, 7, dtype=torch.long), (0, 4, 2)
    mask[2, 4] = 0  # a hole, which does count
    for row, start in enumerate(starts):  # what is hidden is the token that the row would say first
        mask[row, :start] = 0
        first = model.generate(ids[row, None], attention_mask=mask[row, None])[0, 7]
        assert first not in ids[row]
        ids[row, mask[row] == 0] = first
    got = lm.generate(ids, mask, repetition_penalty=3.0)
    for row, start in enumerate(starts):
        alone = {"input_ids": ids[row, None, start:], "attention_mask": mask[row, None, start:]}
        assert torch.equal(got[row, start:], model.generate(**alone, repetition_penalty=3.0)[0])


def test_a_prompt_that_ends_in_padding(lm, model):
    ids = prompt(8).masked_fill(torch.arange(8) > 5, 0)
    assert torch.equal(text := lm.generate(ids), model.generate(ids))
    assert torch.equal(lm.generate(text), model.generate(text)), "its reply's keys must not be reused"


def test_the_streamer_sees_what_transformers_gives_it(lm, model):
    ours, theirs, ids = Recorder(), Recorder(), prompt(4)
    lm.generate(ids, streamer=ours)
    model.generate(ids, streamer=theirs)
    assert ours.seen == theirs.seen


def test_an_error_in_the_streamer_leaves_the_model_usable(lm, model):
    ids, streamer = prompt(4), Recorder()
    streamer.put = lambda tokens: streamer.seen.append(1 / (3 - len(streamer.seen)))
    with pytest.raises(ZeroDivisionError):
        lm.generate(ids, streamer=streamer)
    assert streamer.seen[-1] == "end" and torch.equal(lm.generate(ids), model.generate(ids))


def test_earlier_turns_are_not_computed_again(lm, model, prefilled):
    lm.generate([[2]], max_new_tokens=1)
    first = lm.generate(prompt(10))
    second = torch.cat([first, prompt(5)], 1)
    edited = torch.cat([second[:, :6], second[:, 6:] % 97 + 3], 1)
    for ids in second, second, edited:
        assert torch.equal(lm.generate(ids), model.generate(ids))
    assert prefilled == [1, 10, 1 + 5, 1, 24 - 6]


def test_a_new_length_builds_nothing_and_a_token_is_one_submit(lm, device):
    lm.generate(prompt(2))
    built, submits = device.pipelines.built, []
    for length, count in (1, 3), (17, 3), (30, 10):
        before = device.queue.submitted
        lm.generate(prompt(length), max_new_tokens=count)
        submits.append(device.queue.submitted - before)
    assert device.pipelines.built == built and submits[2] - submits[1] == 7


def test_steps_share_the_weights_and_write_the_cache_in_place(lm, model):
    lm.logits(prompt(3, batch=3))  # whose cache the next size replaces
    lm.logits(prompt(3, batch=2))
    programs = list(lm._executable.entry_points.values())
    states = {weight for program in programs for weight in program.states}
    weights = [held for weight, held in lm._executable.budgets[0].residents.items() if weight not in states]
    assert sum(x.memory.size for x in weights) < 1.02 * 4 * model.num_parameters()
    for compute in (compute for program in programs for compute in program.computes):
        for node in compute.recording({"s0": 2}).nodes:
            assert node.label in ("scatter", "attention") or all(
                x.type.shape[2:] != (40, 8) for x in node.arguments
            )


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.slow
def test_attention_reads_no_further_than_the_text(model, precision):
    lm, ids = pumice.CausalLM(model, max_length=300, precision=precision), prompt(20)
    expected, session = lm.generate(ids), lm._session(1)
    for state in session._steps.cache:
        session._set(state, np.where(np.arange(300)[:, None] < 128, 0, np.full(state.shape, np.nan)))
    lm.generate([[2]], max_new_tokens=1)  # so that nothing is reused
    assert torch.equal(lm.generate(ids), expected)


def test_sampling_follows_the_seed(lm):
    ids, settings = (
        prompt(4),
        {"do_sample": True, "temperature": 1.5, "top_p": 0.95, "repetition_penalty": 1.1},
    )
    texts = [lm.generate(ids, seed=seed, **settings).tolist() for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    again = [(torch.manual_seed(seed), lm.generate(ids, **settings).tolist())[1] for seed in (1, 1, 2)]
    assert again[0] == again[1] != again[2]
    for narrow in {"top_k": 1}, {"top_p": 0.0}, {"temperature": 1e-5}:
        assert torch.equal(lm.generate(ids, do_sample=True, **narrow), lm.generate(ids))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 200, 1, 0), (0.6, 12, 1, 0), (1.7, 200, 0.5, 0), (2, 30, 0.8, 0), (2, 200, 0.9, 0.2)],
)
def test_tokens_are_drawn_with_transformers_probabilities(device, temperature, top_k, top_p, min_p):
    draws, scores = 2000, (torch.randn(1, 200) * 2).round(decimals=1) + torch.arange(200) * 1e-4
    given = [
        np.repeat(scores.numpy(), draws, 0),
        *map(np.array, (np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p))),
    ]
    given.append((np.arange(draws, dtype=np.float32)[:, None] + 0.5) / draws)
    inputs = [Value(ops.Input(str(at)), [], DType.of(x.dtype), x.shape) for at, x in enumerate(given)]
    graph = Graph(tuple(inputs), (sampling.sampled(*inputs),))
    executable = Executable([DeviceBudget(device)])
    (tokens,) = executable.add("sample", graph, {}).run(given, {}, on_device=False)
    for warp in (
        hf.TemperatureLogitsWarper(float(temperature)),
        hf.TopKLogitsWarper(top_k),
        hf.TopPLogitsWarper(top_p),
        hf.MinPLogitsWarper(min_p),
    ):
        scores = warp(None, scores)
    shares, expected = np.bincount(tokens[:, 0], minlength=200) / draws, scores.softmax(1)[0].numpy()
    assert np.abs(shares - expected).max() <= 1.01 / draws and not shares[expected == 0].any()


@pytest.mark.parametrize(
    ("ids", "settings", "cause"),
    [
        (prompt(41), {}, "the prompt has 41 tokens, and max_length=40"),
        (prompt(35), {"max_new_tokens": 6}, "35 tokens of prompt and 6 new ones do not fit"),
        (prompt(3), {"num_beams": 4}, "does not implement num_beams"),
        (prompt(3), {"negative_prompt_ids": [[1]]}, "does not implement negative_prompt_ids"),
        (prompt(3), {"do_sample": True, "temperature": 0}, "temperature: got 0.*do_sample=False"),
        (prompt(3), {"do_sample": True, "top_p": 2}, "top_p: got 2"),
        (prompt(3), {"max_new_tokens": 0}, "max_new_tokens: got 0"),
        (prompt(3), {"seed": "a"}, "seed"),
        (prompt(3), {"attention_mask": [[1]]}, r"attention_mask: got the shape \[1, 1\]"),
        (prompt(3)[0], {}, r"got int64\[3\], expected integers as \[batch, tokens\]"),
        (prompt(0), {}, r"got int64\[1, 0\]"),
        ([[1, 2], [3]], {}, "rows differ in length"),
    ],
)
def test_bad_arguments(lm, ids, settings, cause):
    with pytest.raises(pumice.InputError, match=cause):
        lm.generate(ids, **settings)


def test_limits_and_bad_tokens(lm, model):
    assert lm.generate(prompt(35)).shape == (1, 40), "a default gives way"
    with pytest.raises(pumice.InputError, match="41 tokens"):
        lm.logits(prompt(41))
    for call in lm.generate, lm.logits:
        with pytest.raises(IndexError):
            call([[5, 100]])
    assert lm.generate([[5, 9]]).tolist() == model.generate(torch.tensor([[5, 9]])).tolist()


@pytest.mark.slow
def test_a_config_that_asks_for_more_is_refused_until_overridden():
    model = small("llama")
    model.generation_config.update(num_beams=2, min_p=0.1, do_sample=True)
    lm = pumice.CausalLM(model, 8)
    with pytest.raises(pumice.InputError, match="pass num_beams=None"):
        lm.generate([[3]], do_sample=False)
    assert lm.generate([[3]], num_beams=None, do_sample=False, eos_token_id=None).shape == (1, 8)


@pytest.mark.slow
def test_an_overflow_is_an_error_and_spoils_no_later_call():
    model = small("llama")
    model.model.embed_tokens.weight.data[50] = torch.nan
    lm, ids = pumice.CausalLM(model, 24, precision="fp16"), torch.tensor([[4, 5]])
    expected = lm.generate(ids, max_new_tokens=3)
    with pytest.raises(pumice.PumiceError, match="logits are NaN"):
        lm.generate([[9] * 8 + [50]])
    assert torch.equal(lm.generate(ids, max_new_tokens=3), expected)


@pytest.mark.slow
def test_a_saved_model_generates_without_torch(lm, tmp_path):
    lm.save(path := tmp_path / "lm.pumice")
    ids, settings = [[5, 6, 7], [0, 8, 9]], {"do_sample": True, "seed": 3}
    code = f"import pumice; print(pumice.load(sys.argv[1]).generate({ids}, **{settings}).tolist())"
    assert (
        python_without(["torch", "transformers"], code, path).stdout
        == f"{lm.generate(ids, **settings).tolist()}\n"
    )
    assert_same(pickle.loads(pickle.dumps(lm)).logits(ids := prompt(6)), lm.logits(ids))
    fails("use `pumice chat`", "bench", path)
    fails("--tokenizer", "chat", path, "-p", "hello")
    assert succeeds("inspect", path, "--json")["language_model"]["max_length"] == 40


def test_a_version_1_language_model_still_loads():
    assert pumice.load(SAVED).generate([[5, 6, 7]], max_new_tokens=8).tolist() == [
        [5, 6, 7, 92, 92, 71, 71, 79, 79, 76, 70]
    ]  # eager's


def test_a_version_1_language_model_does_not_penalise_padding():
    lm, settings = pumice.load(SAVED), {"max_new_tokens": 4, "repetition_penalty": 5.0}
    alone = lm.generate([[5, 6, 7]], **settings)[0].tolist()
    padded = lm.generate([[alone[3], 5, 6, 7]], [[0, 1, 1, 1]], **settings)[0].tolist()
    assert padded[1:] == alone


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    save_chat_model(model, path := tmp_path_factory.mktemp("a modèl"))
    return path


@pytest.mark.slow
def test_chat_with_a_folder_and_with_a_saved_file(folder, model, monkeypatch, capsys, tmp_path):
    tokenizer, messages = hf.AutoTokenizer.from_pretrained(folder), []
    for text in "w5 w6", "w7":
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        reply = model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
    expected = f"{messages[1]['content']}\n{messages[3]['content']}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 w6\n\nw7\nw8 w9 w10\n"))
    printed = succeeds("chat", folder, "--max-new-tokens", 5, "--max-length", 24, "--precision", "fp32")
    said = capsys.readouterr().err
    assert printed.startswith(expected) and said.count("tokens/s") == 3 and "oldest turn is forgotten" in said
    pumice.CausalLM(hf.AutoModelForCausalLM.from_pretrained(folder), 24).save(path := tmp_path / "lm.pumice")
    assert str(folder.parent).encode() not in path.read_bytes()
    given = "chat", path, "-p", "w5 w6", "--max-new-tokens", 5
    assert (
        python_without(["torch"], "from pumice.cli import main; main()", *given).stdout
        == expected.splitlines(True)[0]
    )
    fails("already", "chat", path, "--quantize", "int4")
    fails("No such file", "chat", tmp_path / "gone.pumice")


def test_a_few_logits_need_no_room_for_many():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8192, n_embd=8, n_layer=1, n_head=1)).eval()
    lm, ids = pumice.CausalLM(model, 512, memory_limit=8 << 20), prompt(512)
    assert_same(lm.logits(ids[:, :4]), model(ids[:, :4]).logits)
    assert_same(lm.logits(ids[:, :40]), model(ids[:, :40]).logits)
    with pytest.raises(pumice.OutOfMemoryError):
        lm.logits(ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_after_a_long_prompt_workgroups_share_the_keys(monkeypatch, restrict, name):
    restrict(software=False, cores=16, matrix_shapes=(), max_threads=128)
    for module in session, split_keys:
        monkeypatch.setattr(module, "MANY_KEYS", 8)
    monkeypatch.setattr(by_row, "_VECTORS_IN_FLIGHT", 1)
    model, ids = small(name), prompt(30)
    lm, settings = pumice.CausalLM(model, max_length=40), {"max_new_tokens": 9, "eos_token_id": None}
    assert_same(lm.generate(ids, **settings), model.generate(ids, do_sample=False, **settings))
    *_, decode = lm._executable.entry_points.values()
    assert "partialattention" in {node.label for x in decode.computes for node in x.execute_nodes}
