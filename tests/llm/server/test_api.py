"""OpenAI's API, through the `openai` client, against eager PyTorch."""

import codecs
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion, Model, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from support import serving

from pumice.llm.server.protocol import ChatBody, CompletionBody

PROMPT, HELLO = "the light stone", [{"role": "user", "content": "the water"}]
ENDLESS = {"extra_body": {"ignore_eos": True}}


def eager(ids, count, adjust=lambda logits, new: logits):
    """Greedy tokens, with the model's own log probabilities at each."""
    new, scores = [], []
    with torch.no_grad():
        for _ in range(count):
            logits = serving.model()(torch.tensor([[*ids, *new]])).logits[0, -1]
            scores.append(logits.log_softmax(0))
            new.append(int(adjust(logits.clone(), new).argmax()))
    return new, scores


def text_of(words, tokens):
    return words.decode(tokens, skip_special_tokens=True)


def is_exactly(kind, reply):
    """The client takes anything. Its types, used strictly, do not."""
    return kind.model_validate(reply.to_dict(), strict=True, extra="forbid") is not None


def test_models_and_health(client):
    (listed,) = client.openai.models.list()
    assert Model.model_validate(listed.to_dict()).id == client.openai.models.retrieve("tiny").id == "tiny"
    assert client.raw("/health") == (200, {"status": "ok"})
    with pytest.raises(openai.NotFoundError, match="only the model tiny") as caught:
        client.complete(PROMPT, model="other")
    assert caught.value.code == "model_not_found"
    assert client.raw("/v1/embeddings", {})[0] == 404 and client.raw("/v1/completions")[0] == 405


def test_a_completion_has_sixteen_tokens_by_default(client, words):
    ids = words(PROMPT).input_ids
    reply, (tokens, _) = client.complete(PROMPT), eager(ids, 16)
    assert is_exactly(Completion, reply) and 2 not in tokens
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text_of(words, tokens), "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, 16, 22)
    assert client.complete(ids, echo=True).choices[0].text == PROMPT + reply.choices[0].text
    assert client.complete(PROMPT, echo=True, max_tokens=0).choices[0].text == PROMPT


def test_a_request_for_no_tokens_leaves_an_idle_engine_working(client, monkeypatch):
    engine = client.app.state.service.backend.engine
    serving.until(lambda: not engine._is_running)
    with monkeypatch.context() as patch:  # as if its thread, with nothing to do, had ended at once
        patch.setattr(engine, "submit", lambda _: None)
        assert client.complete(PROMPT, max_tokens=0).usage.completion_tokens == 0
    assert client.complete(PROMPT, max_tokens=2, timeout=30, **ENDLESS).usage.completion_tokens == 2


def test_a_chat_whole_and_streamed(client, words):
    ids = words.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    reply, expected = client.chat(HELLO, max_completion_tokens=20), text_of(words, eager(ids, 20)[0])
    assert is_exactly(ChatCompletion, reply) and reply.choices[0].message.content == expected
    parts = [{"role": "user", "content": [{"type": "text", "text": "the water"}]}]
    *chunks, last = client.chat(parts, max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert (
        all(is_exactly(ChatCompletionChunk, x) for x in (*chunks, last)) and len({x.id for x in chunks}) == 1
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(x.choices[0].delta.content or "" for x in chunks) == expected
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], len(ids), 20)


