"""Continuous batching: which sequences the next step takes. First come, first served."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from pumice.llm.engine.pages import PAGE_TOKENS, PagePool, digest_of, pages_for


class Sequence:
    """One text, and where the cache has it."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.computed = 0
        """How many of the tokens the cache holds."""
        self.reused = 0
        """How many of the prompt's were found there."""
        self.pages: list[int] = []
        self.slot = -1
        """While it runs, its place among the states that are not paged."""
        self.is_decoding = False
        self.may_publish = True
        self._digests = [b""]

    def digests(self, pages: range) -> Iterator[bytes]:
        for page in pages:
            for at in range(len(self._digests) - 1, page + 1):
                tokens = self.tokens[at * PAGE_TOKENS : (at + 1) * PAGE_TOKENS]
                self._digests.append(digest_of(self._digests[-1], tokens.tobytes()))
            yield self._digests[page + 1]


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Batch(Generic[S]):
    """One token of each sequence, or else a chunk of one sequence's prefill."""

    sequences: list[S]
    count: int


class Scheduler(Generic[S]):
    """The pool must hold the longest text. Then the oldest sequence always makes progress."""

    def __init__(self, pool: PagePool, slots: int, chunk: int, shares_prefixes: bool) -> None:
        """At most `chunk` tokens are prefilled between two decoding steps."""
        self.pool, self.preemptions = pool, 0
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self._free_slots, self._shares_prefixes = list(range(slots)), shares_prefixes
        self._chunk = self._budget = chunk

    def next_batch(self) -> Batch[S] | None:
        """None if there is no sequence."""
        prefilling = next((x for x in self.running if not x.is_decoding), None) or self._admit()
        if prefilling is not None:
            count = min(len(prefilling.tokens) - prefilling.computed, self._chunk)
            if count <= self._budget or len(self.running) == 1:
                self._budget -= count
                return Batch([prefilling], count)
        self._budget = self._chunk
        for sequence in self.running:  # preempting shortens the list, from its end
            self._grow(sequence)
        decoding = [x for x in self.running if x.is_decoding]
        return Batch(decoding, 1) if decoding else None

    def advance(self, sequence: S, count: int) -> None:
        """A step has computed so many of its tokens. Once that is all, the caller appends the next."""
        filled = range(sequence.computed // PAGE_TOKENS, (sequence.computed + count) // PAGE_TOKENS)
        if self._shares_prefixes and sequence.may_publish:
            for page, digest in zip(filled, sequence.digests(filled), strict=True):
                self.pool.publish(sequence.pages[page], digest)
        sequence.computed += count
        sequence.is_decoding = sequence.computed == len(sequence.tokens)

    def remove(self, sequence: S) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed, sequence.is_decoding = [], -1, 0, False

    def preempt_last(self) -> None:
        """The youngest sequence waits again. What the cache has lost of it by then is recomputed."""
        self.waiting.appendleft(sequence := self.running[-1])
        self.remove(sequence)
        self.preemptions += 1

    def _admit(self) -> S | None:
        if not (self.waiting and self._free_slots):
            return None
        sequence, length = self.waiting[0], len(self.waiting[0].tokens)
        # The last token is always computed, since its logits are needed.
        shared = self.pool.find(sequence.digests(range((length - 1) // PAGE_TOKENS)))
        needed = pages_for(length) - len(shared)
        # Each running sequence is left a page to grow into, or it would soon preempt this one.
        if needed + len(self.running) > self.pool.free_besides(shared):
            return None
        self.pool.share(shared)
        sequence.pages = shared + [self.pool.allocate() for _ in range(needed)]
        sequence.slot, sequence.computed = self._free_slots.pop(), len(shared) * PAGE_TOKENS
        if length == sequence.prompt_length:
            sequence.reused = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _grow(self, sequence: S) -> None:
        while sequence.slot >= 0 and len(sequence.pages) < pages_for(len(sequence.tokens)):
            if self.pool.free:
                sequence.pages.append(self.pool.allocate())
            else:
                self.preempt_last()
