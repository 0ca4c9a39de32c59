"""The arguments of `generate`, with transformers' names and defaults."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.errors import InputError

_DEFAULT_NEW_TOKENS = 20
_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "pad_token_id": None,
}
_SAMPLING_ONLY = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_NOT_IMPLEMENTED: dict[str, Any] = {
    **_SAMPLING_ONLY,
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits", "token_healing"), False),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "max_time", "dola_layers", "watermarking_config")),
}
"""With the value at which each does nothing."""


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
    found = {name: getattr(generation_config, name, None) for name in (*_DEFAULTS, *_NOT_IMPLEMENTED)}
    if found["max_length"] == _DEFAULT_NEW_TOKENS:  # how transformers says that it is not set
        found["max_length"] = None
    odd = {name: repr(x) for name, x in found.items() if x not in (None, _NOT_IMPLEMENTED.get(name, x))}
    return {
        name: np.asarray(x).tolist() for name, x in found.items() if name in _DEFAULTS and x is not None
    } | odd


def settle(defaults: Mapping[str, Any], given: Mapping[str, Any], prompt: int, capacity: int) -> Settings:
    """`capacity` is the most tokens that a prompt and its continuation can have together."""
    chosen = _DEFAULTS | dict(defaults) | dict(given)
    for name, value in chosen.items():
        is_idle = name in _SAMPLING_ONLY and not chosen["do_sample"] and name not in given
        if name in _DEFAULTS or is_idle or (name == "use_cache" and value is True):
            continue
        if name not in _NOT_IMPLEMENTED:
            raise InputError(f"generate does not implement {name}; it takes {', '.join(_DEFAULTS)} and seed")
        if value is not None and not np.array_equal(value, _NOT_IMPLEMENTED[name]):
            source = "" if name in given else f", which the model's generation config sets; pass {name}=None"
            raise InputError(f"generate does not implement {name}{source}")
    samples = bool(chosen["do_sample"])
    eos = () if chosen["eos_token_id"] is None else _tokens("eos_token_id", chosen["eos_token_id"])
    pad = eos if chosen["pad_token_id"] is None else _tokens("pad_token_id", chosen["pad_token_id"])
    return Settings(
        _new_tokens(chosen, given, prompt, capacity),
        samples,
        _positive(chosen, "temperature") if samples else 1,
        _count(chosen, "top_k", least=0) or 0 if samples else 0,
        _share(chosen["top_p"]) if samples else 1,
        _positive(chosen, "repetition_penalty"),
        eos,
        pad[0] if pad else None,
    )


def _new_tokens(chosen: Mapping[str, Any], given: Mapping[str, Any], prompt: int, capacity: int) -> int:
    """A default gives way to the cache's size. What the caller asks for does not."""
    if prompt >= capacity:
        raise InputError(f"the prompt has {prompt} tokens, and max_length={capacity} leaves room for no more")
    wanted, total = _count(chosen, "max_new_tokens", least=1), _count(chosen, "max_length", least=1)
    if total is not None and (wanted is None or ("max_length" in given and "max_new_tokens" not in given)):
        wanted = total - prompt
    if wanted is not None and wanted < 1:
        raise InputError(f"max_length={total} leaves no room after {prompt} tokens; set max_new_tokens")
    wanted = wanted or _DEFAULT_NEW_TOKENS
    if prompt + wanted > capacity and (given.get("max_new_tokens") or given.get("max_length")):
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
