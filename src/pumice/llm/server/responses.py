"""The JSON of replies, whole and in chunks, as OpenAI's API has it."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeAlias

from pumice.llm.server.choices import Delta
from pumice.llm.server.job import Job
from pumice.llm.server.protocol import Body, CompletionBody

Json: TypeAlias = dict[str, Any]
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity, so OpenAI gives this."""


class Writer(ABC):
    prefix: ClassVar[str]
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: Body, model: str, job: Job, bytes_of: Callable[[int], bytes]) -> None:
        self._body, self._job, self._bytes_of = body, job, bytes_of
        self._header = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = body.stream_options is not None and body.stream_options.include_usage

    def whole(self, deltas: Iterable[Delta]) -> Json:
        parts = [[Delta(at, self._echo(at))] for at in range(len(self._job.tasks))]
        for delta in deltas:
            parts[delta.index].append(delta)
        choices = [self._choice(_joined(x), is_chunk=False) for x in parts]
        return self._header | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return [self.chunk(Delta(at, text)) for at in range(len(self._job.tasks)) if (text := self._echo(at))]

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(delta, is_chunk=True)])

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._streams_usage else []

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._streams_usage else {}
        return self._header | {"object": self.chunk_kind, "choices": choices} | usage

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        is_scored = self._job.tasks[delta.index].params.top_logprobs is not None
        logprobs = self._logprobs(delta) if is_scored else None
        content = self._content(delta, is_chunk)
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._job.generations[:: self._body.n]
        prompt, new = sum(x.prompt_length for x in firsts), sum(x.choice.tokens for x in self._job.tasks)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(x.reused for x in firsts)}}

    def _echo(self, index: int) -> str:
        return (
            self._job.tasks[index].prompt_text
            if isinstance(self._body, CompletionBody) and self._body.echo
            else ""
        )

    def _token(self, token: int) -> str:
        return self._bytes_of(token).decode(errors="backslashreplace")

    @abstractmethod
    def _content(self, delta: Delta, is_chunk: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class CompletionWriter(Writer):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, delta: Delta, is_chunk: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        start = len(self._job.tasks[delta.index].prompt_text)
        return {
            "tokens": [self._token(x.token) for x in delta.scored],
            "token_logprobs": [max(x.logprobs.chosen, _LEAST_LOGPROB) for x in delta.scored],
            "top_logprobs": [
                {self._token(token): max(x, _LEAST_LOGPROB) for token, x in [*top, (chosen_token, chosen)]}
                for chosen_token, (chosen, top), _ in delta.scored
            ],
            "text_offset": [start + x.offset for x in delta.scored],
        }


class ChatWriter(Writer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": at} | opening]) for at in range(len(self._job.tasks))]

    def _content(self, delta: Delta, is_chunk: bool) -> Json:
        calls = [
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            | ({"index": at} if is_chunk else {})
            for at, call in enumerate(delta.calls)
        ]
        called = {"tool_calls": calls} if calls else {}
        if is_chunk:
            return {"delta": ({"content": delta.text} if delta.text else {}) | called}
        content = None if calls and not delta.text.strip() else delta.text
        return {"message": {"role": "assistant", "content": content, "refusal": None} | called}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._entry(token, chosen) | {"top_logprobs": [self._entry(*x) for x in top]}
            for token, (chosen, top), _ in delta.scored
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._token(token),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(self._bytes_of(token)),
        }


def _joined(deltas: Sequence[Delta]) -> Delta:
    text, scored, last = "".join(x.text for x in deltas), [y for x in deltas for y in x.scored], deltas[-1]
    return Delta(last.index, text, scored, last.calls, last.finish_reason)
