"""Published weights. tools/language_models.py runs more prompts, for longer."""

import pytest
import torch
import transformers as hf

import pumice

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_eagers_greedy_tokens(name):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = hf.AutoTokenizer.from_pretrained(name)("Pumice is a stone that", return_tensors="pt").input_ids
    lm = pumice.CausalLM(model, max_length=32, fallback=False)
    assert torch.equal(lm.generate(ids, max_new_tokens=16), model.generate(ids, max_new_tokens=16))
