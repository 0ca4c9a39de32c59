"""`pumice chat`."""

import io
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pumice.cli import options
from pumice.cli.language_models import early_tokenizer, loader
from pumice.cli.terminal import one_line, printable
from pumice.errors import InputError

if TYPE_CHECKING:
    from pumice.llm.model import CausalLM


def chat(
    model: options.LanguageModel,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="Answer this, and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 512,
    temperature: Annotated[
        float | None,
        typer.Option(min=0, help="0 is greedy. By default the model's generation config decides."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    tokenizer: options.Tokenizer = None,
    max_length: options.MaxLength = None,
    precision: options.LanguagePrecisionName = None,
    quantize: options.Quantize = None,
    device: options.DevicesOption = None,
    memory_limit: options.MemoryLimit = None,
    offload: options.Offload = False,
    kv_cache: options.KvCache = None,
) -> None:
    """Talk to a language model. Each line is a message; Ctrl-C stops a reply, and Ctrl-D ends the chat.

    On Windows, Ctrl-Z and Enter end it.

    A saved file needs no PyTorch, and keeps the length, precision and quantisation that it was saved with.

    \b
    Example:
      pumice chat HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
    """
    from pumice.llm import tokenizing

    for name, text in ("--prompt", prompt), ("--system", system):
        _check_text(name, text or "", sys.getfilesystemencoding())
    words = early_tokenizer(model, tokenizer)
    placement = {"device": device or None, "memory_limit": memory_limit, "offload": offload}
    lm = loader(model, max_length, precision, quantize, kv_cache, **placement)()
    words = words or tokenizing.tokenizer_of(lm._about)
    sampling: dict[str, Any] = (
        {} if temperature is None else {"do_sample": temperature > 0, "temperature": temperature}
    )
    conversation = _Conversation(lm, words, system, max_new_tokens, sampling | {"seed": seed})
    for message in _typed() if prompt is None else [prompt]:
        try:
            if prompt is None:
                _check_text("the message", message, sys.stdin.encoding)
            conversation.answer(message)
        except InputError as error:
            if prompt is not None or not sys.stdin.isatty():
                raise
            print(f"pumice: {one_line(error)}", file=sys.stderr)


def _check_text(name: str, text: str, encoding: str) -> None:
    """Python keeps a byte that it cannot decode as a lone surrogate, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid {encoding.upper()}, at character {error.start + 1}; convert it"
        ) from error


def _typed() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors == "strict":
        sys.stdin.reconfigure(errors="surrogateescape")  # or a bad byte would lose the lines around it
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip():
                yield message


class _Conversation:
    def __init__(
        self, lm: "CausalLM", tokenizer: Any, system: str | None, most: int, settings: dict[str, Any]
    ) -> None:
        self._lm, self._tokenizer, self._most, self._settings = lm, tokenizer, most, settings
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        if not tokenizer.chat_template:
            print("pumice: this model has no chat template, so it will continue your text", file=sys.stderr)

    def answer(self, message: str) -> None:
        turns, capacity = [*self._turns, {"role": "user", "content": message}], self._lm.max_length
        while len(ids := self._encode(turns)) + min(self._most, capacity // 4) > capacity and len(turns) > 1:
            turns = turns[2:]
            print("pumice: the chat is too long, so its oldest turn is forgotten", file=sys.stderr)
        printer, most = _Printer(self._tokenizer), max(min(self._most, capacity - len(ids)), 1)
        with suppress(KeyboardInterrupt):
            self._lm.generate(
                [ids], [[1] * len(ids)], streamer=printer, max_new_tokens=most, **self._settings
            )
        print(printer.speed(), file=sys.stderr)
        self._turns = [*turns, {"role": "assistant", "content": printer.text}]

    def _encode(self, turns: list[dict[str, str]]) -> list[int]:
        from pumice.llm.tokenizing import chat_text, encoded

        return encoded(self._tokenizer, chat_text(self._tokenizer, [*self._opening, *turns]), is_chat=True)


class _Printer:
    """A streamer. Its first tokens are the prompt."""

    def __init__(self, tokenizer: Any) -> None:
        from pumice.llm.streaming import TextStream

        self._stream, self.text = TextStream(tokenizer), ""
        self._times: list[float] = []

    def put(self, tokens: Any) -> None:
        self._times.append(time.perf_counter())
        if len(self._times) > 1:
            self._show(self._stream.step(tokens.item()))

    def end(self) -> None:
        self._show(self._stream.flush())
        print(flush=True)

    def speed(self) -> str:
        count, times = len(self._times) - 1, self._times
        if count < 1:
            return "[stopped]"
        rate = (count - 1) / (times[-1] - times[1]) if count > 1 else 1 / (times[1] - times[0])
        return f"[{rate:.1f} tokens/s; {count} in all, the first after {times[1] - times[0]:.2f} s]"

    def _show(self, piece: str) -> None:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        self.text += piece
