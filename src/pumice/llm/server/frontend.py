"""From a request's body to work for the engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from pumice.errors import InputError
from pumice.llm import tokenizing
from pumice.llm.engine.params import Constraint, SamplingParams
from pumice.llm.model import CausalLM
from pumice.llm.server.choices import CallReader, Choice
from pumice.llm.server.errors import invalid
from pumice.llm.server.grammars import Grammars
from pumice.llm.server.prompts import prompt_of
from pumice.llm.server.protocol import Body, ChatBody, CompletionBody
from pumice.llm.server.tool_format import format_of
from pumice.llm.streaming import TextStream


@dataclass(frozen=True)
class Task:
    """For one choice."""

    prompt: list[int]
    params: SamplingParams
    choice: Choice
    prompt_text: str = ""


class Frontend:
    """What stays the same when the model is loaded again. Its methods may take long, in any thread."""

    def __init__(self, lm: CausalLM, tokenizer: Any) -> None:
        self._tokenizer = tokenizer = tokenizer or tokenizing.tokenizer_of(lm._about)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"tokenizer: got a {type(tokenizer).__name__}, expected a fast one of transformers"
            )
        self.context, self._vocabulary = lm.max_length, lm._shapes.vocabulary
        eos = lm._about.generation.get("eos_token_id", tokenizer.eos_token_id)
        self._eos = frozenset(
            x for x in np.ravel([] if eos is None else eos).tolist() if 0 <= x < self._vocabulary
        )
        self._most_characters = self.context * (1 + max(map(len, tokenizer.get_vocab())))
        self._format = format_of(tokenizer, self._eos)
        written = self._format.write([]) + self._format.middle + (self._format.separator or "")
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token: x.content for token, x in added if x.special and x.content in written}
        self._grammars: Grammars | ValueError
        try:
            self._grammars = Grammars(tokenizer, self._vocabulary, self._eos)
        except ValueError as error:
            self._grammars = error
        self.bytes_of = lru_cache(maxsize=None)(self._bytes_of)
        tokenizing.encoded(tokenizer, "", False)  # which turns truncation off, before any thread needs it so

    def tasks(self, body: Body) -> list[Task]:
        if isinstance(body, ChatBody):
            return self._chat(body)
        assert isinstance(body, CompletionBody)
        tasks: list[Task] = []
        for given in body.prompts:
            prompt = self._tokens(given, "prompt")
            text = given if isinstance(given, str) else self._tokenizer.decode(prompt)
            is_default = "max_tokens" not in body.model_fields_set
            most = self._new_tokens(prompt, None if is_default else body.max_tokens, "prompt")
            for number in range(body.n):
                params = self._params(body, number, min(most, body.max_tokens), body.logprobs, None)
                choice = Choice(len(tasks), TextStream(self._tokenizer, prompt), body.stops, None)
                tasks.append(Task(prompt, params, choice, text))
        return tasks

    def _chat(self, body: ChatBody) -> list[Task]:
        try:
            prompt = self._tokens(prompt_of(body, self._tokenizer, self._format), "messages")
        except InputError as error:
            raise invalid("messages", str(error)) from None
        most = self._new_tokens(prompt, body.max_completion_tokens or body.max_tokens, "messages")
        names, tasks = [x.name for x in body.callable_functions()[0]], []
        constraint, top = (
            self._constraints(body, bool(names)),
            (body.top_logprobs or 0) if body.logprobs else None,
        )
        for number in range(body.n):
            reader = CallReader(self._format, names, self._special) if names else None
            choice = Choice(number, TextStream(self._tokenizer), body.stops, reader)
            tasks.append(Task(prompt, self._params(body, number, most, top, constraint()), choice))
        return tasks

    def _constraints(self, body: ChatBody, may_call: bool) -> Callable[[], Constraint | None]:
        if not may_call and body.schema_of_reply is None:
            return lambda: None
        if isinstance(self._grammars, ValueError):
            param = "tools" if may_call else "response_format"
            raise invalid(
                param, f"it cannot be enforced with this model: {self._grammars}", "unsupported_parameter"
            )
        return self._grammars.constraints(body, self._format)

    def _tokens(self, given: str | Sequence[int], param: str) -> list[int]:
        if isinstance(given, str) and len(given) > self._most_characters:  # tokenizing it would take long
            raise self._too_long(param, f"it has {len(given)} characters")
        tokens = (
            tokenizing.encoded(self._tokenizer, given, param == "messages")
            if isinstance(given, str)
            else list(given)
        )
        if not tokens and self._tokenizer.bos_token_id is not None:
            tokens = [self._tokenizer.bos_token_id]
        if not tokens:
            raise invalid(param, "it is empty")
        self._check_known(tokens, param)
        return tokens

    def _new_tokens(self, prompt: Sequence[int], wanted: int | None, param: str) -> int:
        if len(prompt) + (1 if wanted is None else wanted) > self.context:
            raise self._too_long(
                param, f"it has {len(prompt)} tokens, and the reply needs {wanted or 1} more"
            )
        return self.context - len(prompt) if wanted is None else wanted

    def _too_long(self, param: str, why: str) -> Exception:
        limit = f"This model's maximum context length is {self.context} tokens"
        return invalid(param, f"{why}. {limit}, as --max-length set it.", "context_length_exceeded")

    def _check_known(self, tokens: Sequence[int], param: str) -> None:
        if unknown := [x for x in tokens if not 0 <= x < self._vocabulary]:
            raise invalid(param, f"the model has {self._vocabulary} tokens, and {unknown[0]} is none of them")

    def _params(
        self,
        body: Body,
        number: int,
        new_tokens: int,
        top_logprobs: int | None,
        constraint: Constraint | None,
    ) -> SamplingParams:
        bias = {int(token): x for token, x in body.logit_bias.items()}
        self._check_known(list(bias), "logit_bias")
        draws = np.random.default_rng(None if body.seed is None else [body.seed % 2**64, number])
        return SamplingParams(
            draws.random(new_tokens, np.float32),
            eos=() if body.ignore_eos else self._eos,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=bias,
            constraint=constraint,
            top_logprobs=top_logprobs,
        )

    def _bytes_of(self, token: int) -> bytes:
        """A token may be part of a character."""
        if isinstance(self._grammars, ValueError):
            return str(self._tokenizer.decode([token])).encode()
        return self._grammars.tokenizer.decode_bytes([token])
