"""The scheduler and the page pool, against a cache that records what each position was computed from."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pumice.llm.engine.pages import PAGE_TOKENS, PagePool
from pumice.llm.engine.scheduler import Scheduler, Sequence

LONGEST = 5 * PAGE_TOKENS


def position(sequence, place):
    return sequence.pages[place // PAGE_TOKENS], place % PAGE_TOKENS


def run(scheduler, ends=lambda _: False):
    """One step."""
    batch = scheduler.next_batch()
    for sequence in batch.sequences:
        scheduler.advance(sequence, batch.count)
        if sequence.is_decoding:
            sequence.tokens.append(len(sequence.tokens) // 24 % 2)
            if ends(sequence):
                scheduler.remove(sequence)
    return batch


class Serving(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(5, 14), slots=st.integers(1, 5), chunk=st.integers(1, 40), shares=st.booleans()
    )
    def start(self, pages, slots, chunk, shares):
        self.scheduler, self.slots, self.chunk = (
            Scheduler(PagePool(pages), slots, chunk, shares),
            slots,
            chunk,
        )
        self.cache, self.ends, self.prefilled = {}, {}, 0

    @rule(
        blocks=st.lists(st.integers(0, 1), min_size=6, max_size=6),
        length=st.integers(1, 70),
        new=st.integers(1, 60),
    )
    def arrive(self, blocks, length, new):
        sequence = Sequence([x for x in blocks for _ in range(12)][:length])
        self.ends[sequence] = min(length + new, LONGEST)
        self.scheduler.waiting.append(sequence)

    @precondition(lambda self: self.ends)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(sequence := data.draw(st.sampled_from(list(self.ends))))
        del self.ends[sequence]

    @rule(count=st.integers(1, 30))
    def steps(self, count):
        for _ in range(count):
            if self.ends:
                self.step()

    def step(self):
        scheduler = self.scheduler
        # Only a prefill that has just lost the rest of its turn to a preemption leaves a step empty.
        batch = scheduler.next_batch() or scheduler.next_batch()
        is_holding_up = not batch.sequences[0].is_decoding and len(scheduler.running) > 1
        self.prefilled = self.prefilled + batch.count if is_holding_up else 0
        assert self.prefilled <= self.chunk
        for sequence in batch.sequences:
            text, end = sequence.tokens.tolist(), sequence.computed + batch.count
            for place in range(sequence.computed, end):
                self.cache[position(sequence, place)] = text[: place + 1]
        for sequence in batch.sequences:
            text, end = sequence.tokens.tolist(), sequence.computed + batch.count
            assert all(self.cache[position(sequence, at)] == text[: at + 1] for at in range(end))
            scheduler.advance(sequence, batch.count)
            if sequence.is_decoding:
                sequence.tokens.append(len(text) // 24 % 2)
                if len(sequence.tokens) == self.ends[sequence]:
                    scheduler.remove(sequence)
                    del self.ends[sequence]

    @invariant()
    def each_page_is_free_or_held_and_only_full_ones_are_shared(self):
        scheduler = self.scheduler
        held = Counter(page for x in scheduler.running for page in x.pages)
        assert len(held) + scheduler.pool.free == scheduler.pool.count
        assert all(
            held[page] == 1 for x in scheduler.running for page in x.pages[x.computed // PAGE_TOKENS :]
        )
        assert len({x.slot for x in scheduler.running} & set(range(self.slots))) == len(scheduler.running)
        assert [*scheduler.running, *scheduler.waiting] == list(self.ends), "first come, first served"

    def teardown(self):
        """Every sequence finishes."""
        if hasattr(self, "ends"):
            for _ in range(2 * LONGEST * len(self.ends) ** 2):
                if self.ends:
                    self.step()
            assert not self.ends and self.scheduler.pool.free == self.scheduler.pool.count


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=150, stateful_step_count=25)


def test_a_long_prompt_takes_turns_with_decoding():
    scheduler = Scheduler(PagePool(20), 2, 32, True)
    scheduler.waiting += [Sequence([1]), Sequence(range(100))]
    steps = [run(scheduler) for _ in range(9)]
    assert [(len(x.sequences), x.count) for x in steps] == [(1, 1), *[(1, 1), (1, 32)] * 3, (1, 1), (1, 4)]
    assert len(run(scheduler).sequences) == 2


def test_a_prefix_outlives_its_text_and_is_evicted_from_its_end():
    scheduler = Scheduler(PagePool(6), 1, 512, True)

    def reused(tokens):
        scheduler.waiting.append(sequence := Sequence(tokens))
        run(scheduler, ends=lambda _: True)
        return sequence.reused

    text, other = list(range(64)), list(range(100, 148))
    assert [reused(x) for x in (text, text, [*text, 0], text[16:], [*text, 0])] == [0, 48, 64, 0, 48]
    assert [reused(x) for x in (other, text[:40])] == [0, 32]
