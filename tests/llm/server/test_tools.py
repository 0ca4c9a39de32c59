"""Replies that follow a JSON schema, and calls of tools. The model is random, so the grammar does it all."""

import json

import jsonschema
import openai
import pytest
from openai.types.chat import ChatCompletion
from support import serving

from pumice.llm.engine.engine import Output
from pumice.llm.server.choices import CallReader, Choice
from pumice.llm.server.grammars import Grammars
from pumice.llm.server.prompts import prompt_of
from pumice.llm.server.protocol import ChatBody
from pumice.llm.server.tool_format import GENERIC, Call, ToolFormat, format_of
from pumice.llm.streaming import TextStream

SCHEMA = {
    "type": "object",
    "properties": {
        "stone": {"enum": ["軽石", "basalt"]},
        "grams": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "required": ["stone", "grams"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weigh", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "wait"}},
]
WEIGH = Call("weigh", '{"stone": "basalt", "grams": 7}')
BARE = ToolFormat('{"name": "', '", "parameters": ', "}", None)
OWN = ToolFormat("<call>", ":", "</call>", "</call><call>")


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def body(**fields):
    fields = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | fields
    return ChatBody.parse(json.dumps(fields).encode())


def test_every_choice_follows_the_schema(client):
    reply = client.chat("Hi", response_format=formatted(SCHEMA), n=6, temperature=1.5, seed=0)
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert {x.finish_reason for x in reply.choices} == {"stop"} and len(
        {x.message.content for x in reply.choices}
    ) > 1
    closing = {serving.tokenizer().convert_tokens_to_ids("}"): 100}
    assert (
        client.chat("Hi", response_format={"type": "json_object"}, logit_bias=closing)
        .choices[0]
        .message.content
        == "{}"
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "stone"},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"$ref": "#/nowhere"},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(client, schema):
    with pytest.raises(openai.BadRequestError, match="response_format: its schema cannot be enforced"):
        client.chat("Hi", response_format=formatted(schema))


def test_a_call_that_is_required_and_its_result(client):
    named = {"type": "function", "function": {"name": "weigh"}}
    reply = client.chat("Hi", tools=TOOLS, tool_choice=named)
    ChatCompletion.model_validate(reply.to_dict(), strict=True, extra="forbid")
    (call,), message = reply.choices[0].message.tool_calls, reply.choices[0].message
    assert (reply.choices[0].finish_reason, message.content, call.function.name) == (
        "tool_calls",
        None,
        "weigh",
    )
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    asked = [{"role": "user", "content": "Hi"}]
    with client.openai.chat.completions.stream(
        model="tiny", messages=asked, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False
    ) as stream:
        streamed = stream.get_final_completion().choices[0].message
    jsonschema.validate(streamed.tool_calls[0].function.parsed_arguments, SCHEMA)
    for said in message, streamed:
        result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
        after = client.chat([*asked, said, result], tools=TOOLS, max_tokens=1)
        assert after.usage.prompt_tokens > reply.usage.prompt_tokens + 20


def test_the_model_decides_to_call(client):
    """Token 3 opens a call, and is then the likeliest wherever it is allowed."""
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": {3: 100}, "max_tokens": 60}
    (called,), (unable,) = (client.chat("Hi", tool_choice=x, **fields).choices for x in ("auto", "none"))
    assert (called.finish_reason, len(called.message.tool_calls)) == ("tool_calls", 1)
    assert (unable.finish_reason, unable.message.tool_calls) == ("length", None)
    (free,) = client.chat("Hi", tools=TOOLS, max_tokens=5, logit_bias={3: -100, 2: -100}).choices
    assert free.message.content and not free.message.tool_calls
    (cut,) = client.chat("Hi", **fields | {"max_tokens": 3}).choices
    assert (cut.finish_reason, cut.message.tool_calls, cut.message.content[:6]) == ("length", None, "<call>")


def test_tools_beside_a_schema(client):
    fields = {"tools": TOOLS, "response_format": formatted(SCHEMA), "parallel_tool_calls": False}
    (called,), (answered,) = (client.chat("Hi", logit_bias={3: x}, **fields).choices for x in (100, -100))
    assert called.message.tool_calls
    jsonschema.validate(json.loads(answered.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (None, OWN),
        (
            '{% if not loop.first %}{{ raise_exception("One!") }}{% endif %}'
            '{"name": "{{ x.function.name }}", "parameters": {{ x.function.arguments | tojson }}}',
            BARE,
        ),
        (
            "<call>{{ x.function.name }}({{ x.function.arguments.values() | join }})",
            GENERIC,
        ),
        ("<call>{{ x.id }} {{ x.function.name }}:{{ x.function.arguments | tojson }}", GENERIC),
        ("", GENERIC),
    ],
)
def test_the_format_is_read_off_the_template(call, expected):
    usual = "<call>{{ x.function.name }}:{{ x.function.arguments | tojson }}</call>"
    assert (
        format_of(serving.tokenizer(serving.TEMPLATE.replace(usual, usual if call is None else call)), [2])
        == expected
    )


def test_a_template_that_knows_no_tools_gets_them_as_text():
    words = serving.tokenizer("{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}")
    calls = [{"id": "1", "function": WEIGH._asdict()}] * 2
    results = [{"role": "tool", "content": x} for x in "78"]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "tool_calls": calls},
        *results,
    ]
    prompt = prompt_of(body(messages=messages), words, format_of(words, [2]))
    assert prompt.startswith("[system] You can call") and '{"name": "wait"}' in prompt
    assert prompt.endswith(
        f"Be brief[assistant] {GENERIC.write([WEIGH] * 2)}"
        "[user] <tool_response>\n7\n</tool_response>\n<tool_response>\n8\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("format", "text", "calls"),
    [
        (GENERIC, "I < will <tool ", [WEIGH, Call("wait", "{}")]),
        (OWN, "the stone", [WEIGH, WEIGH]),
        (BARE, " ", [WEIGH]),
        (BARE, 'No: {"name": "pumice"}', []),
        (GENERIC, "almost <tool_", []),
    ],
)
def test_a_reply_that_a_real_model_would_write_is_allowed_and_read(words, format, text, calls):
    guide = Grammars(words, 310, [2]).constraints(body(), format)()
    reader = CallReader(format, ["weigh", "wait"], {3: "<call>", 4: "</call>"})
    choice, deltas, was_constrained = Choice(0, TextStream(words), [], reader), [], False
    for token in words(text + (format.write(calls) if calls else "")).input_ids:
        was_constrained |= guide.allowed() is not None
        guide.advance(token)  # which raises for a token that the grammar does not allow
        deltas.append(choice.add(Output(token)))
    guide.advance(2)
    deltas.append(choice.add(Output(2, finish="stop")))
    assert ("".join(x.text for x in deltas), deltas[-1].calls, was_constrained) == (text, calls, bool(calls))


def test_only_a_strict_function_needs_a_schema_that_can_be_enforced(client):
    function = {"name": "f", "parameters": {"properties": {"x": {"type": "array", "uniqueItems": True}}}}
    assert client.chat("Hi", tools=[{"type": "function", "function": function}], max_tokens=1).choices
    with pytest.raises(openai.BadRequestError, match="tools: its schema cannot be enforced"):
        client.chat("Hi", tools=[{"type": "function", "function": function | {"strict": True}}])