def test_the_end_of_the_text_and_of_the_context(client):
    ended = client.chat(HELLO, logit_bias={2: 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    full = client.chat("the" + " the" * 490, logit_bias={2: -100})
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_across_tokens(client, stream):
    text = client.complete(PROMPT, max_tokens=40, **ENDLESS).choices[0].text
    for at in 0, 7, 20:
        stop = text[at : at + 4]
        reply = client.complete(
            PROMPT, max_tokens=40, stop=[stop, text[:9] + "never"], stream=stream, **ENDLESS
        )
        choices = [x.choices[0] for x in reply] if stream else reply.choices
        assert ("".join(x.text for x in choices), choices[-1].finish_reason) == (
            text[: text.index(stop)],
            "stop",
        )
    assert client.complete(PROMPT, max_tokens=40, stop=text[-2:] + "x", **ENDLESS).choices[0].text == text


def test_choices_and_seeds(client):
    def texts(prompt, **fields):
        reply = client.complete(prompt, temperature=1, max_tokens=8, **fields, **ENDLESS)
        assert [x.index for x in reply.choices] == list(range(len(reply.choices)))
        return [x.text for x in reply.choices]

    three = texts(PROMPT, n=3, seed=-5)
    assert len(set(three)) == 3 and texts(PROMPT, seed=-5) == three[:1] != texts(PROMPT, seed=6)
    assert texts(["stone", PROMPT], n=3, seed=-5)[3:] == three and texts(PROMPT) != texts(PROMPT)
    assert texts(PROMPT, top_p=0) == [client.complete(PROMPT, max_tokens=8).choices[0].text]
    usage = client.complete([PROMPT, PROMPT], n=2, max_tokens=3).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (12, 12)


def test_penalties_and_biases(client, words):
    def adjust(logits, new):
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=len(logits))
        logits += 0.4 * counts - 0.7 * (counts > 0)
        logits[70] += 2.5
        return logits

    fields = {"frequency_penalty": -0.4, "presence_penalty": 0.7, "logit_bias": {70: 2.5}}
    tokens, _ = eager(words(PROMPT).input_ids, 60, adjust)
    assert len(set(tokens)) < len(tokens) and 70 in tokens
    assert client.complete(PROMPT, max_tokens=60, **fields, **ENDLESS).choices[0].text == text_of(
        words, tokens
    )


def test_logprobs(client, words):
    tokens, scores = eager(words.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"], 6)
    reply = client.chat(HELLO, max_tokens=6, logprobs=True, top_logprobs=20)
    content = reply.choices[0].logprobs.content
    assert is_exactly(ChatCompletion, reply) and len(content) == 6
    for entry, token, score in zip(content, tokens, scores, strict=True):
        assert entry.logprob == pytest.approx(score[token].item(), abs=1e-4)
        assert [x.logprob for x in entry.top_logprobs] == pytest.approx(
            score.topk(20).values.tolist(), abs=1e-4
        )
    written = bytes(byte for x in content for byte in x.bytes)
    assert written.decode(errors="replace") == reply.choices[0].message.content
    chunks = client.chat(HELLO, max_tokens=6, logprobs=True, top_logprobs=20, stream=True)
    streamed = [y for x in chunks if x.choices[0].logprobs for y in x.choices[0].logprobs.content]
    assert [x.bytes for x in streamed] == [x.bytes for x in content]


def test_logprobs_of_a_completion_are_the_models_own(client, words):
    stone, ids = words(" st").input_ids[0], words(PROMPT).input_ids
    _, scores = eager(ids, 2, lambda logits, _: torch.eye(len(logits))[stone])
    reply = client.complete(PROMPT, max_tokens=2, logprobs=1, logit_bias={stone: 100}, temperature=0.5)
    found = reply.choices[0].logprobs
    assert is_exactly(Completion, reply) and (found.tokens, found.text_offset) == ([" st"] * 2, [15, 18])
    assert found.token_logprobs == pytest.approx([x[stone].item() for x in scores], abs=1e-4)
    assert sorted(found.top_logprobs[0].values()) == pytest.approx(
        [scores[0][stone].item(), scores[0].max().item()], abs=1e-4
    )


def test_a_shared_prefix_is_not_computed_again(client):
    prompt = list(range(100, 150))
    first, second = (client.complete([*prompt, x], max_tokens=2).usage for x in (7, 8))
    assert [x.prompt_tokens_details.cached_tokens for x in (first, second)] == [0, 48]


@pytest.mark.slow
def test_fifty_overlapping_requests_give_what_each_gives_alone(client, words):
    draw = torch.Generator().manual_seed(0)
    shared = torch.randint(5, 300, (70,), generator=draw).tolist()
    lengths = torch.randint(1, 160, (50, 2), generator=draw).tolist()
    prompts = [
        shared[: at % 3 * 35] + torch.randint(5, 300, (n,), generator=draw).tolist()
        for at, (n, _) in enumerate(lengths)
    ]
    before = client.metrics()["preemptions_total"]
    with ThreadPoolExecutor(50) as pool:
        replies = list(
            pool.map(lambda x, n: client.complete(x, max_tokens=n[1], **ENDLESS), prompts, lengths)
        )
    for prompt, (_, count), reply in zip(prompts, lengths, replies, strict=True):
        ids = torch.tensor([prompt])
        expected = serving.model().generate(ids, max_new_tokens=count, eos_token_id=None)[0, len(prompt) :]
        assert reply.choices[0].text == text_of(words, expected)
    assert client.metrics()["preemptions_total"] > before


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 0}, "n"),
        ({"n": 100}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"stop": list("abcde")}, "stop"),
        ({"logit_bias": {"310": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"Num_beams": 2}, "Num_beams"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"modalities": ["audio"]}, "modalities[0]"),
    ],
)
def test_a_bad_field_is_named(client, fields, param):
    status, body = client.raw("/v1/chat/completions", {"messages": HELLO} | fields)
    assert (status, body["error"]["param"], body["error"]["type"]) == (400, param, "invalid_request_error")
    assert body["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "fields",
    [{"suffix": "x"}, {"best_of": 2}, {"echo": True, "logprobs": 0}, {"prompt": [-1]}, {"prompt": ""}],
)
def test_what_a_completion_cannot_honour_is_refused(client, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        client.complete(**{"prompt": PROMPT} | fields)
    assert caught.value.param == next(iter(fields))


def test_every_published_field_is_known_or_refused():
    def unknown(published, ours):
        return published.CompletionCreateParamsBase.__annotations__.keys() - ours.model_fields.keys()

    assert not unknown(completion_create_params, CompletionBody)
    assert unknown(chat_create_params, ChatBody) >= {"audio", "functions", "web_search_options"}
    for name in unknown(chat_create_params, ChatBody) | {"reasoning_effort"}:
        with pytest.raises(Exception, match=f"{name}: this server does not support it"):
            ChatBody.parse(json.dumps({"model": "", "messages": HELLO, name: "x"}).encode())


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{",
        b'{"model": "tiny", "prompt": "\xff"}',
        rb'{"model": "tiny", "prompt": "\ud800"}',
        b"[" * 9999,
    ],
)
def test_a_body_that_is_no_json_object(client, body):
    status, found = client.raw("/v1/completions", body)
    assert status == 400 and "JSON" in found["error"]["message"]


def test_a_byte_order_mark_and_nulls_change_nothing(client):
    fields = {"model": "tiny", "prompt": PROMPT, "temperature": 0, "stop": None, "n": None, "other": None}
    _, body = client.raw("/v1/completions", codecs.BOM_UTF8 + json.dumps(fields).encode())
    assert body["choices"][0]["text"] == client.complete(PROMPT).choices[0].text
