"""Compares published language models with eager PyTorch, and measures what quantising costs the first."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import pumice

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
PROMPTS = [
    "Pumice is a stone that",
    "def fibonacci(n):",
    "In 1815, the eruption of Mount Tambora",
    "Il était une fois",
]
NEW_TOKENS, WINDOW, WINDOWS = 64, 512, 4


def load(name: str) -> tuple[Any, Any]:
    return hf.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32
    ), hf.AutoTokenizer.from_pretrained(name)


def gives_eagers_tokens(name: str) -> bool:
    model, tokenizer = load(name)
    lm, same = pumice.CausalLM(model, max_length=128, fallback=False), 0
    settings: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": None}
    for text in PROMPTS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        same += torch.equal(lm.generate(ids, **settings), model.generate(ids, **settings))
    print(f"{name}: eager's {NEW_TOKENS} greedy tokens for {same} of {len(PROMPTS)} prompts", flush=True)
    return same == len(PROMPTS)


def perplexity(logits_of: Any, ids: torch.Tensor) -> float:
    losses = [torch.nn.functional.cross_entropy(logits_of(row[None])[0, :-1], row[1:]) for row in ids]
    return float(torch.stack(losses).mean().exp())


def int8_is_close(name: str, text: Path) -> bool:
    model, tokenizer = load(name)
    ids = torch.tensor(tokenizer(text.read_text(errors="replace")).input_ids[: WINDOW * WINDOWS]).view(
        WINDOWS, WINDOW
    )
    exact, found = perplexity(lambda ids: model(ids).logits, ids), {}
    print(f"\n| Weights | File, MiB | Perplexity |\n| --- | --- | --- |\n| Eager float32 | | {exact:.2f} |")
    choices: list[Any] = [(None, None), ("fp16", None), ("fp16", "int8"), ("fp16", "int4")]
    for precision, quantize in choices:
        lm = pumice.CausalLM(model, max_length=WINDOW, precision=precision, quantize=quantize, fallback=False)
        with tempfile.TemporaryDirectory() as folder:
            lm.save(path := Path(folder) / "model.pumice")
            size, found[quantize] = path.stat().st_size / 2**20, perplexity(lm.logits, ids)
        print(f"| {quantize or precision or 'float32'} | {size:.0f} | {found[quantize]:.2f} |", flush=True)
    return bool(found["int8"] <= 1.02 * exact)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"a text of at least {WINDOW * WINDOWS} tokens")
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub names or folders")
    options = parser.parse_args()
    results = [*map(gives_eagers_tokens, options.models), int8_is_close(options.models[0], options.text)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
