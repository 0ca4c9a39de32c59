"""Constrained decoding by llguidance: JSON schemas, and calls of tools."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, hf

from pumice.errors import InputError
from pumice.ir import Array
from pumice.llm.server.errors import invalid
from pumice.llm.server.protocol import ChatBody, Function, Tool
from pumice.llm.server.tool_format import ToolFormat

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free white space, a model can write it until its tokens run out."""
_LIMITS = LLParserLimits(verbose_errors=False)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: Collection[int]) -> None:
        """Raises `ValueError` for a tokenizer that llguidance cannot read."""
        if not eos:
            raise ValueError("the model has no token that ends a text")
        self.tokenizer = hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), list(eos))
        self.words = -(-vocabulary // 32)
        added = tokenizer.get_added_vocab()
        self._special = {
            text: token for text, token in added.items() if self.tokenizer.is_special_token(token)
        }

    def constraints(self, body: ChatBody, format: ToolFormat) -> Callable[[], "Guide"]:
        """Makes one for each choice."""
        (functions, must_call), schema = body.callable_functions(), body.schema_of_reply
        is_lazy = schema is None and not must_call
        rules = []
        if schema is not None and not must_call:
            rules.append(reply := _json_rule(schema))
            self._matcher(f"start: {reply}", "response_format")
        definitions = [f"arguments_{at}: {self._arguments(x)}" for at, x in enumerate(functions)]
        if functions:
            named = (
                f"{self._literal(x.name + format.middle)} arguments_{at}" for at, x in enumerate(functions)
            )
            definitions.append(f"call: {' | '.join(named)}")
            opening = format.opening.removeprefix(format.trigger) if is_lazy else format.opening
            is_parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
            more = f"({self._literal(format.separator)} call)*" if is_parallel and format.separator else ""
            rules.append(f"{self._literal(opening)} call {more} {self._literal(format.closing)}")
        definitions += [f"reply_{at}: {rule}" for at, rule in enumerate(rules)]
        start = " | ".join(f"reply_{at}" for at in range(len(rules)))
        matcher = self._matcher("\n".join([f"start: {start}", *definitions]), "tools")
        return lambda: Guide(self, matcher.deep_copy(), format if is_lazy else None)

    def _arguments(self, function: Function) -> str:
        """Unless it is strict, a schema that cannot be enforced allows any object."""
        schema = function.parameters or {"additionalProperties": False}
        rule = _json_rule({"type": "object"} | schema)
        if function.strict:
            self._matcher(f"start: {rule}", "tools")
        elif LLMatcher.validate_grammar_with_warnings(f"start: {rule}", self.tokenizer, limits=_LIMITS)[0]:
            return _json_rule({"type": "object"})
        return rule

    def _literal(self, text: str) -> str:
        """A special token matches only by its number."""
        inside = sorted((x for x in self._special if x in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, inside))})", text) if inside else [text]
        return " ".join(
            f"<[{self._special[x]}]>" if x in self._special else json.dumps(x, ensure_ascii=False)
            for x in parts
            if x
        )

    def _matcher(self, lark: str, param: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise invalid(
                param, f"its schema cannot be enforced: {_first_line(problems[0])}", "invalid_json_schema"
            )
        return matcher


class Guide:
    """The engine's `Constraint`. With a `lazy` format, the text is free until it begins a call."""

    def __init__(self, grammars: Grammars, matcher: LLMatcher, lazy: ToolFormat | None) -> None:
        self._grammars, self._matcher, self._lazy = grammars, matcher, lazy
        self._tail = b""

    def allowed(self) -> Array | None:
        if self._lazy is not None:
            return None
        mask = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(mask, np.int32)[: self._grammars.words]

    def advance(self, token: int) -> None:
        if self._lazy is None:
            self._matcher.consume_token(token)
            self._check()
            return
        tokenizer, trigger = self._grammars.tokenizer, self._lazy.trigger.encode()
        text = (self._tail + tokenizer.decode_bytes([token])).lstrip()
        before, found, after = text.partition(trigger)
        if found and (self._lazy.marker or not before):
            tokens = tokenizer.greedy_tokenize(after.decode(errors="replace")) if after else []
            if self._matcher.validate_tokens(tokens) == len(tokens):
                self._matcher.consume_tokens(tokens)
                self._lazy = None
                return
            text = b"?" + after
        self._tail = text[1 - len(trigger) :] if self._lazy.marker else text[: len(trigger)]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the schema cannot be enforced: {_first_line(self._matcher.get_error())}")


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _first_line(message: str) -> str:
    return re.sub(r"^at \d+\(\d+\): ", "", message.partition("\n")[0])[:300]
