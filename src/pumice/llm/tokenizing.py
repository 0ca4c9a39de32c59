"""The tokenizer that a saved language model carries, so that the file is all that a chat needs."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pumice.archive import LanguageModel
from pumice.errors import FormatError, InputError, PumiceError
from pumice.ir.weight import Weight

_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")


def with_tokenizer(about: LanguageModel, tokenizer: Any, downloads: bool = False) -> LanguageModel:
    """Without one, it looks for the model's own."""
    if tokenizer is None and about.tokenizer is None and about.source:
        with suppress(PumiceError):
            tokenizer = published(about.source, local_files_only=not downloads)
    if tokenizer is not None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"tokenizer: got a {type(tokenizer).__name__}, expected a fast one of transformers"
            )
        parts = {name: getattr(tokenizer, name) for name in (*_SPECIAL, "chat_template")}
        text = json.dumps(parts | {"tokenizer": tokenizer.backend_tokenizer.to_str()})
        about = replace(about, tokenizer=Weight("tokenizer", np.frombuffer(text.encode(), np.uint8)))
    return (
        replace(about, source="") if Path(about.source).exists() else about
    )  # a path means nothing elsewhere


def tokenizer_of(about: LanguageModel, **options: Any) -> Any:
    if about.tokenizer is None:
        if not about.source:
            raise InputError("this model has no tokenizer; name one with --tokenizer")
        return published(about.source, **options)
    transformers = _transformers()
    from tokenizers import Tokenizer

    try:
        parts = json.loads(about.tokenizer.array.tobytes())
        settings = {name: parts[name] for name in (*_SPECIAL, "chat_template")}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(parts["tokenizer"]), **settings
        )
    except Exception as error:
        raise FormatError(f"the saved tokenizer cannot be read: {error}") from error


def published(name: str, **options: Any) -> Any:
    """From a hub or a folder."""
    transformers = _transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise InputError(f"Cannot load a tokenizer from {name}: {error}") from error
    if tokenizer.vocab_size <= len(
        tokenizer.all_special_ids
    ):  # what transformers makes of a folder without one
        raise InputError(f"{name} has no tokenizer; name one with --tokenizer")
    return tokenizer


def chat_text(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    """The prompt for a reply. Without a chat template, the model continues the messages' text."""
    if not tokenizer.chat_template:
        return "".join(x["content"] for x in messages)
    try:
        options = {"add_generation_prompt": True} | options
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception as error:
        raise InputError(f"the model's chat template refuses these messages: {error}") from error


def encoded(tokenizer: Any, text: str, is_chat: bool) -> list[int]:
    """A chat template writes the special tokens itself."""
    adds_special = not (is_chat and tokenizer.chat_template)
    try:
        return list(tokenizer(text, add_special_tokens=adds_special, verbose=False).input_ids)
    except Exception as error:  # the tokenizers library has no narrower class
        raise InputError(f"the model's tokenizer refuses these messages: {error}") from error


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise PumiceError('Tokenizers need transformers: install Pumice with its "llm" extra') from error
    return transformers
