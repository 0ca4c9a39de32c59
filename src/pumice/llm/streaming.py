"""A reply's text, piece by piece as its tokens arrive."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT = 8


class TextStream:
    """No piece holds part of a character, and none takes back an earlier one."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = ()) -> None:
        """The pieces continue the text of the `prompt`, if there is one."""
        self._tokenizer, context = tokenizer, list(prompt[-_CONTEXT:])
        self._previous = [] if context and self._decode(context).endswith("\ufffd") else context
        """The tokens of the last piece, which decide whether the next begins with a space."""
        self._stream = DecodeStream(self._previous, skip_special_tokens=True)
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        self._pending.append(token)
        if not hasattr(self._tokenizer, "backend_tokenizer"):  # no stream decoder, so all waits for `flush`
            return ""
        try:
            piece = self._stream.step(self._tokenizer.backend_tokenizer, token)
        except Exception:
            # With byte fallback, one stray byte turns a whole run of bytes into U+FFFD, even characters that
            # were given out already. The library then raises a bare Exception, and its stream is of no use.
            self._stream = DecodeStream(self._pending, skip_special_tokens=True)
            return self.flush()
        if piece is not None:
            self._previous, self._pending = self._pending, []
        return piece or ""

    def flush(self) -> str:
        """What the stream has held back. A character that was cut short is U+FFFD, as in `decode`."""
        before, after = self._decode(self._previous), self._decode(self._previous + self._pending)
        piece = after.removeprefix(before) if after.startswith(before) else self._decode(self._pending)
        self._previous, self._pending = self._pending, []
        return piece

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
