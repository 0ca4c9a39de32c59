"""Each field of transformers' `GenerationConfig`, by what `generate` does with it."""

from typing import Any

import numpy as np

IMPLEMENTED: dict[str, Any] = {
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
"""With transformers' defaults."""

SAMPLING_ONLY = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_LOSSLESS_CACHES = (
    *("dynamic", "offloaded", "static", "offloaded_static", "sliding_window"),
    *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
)
REFUSED: dict[str, Any] = {
    **SAMPLING_ONLY,
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits", "token_healing"), False),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("stop_strings", "max_time", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("constraints", "force_words_ids", "assistant_ensemble_weight")),
    "encoder_repetition_penalty": 1,  # these two take a decoder-only model's prompt as the encoder's input
    "encoder_no_repeat_ngram_size": 0,
    "is_assistant": False,  # an assistant stops at the first token that it is unsure of
    "cache_implementation": "dynamic",
}
"""They can change the result, and are not implemented. With the value at which each does nothing."""

HARMLESS = frozenset(
    (
        # Only speed and memory depend on these.
        *("use_cache", "cache_config", "max_cache_len", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        # Speculative decoding gives the tokens of plain decoding.
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
        # These act only with what is refused: beams, contrastive search, a dict of results, or no prompt.
        *("early_stopping", "length_penalty", "diversity_penalty", "low_memory"),
        *("output_attentions", "output_hidden_states", "bos_token_id", "decoder_start_token_id"),
        "renormalize_logits",  # a shift of all logits changes no probability
        "remove_invalid_values",  # logits that it would replace raise an error here
        "transformers_version",
    )
)


def is_neutral(name: str, value: Any) -> bool:
    """Whether a field that is not implemented leaves the result alone. An unknown one must be unset."""
    if value is None or name in HARMLESS:
        return True
    if name == "cache_implementation":
        return value in _LOSSLESS_CACHES
    return isinstance(value, int | float | np.number | np.bool_) and bool(value == REFUSED.get(name))
