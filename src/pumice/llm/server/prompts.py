"""From a chat's messages and tools to the text that the model continues."""

import json
from itertools import groupby
from typing import Any

from pumice.llm.server.errors import invalid
from pumice.llm.server.protocol import ChatBody, Message
from pumice.llm.server.tool_format import GENERIC, Call, ToolFormat
from pumice.llm.tokenizing import chat_text

_OFFER = "You can call these functions:\n{}\n\nTo call one, answer in this form:\n{}"


def prompt_of(body: ChatBody, tokenizer: Any, format: ToolFormat) -> str:
    offered = [] if body.tool_choice == "none" else body.tools
    tools = [x.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for x in offered]
    if format is not GENERIC:
        messages = [_for_template(x, at) for at, x in enumerate(body.messages)]
        return chat_text(tokenizer, messages, tools=tools or None)
    messages = []
    for is_result, run in groupby(body.messages, lambda x: x.role == "tool"):
        if is_result:  # as one turn, since many templates insist that turns alternate
            results = (f"<tool_response>\n{_text_of(x)}\n</tool_response>" for x in run)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += map(_with_calls_as_text, run)
    if tools:
        listed = "\n".join(json.dumps(x["function"], ensure_ascii=False) for x in tools)
        offer = _OFFER.format(listed, GENERIC.write([Call("NAME", '{"PARAMETER": "VALUE"}')]))
        messages[0]["content"] = f"{offer}\n\n{messages[0]['content']}"
    return chat_text(tokenizer, messages)


def _plain(message: Message) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    return (message.model_extra or {}) | {"role": role, "content": _text_of(message)}


def _text_of(message: Message) -> str:
    content = message.content or ""
    return content if isinstance(content, str) else "\n".join(x.text for x in content)


def _for_template(message: Message, position: int) -> dict[str, Any]:
    """Templates take a call's arguments as an object."""
    calls = [x.model_dump() for x in message.tool_calls]
    for at, call in enumerate(calls):
        try:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        except (ValueError, RecursionError) as error:
            param = f"messages[{position}].tool_calls[{at}].function.arguments"
            raise invalid(param, f"it is not JSON: {error}") from None
    return _plain(message) | ({"tool_calls": calls} if calls else {})


def _with_calls_as_text(message: Message) -> dict[str, Any]:
    calls = [Call(x.function.name, x.function.arguments) for x in message.tool_calls]
    return _plain(message) | {"content": _text_of(message) + (GENERIC.write(calls) if calls else "")}
