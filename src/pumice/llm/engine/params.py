"""How one sequence's tokens are chosen, and when it ends."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from pumice.ir import Array
from pumice.llm.sampling import banned_logit


class Constraint(Protocol):
    """Constrained decoding. Either method may raise, which ends the sequence."""

    def allowed(self) -> Array | None:
        """A bit for each token, in int32 words from the lowest bit on. None allows all."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class SamplingParams:
    uniforms: Array
    """One for each new token that the sequence may have. Nothing else decides the draws."""
    eos: Collection[int] = ()
    temperature: float = 0
    """Zero is greedy."""
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    """On the whole text, as in transformers."""
    presence_penalty: float = 0
    frequency_penalty: float = 0
    """Both on the new tokens, as in OpenAI's API."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    banned: Callable[[Array], Array] | None = None
    """The tokens that may not follow a text."""
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    """None asks for no log probabilities, and zero for the chosen token's alone."""

    @property
    def edits_logits(self) -> bool:
        penalizes = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalizes or self.logit_bias or self.banned)

    def edits(self, text: Array, prompt_length: int, vocabulary: int) -> tuple[Array, Array]:
        """Distinct tokens, and for each the penalty, bias and ceiling that `sampler.edited` applies."""
        repeated = text if self.repetition_penalty != 1 else text[:0]
        new = text[prompt_length:] if self.presence_penalty or self.frequency_penalty else text[:0]
        biased = np.fromiter(self.logit_bias, np.int32)
        banned = text[:0] if self.banned is None else self.banned(text)
        is_edited = np.zeros(vocabulary, bool)
        is_edited[np.concatenate([repeated, new, biased, banned])] = True
        tokens = np.flatnonzero(is_edited)
        counts = np.bincount(tokens.searchsorted(new), minlength=len(tokens))
        biases = -self.frequency_penalty * counts - self.presence_penalty * (counts > 0.0).astype(float)
        biases[tokens.searchsorted(biased)] += list(self.logit_bias.values())
        penalties, ceilings = np.ones(len(tokens)), np.full(len(tokens), math.inf)
        penalties[tokens.searchsorted(repeated)] = self.repetition_penalty
        ceilings[tokens.searchsorted(banned)] = banned_logit(self.temperature > 0)
        return tokens, np.stack([penalties, biases, ceilings], 1)
