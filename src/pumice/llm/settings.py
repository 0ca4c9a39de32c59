"""The arguments of `generate`, with transformers' names and defaults."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.errors import InputError
from pumice.llm.config_fields import HARMLESS, IMPLEMENTED, REFUSED, SAMPLING_ONLY, is_neutral

_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class Settings:
    new_tokens: int
    do_sample: bool
    temperature: float
    top_k: int
    """Zero keeps every token."""
    top_p: float
    repetition_penalty: float
    eos: tuple[int, ...]
    pad: int | None


def defaults_of(generation_config: Any) -> dict[str, Any]:
    """As plain data. Of what is not implemented, only that it is set."""
    # The class names the fields, so those of a newer transformers count and a model's own notes do not.
    names = [name for name in vars(type(generation_config)()) if not name.startswith("_")]
    found = {name: getattr(generation_config, name, None) for name in names}
    odd = {name: repr(x) for name, x in found.items() if name not in IMPLEMENTED and not is_neutral(name, x)}
    return {name: np.asarray(found[name]).tolist() for name in IMPLEMENTED if found[name] is not None} | odd


def settle(
    defaults: Mapping[str, Any], given: Mapping[str, Any], prompt: int, capacity: int, context: int | None
) -> Settings:
    """`capacity` is the most tokens that the cache holds, and `context` the model's own limit, if known."""
    chosen = IMPLEMENTED | dict(defaults) | dict(given)
    _refuse_the_rest(chosen, given, defaults)
    samples = bool(chosen["do_sample"])
    eos = () if chosen["eos_token_id"] is None else _tokens("eos_token_id", chosen["eos_token_id"])
    pad = eos if chosen["pad_token_id"] is None else _tokens("pad_token_id", chosen["pad_token_id"])
    return Settings(
        _new_tokens(chosen, given, prompt, capacity, context),
        samples,
        _positive(chosen, "temperature") if samples else 1,
        _count(chosen, "top_k", least=0) or 0 if samples else 0,
        _share(chosen["top_p"]) if samples else 1,
        _positive(chosen, "repetition_penalty"),
        eos,
        pad[0] if pad else None,
    )


def _refuse_the_rest(
    chosen: Mapping[str, Any], given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    for name, value in chosen.items():
        is_idle = name in SAMPLING_ONLY and not chosen["do_sample"] and name not in given
        if name in IMPLEMENTED or is_idle:
            continue
        if not (name in REFUSED or name in HARMLESS or name in defaults):
            raise InputError(
                f"generate does not implement {name}; it takes {', '.join(IMPLEMENTED)} and seed"
            )
        if not is_neutral(name, value):
            source = "" if name in given else f", which the model's generation config sets; pass {name}=None"
            raise InputError(f"generate does not implement {name}{source}")


def _new_tokens(
    chosen: Mapping[str, Any], given: Mapping[str, Any], prompt: int, capacity: int, context: int | None
) -> int:
    """As in transformers, `max_new_tokens` overrides `max_length`, wherever each was set.

    A default gives way to the cache's size. What the caller asks for does not.
    """
    if prompt >= capacity:
        raise InputError(f"the prompt has {prompt} tokens, and max_length={capacity} leaves room for no more")
    if (wanted := _count(chosen, "max_new_tokens", least=1)) is not None:
        decisive = "max_new_tokens"
    elif (total := _count(chosen, "max_length", least=1)) is not None:
        decisive, wanted = "max_length", total - prompt
    else:
        decisive, wanted = "max_position_embeddings", min(_DEFAULT_NEW_TOKENS, (context or capacity) - prompt)
    if wanted < 1:
        raise InputError(
            f"{decisive}={prompt + wanted} leaves no room after {prompt} tokens; set max_new_tokens"
        )
    if prompt + wanted > capacity and decisive in given:
        raise InputError(
            f"{prompt} tokens of prompt and {wanted} new ones do not fit in max_length={capacity}"
        )
    return min(wanted, capacity - prompt)


def _count(chosen: Mapping[str, Any], name: str, least: int) -> int | None:
    value = chosen[name]
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least
    ):
        raise InputError(f"{name}: got {value!r}, expected an integer of at least {least}")
    return None if value is None else min(int(value), 2**31 - 1)


def _positive(chosen: Mapping[str, Any], name: str) -> float:
    value = 1 if chosen[name] is None else chosen[name]
    if not (isinstance(value, int | float | np.number) and 0 < value < math.inf):
        hint = "; for greedy decoding pass do_sample=False" if name == "temperature" else ""
        raise InputError(f"{name}: got {value!r}, expected a positive number{hint}")
    return float(value)


def _share(value: Any) -> float:
    if value is not None and not (isinstance(value, int | float | np.number) and 0 <= value <= 1):
        raise InputError(f"top_p: got {value!r}, expected a number from 0 to 1")
    return 1 if value is None else float(value)


def _tokens(name: str, value: Any) -> tuple[int, ...]:
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name}: got {value!r}, expected an integer or a list of them")
    return tuple(array.reshape(-1).tolist())
