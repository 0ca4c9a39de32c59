"""How a model writes calls of tools, as its chat template shows."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.errors import InputError
from pumice.llm.tokenizing import chat_text

_MARKER = re.compile(r"\s*(<[^<>\s]+>|\[[A-Z_]+\])")
_NAME, _ARGUMENTS, _ID, _TEXT = "sample_function", {"sample_key": 1}, "sampleId0", "sample text"


class Call(NamedTuple):
    name: str
    arguments: str
    """As JSON."""


@dataclass(frozen=True)
class ToolFormat:
    """The calls are `opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing`."""

    opening: str
    middle: str
    closing: str
    separator: str | None
    """None if there can be only one call."""

    @property
    def marker(self) -> str | None:
        """What begins the calls, anywhere in a reply. Without one, they can only be the whole reply."""
        found = _MARKER.match(self.opening)
        return found[1] if found else None

    @property
    def trigger(self) -> str:
        """The part of the opening by which calls are recognised."""
        return self.marker or self.opening

    def write(self, calls: Sequence[Call]) -> str:
        return self.opening + (self.separator or "").join(self.middle.join(x) for x in calls) + self.closing

    def read(self, text: str, names: Collection[str]) -> list[Call] | None:
        """None unless the text is calls and nothing else."""
        calls, lead = [], self.opening
        head = re.compile(f"({'|'.join(map(re.escape, names))}){re.escape(self.middle)}")
        while text.startswith(lead) and (found := head.match(text, len(lead))):
            try:
                _, end = json.JSONDecoder().raw_decode(text, found.end())
            except (ValueError, RecursionError):
                return None
            calls.append(Call(found[1], text[found.end() : end]))
            text, lead = text[end:], self.separator or self.opening
            if text.strip() == self.closing.strip():
                return calls
        return None


GENERIC = ToolFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    "}\n</tool_call>",
    '}\n</tool_call>\n<tool_call>\n{"name": "',
)
"""For a model whose template has none that can be read. The prompt explains it."""


def format_of(tokenizer: Any, eos: Collection[int]) -> ToolFormat:
    """Has the template write out sample calls. Its format counts if the arguments are JSON there."""
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    schema = {"type": "object", "properties": {"sample_key": {"type": "integer", "description": "A number"}}}
    tools = [
        {"type": "function", "function": {"name": _NAME, "description": "A sample", "parameters": schema}}
    ]
    ends, arguments = [tokenizer.convert_ids_to_tokens(x) for x in eos], re.escape(json.dumps(_ARGUMENTS))

    def rendered(**reply: Any) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": ""} | reply]
        return chat_text(tokenizer, messages, tools=tools, add_generation_prompt=False)

    def reply_with(count: int) -> str:
        text = rendered(tool_calls=[call] * count)
        text = text[len(head) :] if text.startswith(head) else ""
        cuts = [text.index(end) for end in ends if end and end in text]
        return (text[: min(cuts)] if cuts else text.removesuffix(tail)).strip()

    try:
        head, _, tail = rendered(content=_TEXT).partition(_TEXT)
        one = re.fullmatch(f"(.+?){_NAME}(.+?){arguments}(.*)", reply_with(1), re.DOTALL)
    except InputError:
        return GENERIC
    if one is None or _NAME not in head or _ID in one[0] or not (_MARKER.match(one[1]) or one[1][0] in "{["):
        return GENERIC
    opening, middle, closing = one.groups()
    body, two = re.escape(_NAME + middle) + arguments, None
    with suppress(InputError):
        two = re.fullmatch(
            f"{re.escape(opening)}{body}(.+?){body}{re.escape(closing)}", reply_with(2), re.DOTALL
        )
    return ToolFormat(opening, middle, closing, two[1] if two else None)
