"""Sequences that share the engine's steps, each against eager PyTorch by itself."""

import math
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from support.files import VERSION_1
from support.language import prompt, small
from support.oracle import through_the_cpu
from support.serving import SECONDS

import pumice
from pumice.execution.entry_point import EntryPoint
from pumice.llm.engine.engine import Generation
from pumice.llm.engine.params import SamplingParams
from pumice.pytorch.integrations.layers import cache as layer_cache
from pumice.vulkan import pipeline

NEW = 24


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    """So that rings wrap around, and prompts take several steps."""
    monkeypatch.setattr(layer_cache, "MOST_TOKENS", 8)
    monkeypatch.setattr("pumice.llm.cache._MOST_AT_ONCE", 8)


def run(engine, prompts, new=NEW, **settings):
    """Each one's new tokens or its error, and the generations."""
    queues = [SimpleQueue() for _ in prompts]
    params = SamplingParams(np.zeros(new, np.float32), **settings)
    engine.submit(generations := [Generation(x, params, y.put) for x, y in zip(prompts, queues, strict=True)])
    ends = [
        next(x.finish for x in iter(lambda y=y: y.get(timeout=SECONDS), None) if x.finish) for y in queues
    ]
    assert engine.scheduler.pool.free == engine.scheduler.pool.count
    pairs = zip(generations, ends, strict=True)
    return [x.tokens[x.prompt_length :].tolist() if end == "length" else end for x, end in pairs], generations


def alone(model, ids, new=NEW):
    ids, settings = torch.tensor([ids]), {"max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()


def prompts():
    texts = [prompt(n)[0].tolist() for n in (3, 14, 33, 9, 17, 1)]
    return [*texts, [*texts[2][:32], 5, 6]]


KINDS = ["bloom", "gpt_oss", "qwen3_5_moe", "jamba"]


@pytest.mark.parametrize("name", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in KINDS)])
def test_each_kind_of_layer_with_too_few_pages(monkeypatch, name):
    monkeypatch.setattr(pumice.CausalLM, "_compile_usual_steps", lambda _: None)
    model, texts = small(name), prompts()
    engine = pumice.CausalLM(model, 64, fallback=False)._start_engine([4], 80)
    monkeypatch.setattr(EntryPoint, "__init__", None)  # nothing more is compiled
    monkeypatch.setattr(pipeline.Pipeline, "__init__", None)
    short_first = sorted(texts, key=len)  # many are admitted, and then outgrow the pages
    assert run(engine, short_first)[0] == [alone(model, x) for x in short_first]
    assert engine.slots == 4 and engine.scheduler.preemptions
    found, (_, again) = run(engine, [texts[2]] * 2)
    assert found == [alone(model, texts[2])] * 2 and again.reused == (32 if name in ("llama", "bloom") else 0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"kv_cache": "int8", "quantize": "int8"}])
def test_a_gpus_kernels_read_the_pages_in_place(monkeypatch, restrict, options):
    restrict(software=False, max_threads=128)
    monkeypatch.setattr("pumice.llm.cache._MOST_AT_ONCE", 32)
    monkeypatch.setattr("pumice.llm.engine.runner._SHORT_PROMPT", 8 if "quantize" in options else 32)
    lm, texts = pumice.CausalLM(small("qwen3"), 64, **options), prompts()
    engine = lm._start_engine([8], None)
    scores = SimpleQueue()
    params = SamplingParams(np.zeros(3, np.float32), top_logprobs=0)
    generations = [Generation(x, params, lambda y, at=at: scores.put((at, y))) for at, x in enumerate(texts)]
    engine.submit(generations)
    outputs = [scores.get(timeout=SECONDS) for _ in range(3 * len(texts))]
    for at, generation in enumerate(generations):
        ids = torch.tensor([generation.tokens.tolist()])
        expected = lm.logits(ids)[0, -4:-1].log_softmax(1).gather(1, ids[:, -3:].T).flatten()
        assert [y.logprobs.chosen for x, y in outputs if x == at] == pytest.approx(
            expected.tolist(), abs=0.02
        )
    (decode,) = engine._runner._decode[8].computes
    one_layers_keys = 8 * 2 * 64 * 16 * (2 if "precision" in options else 1)
    assert decode.arena_bytes < one_layers_keys


def test_a_file_of_version_1_is_served_in_pages():
    lm = pumice.load(VERSION_1.with_name("version_1_language_model.pumice"))
    engine, texts = lm._start_engine([4], None), [[1, 2, 3], [4], [5, 6, 7, 8, 9]]
    expected = [
        lm.generate([x], max_new_tokens=8, do_sample=False, eos_token_id=None, repetition_penalty=1)
        for x in texts
    ]
    assert engine.slots == 4 and run(engine, texts, 8)[0] == [x[0, -8:].tolist() for x in expected]


@pytest.mark.slow
def test_a_model_with_a_part_on_the_cpu_runs_one_at_a_time():
    model, texts = small("llama"), prompts()[:3]
    model.model.norm.register_forward_hook(lambda _, __, x: through_the_cpu(x))
    with pytest.warns(UserWarning, match="CPU"):
        engine = pumice.CausalLM(model, 64)._start_engine([4], None)
    assert engine.slots == 1 and run(engine, texts, 4)[0] == [alone(model, x, 4) for x in texts]


@pytest.mark.slow
def test_a_sequence_that_fails_harms_no_other_and_leaves_nothing_behind():
    model, texts = small("gpt2"), prompts()
    model.config.tie_word_embeddings, model.lm_head.weight = (
        False,
        torch.nn.Parameter(model.lm_head.weight.clone()),
    )
    model.transformer.wte.weight.data[0] = math.nan
    model.transformer.wpe = torch.nn.Embedding.from_pretrained(model.transformer.wpe.weight[:50])
    engine, poisoned = pumice.CausalLM(model, 64)._start_engine([4], 96), [*texts[2][:13], 0, *texts[2]]
    found, _ = run(engine, [poisoned, texts[0], texts[2] + texts[3], [100], texts[1], texts[2][:20]], 12)
    assert ["NaN" in str(found[0]), type(found[2]), type(found[3])] == [True, IndexError, IndexError]
    assert [found[1], *found[4:]] == [alone(model, x, 12) for x in (texts[0], texts[1], texts[2][:20])]
    assert run(engine, texts[:2], 12)[0] == [alone(model, x, 12) for x in texts[:2]]


@pytest.mark.slow
def test_the_engine_shrinks_to_the_memory_limit():
    model, texts = small("llama"), prompts()
    lm = pumice.CausalLM(model, 64, memory_limit=600_000)
    engine = lm._start_engine([1, 256], None)
    assert 1 <= engine.slots < 256 and lm._executable.budgets[0].balance >= 0
    assert run(engine, texts, 4)[0] == [alone(model, x, 4) for x in texts]
