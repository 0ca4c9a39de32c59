"""How `pumice chat` and `pumice serve` open their model."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pumice
from pumice.cli import options
from pumice.errors import InputError

if TYPE_CHECKING:
    from pumice.llm.model import CausalLM


def loader(
    model: str,
    max_length: int | None,
    precision: options.LanguagePrecision | None,
    quantize: options.Quantization | None,
    kv_cache: options.CacheType | None,
    **placement: Any,
) -> Callable[[], "CausalLM"]:
    """`placement` has the options that a saved file takes too."""
    if not _is_saved(model):
        half = None if precision is options.LanguagePrecision.FP32 else options.Precision.FP16
        stored: Any = kv_cache.value if kv_cache else None
        return partial(
            pumice.CausalLM,
            model,
            max_length,
            kv_cache=stored,
            **options.compiling(half, quantize),
            **placement,
        )
    if max_length or precision or quantize or kv_cache:
        raise InputError("a saved file has its --max-length, --precision, --quantize and --kv-cache already")

    def load() -> "CausalLM":
        if not isinstance(lm := pumice.load(model, **placement), pumice.CausalLM):
            raise InputError(f"{model} holds a program, not a language model; use `pumice run`")
        return lm

    return load


def early_tokenizer(model: str, tokenizer: str | None) -> Any:
    """Read before the model, so that a mistake shows before the wait. None if it comes with the model."""
    from pumice.llm.checkpoint.sources import is_gguf
    from pumice.llm.tokenizing import published

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    return published(tokenizer or model) if tokenizer or not (_is_saved(model) or is_gguf(model)) else None


def _is_saved(model: str) -> bool:
    from pumice.llm.checkpoint.sources import is_gguf

    return model.endswith(".pumice") or (Path(model).is_file() and not is_gguf(model))
