"""The text that `generate` returns, as it grows, and what the host decides about it."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.errors import InputError
from pumice.ir import Array
from pumice.llm.request import Request

if TYPE_CHECKING:
    from pumice.pytorch.integrations.generation import HostRules


class Reply:
    def __init__(self, request: Request, rules: "HostRules | None") -> None:
        self._request, self._rules, self._length = request, rules, request.ids.shape[1]
        self._text = np.pad(request.ids, ((0, 0), (0, request.settings.new_tokens)))
        self._running = np.ones(len(request.ids), bool)

    @property
    def text(self) -> Array:
        return self._text[:, : self._length].copy()

    @property
    def has_ended(self) -> bool:
        return not self._running.any()

    @property
    def wants_tokens(self) -> Array:
        """For each row, whether its next token counts, or is replaced by padding."""
        return self._running | (self._rules is not None and not self._rules.pads)

    def add(self, tokens: Array) -> Array:
        """Gives them as they were added, with padding for the rows that had ended."""
        tokens = self._text[:, self._length] = self._padded(tokens)
        self._length += 1
        if self._rules is None:
            self._running &= [token not in self._request.settings.eos for token in tokens.tolist()]
        else:
            self._running &= ~self._rules.have_ended(self.text)
        return tokens

    def choose(self, logits: Array) -> Array:
        """The next tokens, by transformers' processors."""
        assert self._rules is not None
        scores = self._rules.scores(self.text, logits)
        if not self._request.settings.do_sample:
            return self._padded(scores.argmax(1))
        step = self._length - self._request.ids.shape[1]
        return self._padded(np.array(list(map(_drawn, scores, self._request.uniforms[:, step]))))

    def _padded(self, tokens: Array) -> Array:
        return np.where(self.wants_tokens, tokens, self._request.settings.pad or 0)


def _drawn(scores: Array, uniform: float) -> int:
    """The token that `sampling.sampled` gives for this `uniform`."""
    if not np.isfinite(best := scores.max()):
        raise InputError(f"no token can be drawn: after the logits processors, the best score is {best}")
    possible = np.flatnonzero(scores > -np.inf)
    order = possible[np.argsort(-scores[possible], kind="stable")]
    running = np.exp(scores[order].astype(np.float64) - best).cumsum()
    return int(order[np.searchsorted(running, running[-1] * uniform)])
