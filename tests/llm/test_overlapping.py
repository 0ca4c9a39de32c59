"""`generate` from several threads, against the same calls one after another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.language import prompt, small
from support.serving import SECONDS, until

import pumice
from pumice.llm import generating
from pumice.llm.engine.runner import Runner
from pumice.llm.overlapping import Calls

SAMPLED = {"do_sample": True, "seed": 3, "temperature": 1.3}
PADDED = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long()
CALLS = [
    {},
    {"repetition_penalty": 0.6, "no_repeat_ngram_size": 2},
    SAMPLED | {"top_k": 9, "top_p": 0.8, "min_p": 0.1, "num_return_sequences": 2},
    {
        "attention_mask": PADDED,
        "eos_token_id": list(range(40, 60)),
        "min_length": 12,
        "repetition_penalty": 1.5,
    },
    SAMPLED | {"suppress_tokens": list(range(50)), "begin_suppress_tokens": list(range(50, 90))},
    {"prompt_lookup_num_tokens": 3, "stopping_criteria": [lambda ids, _: ids.sum(1) > 1000]},
]


@pytest.fixture(scope="module")
def lm():
    return pumice.CausalLM(small("llama"), 48)


class Meeting:
    """A streamer that lets its call make so many tokens, and then waits for the other calls to begin."""

    def __init__(self, lm, others, early):
        self.lm, self.others, self.early, self.has_begun = lm, others, early, threading.Event()

    def put(self, _):
        self.has_begun.set()
        if self.early == 0:
            until(lambda: self.lm._calls.most > self.others)
        self.early -= 1

    def end(self):
        pass


class CountedCalls(Calls):
    most = 0

    def others(self):
        found = super().others()
        self.most = max(self.most, len(found) + 1)
        return found


def overlapped(lm, calls):
    """The results or errors. The first call is under way, on the dense cache, when the others come."""
    lm._calls = CountedCalls()
    first, *later = (Meeting(lm, len(calls) - 1, 0 if at else 3) for at in range(len(calls)))
    with ThreadPoolExecutor(len(calls)) as pool:
        results = [pool.submit(lm.generate, **calls[0], streamer=first)]
        assert first.has_begun.wait(SECONDS)
        results += [pool.submit(lm.generate, **x, streamer=y) for x, y in zip(calls[1:], later, strict=True)]
        return [x.exception(SECONDS) or x.result() for x in results]


def call(settings):
    rows = len(settings.get("attention_mask", [0]))
    return {"input_ids": prompt(9, rows), "max_new_tokens": 20, "eos_token_id": None} | settings


@pytest.mark.slow
def test_calls_share_steps_and_give_what_they_give_alone(lm, monkeypatch):
    calls, batches, forward = list(map(call, CALLS)), [], Runner.forward
    monkeypatch.setattr(
        Runner, "forward", lambda self, x: batches.append(len(x.sequences)) or forward(self, x)
    )
    expected = [lm.generate(**x).tolist() for x in calls]
    assert not batches and lm._engine is None
    for first in 0, 3, 4, 5:
        found = overlapped(lm, calls[first:] + calls[:first])
        assert [x.tolist() for x in found] == expected[first:] + expected[:first]
    assert max(batches) > 3 and lm._engine.scheduler.pool.free == lm._engine.scheduler.pool.count


def test_an_error_reaches_only_its_call_and_the_host_may_still_choose(lm):
    good, bad = call({}), call({"input_ids": [[100]]})
    expected = lm.generate(**good)
    found = overlapped(lm, [good, bad, good])
    assert torch.equal(found[0], expected) and torch.equal(found[2], expected)
    assert isinstance(found[1], IndexError)
    with ThreadPoolExecutor(3) as pool:
        calls = good, good | {"logits_processor": [lambda _, scores: scores]}, good
        assert all(torch.equal(x, expected) for x in pool.map(lambda x: lm.generate(**x), calls))


@pytest.mark.slow
def test_without_memory_for_the_engine_calls_take_turns(monkeypatch):
    def refuse(*_):
        raise pumice.OutOfMemoryError

    monkeypatch.setattr(generating, "start_engine", refuse)
    lm, good = pumice.CausalLM(small("llama"), 48), call({})
    assert all(torch.equal(x, lm.generate(**good)) for x in overlapped(lm, [good] * 3))


@pytest.mark.slow
def test_closing_waits_for_the_calls_in_the_engine(monkeypatch):
    lm, good, forward = pumice.CausalLM(small("llama"), 48), call({}), Runner.forward
    expected, closer = lm.generate(**good), threading.Thread(target=lm.close)

    def closing_forward(*given):
        if closer.ident is None:
            closer.start()
        return forward(*given)

    monkeypatch.setattr(Runner, "forward", closing_forward)
    assert all(torch.equal(x, expected) for x in overlapped(lm, [good] * 2))
    closer.join(SECONDS)
    with pytest.raises(pumice.PumiceError, match="closed"):
        lm.generate(**good)
