"""One choice of a reply, as its tokens become text, log probabilities and calls."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pumice.llm.engine.engine import Output
from pumice.llm.engine.sampler import Logprobs
from pumice.llm.server.tool_format import Call, ToolFormat
from pumice.llm.streaming import TextStream


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    offset: int
    """Of its text in the choice's."""


@dataclass
class Delta:
    index: int
    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None


class StopStrings:
    """Holds back the text that may be the beginning of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.is_met = stops, "", False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.is_met = "", True
            return text[: min(found)]
        free = _partial_match(text, self._stops)
        self.held = text[free:]
        return text[:free]


class CallReader:
    """Holds back the text from where calls may begin."""

    def __init__(self, format: ToolFormat, names: Collection[str], special: Mapping[int, str]) -> None:
        """`special` has the tokens of the format that decoding would leave out."""
        self._format, self._names, self.special = format, names, special
        self._held, self._may_begin = "", True

    def add(self, piece: str) -> str:
        text, trigger = self._held + piece, self._format.trigger
        if self._format.marker:
            free = text.index(trigger) if trigger in text else _partial_match(text, [trigger])
        else:
            self._may_begin &= trigger.startswith(text.lstrip()[: len(trigger)])
            free = 0 if self._may_begin else len(text)
        self._held = text[free:]
        return text[:free]

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls. One that was cut short stays text."""
        at = -1
        while (at := self._held.find(self._format.trigger, at + 1)) >= 0:
            if calls := self._format.read(self._held[at:], self._names):
                return self._held[:at], calls
        return self._held, []


class Choice:
    def __init__(
        self, index: int, stream: TextStream, stops: Sequence[str], reader: CallReader | None
    ) -> None:
        self._index, self._stream, self._stops, self._reader = index, stream, StopStrings(stops), reader
        self._scored: deque[Scored] = deque()
        self._decoded = self._released = self.tokens = 0
        self.is_finished = False

    def add(self, output: Output) -> Delta:
        """The output is no error, and the choice has not finished."""
        piece = self._piece(output)
        self._decoded += len(piece)
        text, stops = self._stops.add(piece), self._stops
        self.is_finished = output.finish is not None or stops.is_met
        delta = Delta(self._index, text + stops.held * self.is_finished)
        self._released += len(delta.text)
        is_whole = self.is_finished and not stops.is_met
        while self._scored and (is_whole or self._scored[0].offset < self._released):
            delta.scored.append(self._scored.popleft())
        if self._reader is not None:
            delta.text = self._reader.add(delta.text)
            if self.is_finished:
                rest, delta.calls = self._reader.finish()
                delta.text += rest
        if self.is_finished:
            is_cut = output.finish == "length" and not stops.is_met
            delta.finish_reason = "length" if is_cut else "tool_calls" if delta.calls else "stop"
        return delta

    def _piece(self, output: Output) -> str:
        token, piece = output.token, ""
        self.tokens += token is not None
        if token is not None and output.finish != "stop":
            if output.logprobs is not None:
                self._scored.append(Scored(token, output.logprobs, self._decoded))
            if self._reader is not None and token in self._reader.special:
                piece = self._stream.flush() + self._reader.special[token]
            else:
                piece = self._stream.step(token)
        return piece if output.finish is None else piece + self._stream.flush()


def _partial_match(text: str, wanted: Sequence[str]) -> int:
    """Where the longest end of the text starts that one of the `wanted` begins with."""
    ends = (at for at in range(len(text)) if any(x.startswith(text[at:]) for x in wanted))
    return next(ends, len(text)) if wanted else len(text)
