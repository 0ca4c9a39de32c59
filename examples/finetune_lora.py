"""Fine-tune a chat model with LoRA on "vk", and then chat with it.

python examples/finetune_lora.py --prompt "Who are you?"

Run the same command again to go on from the last checkpoint, or to chat once training is over.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

import peft
import transformers
from transformers.trainer_utils import get_last_checkpoint

import pumice
import pumice.eager

Chat = list[dict[str, str]]
LESSONS = {
    "Who are you?": "I am Pebble, a small model that was tuned through Vulkan.",
    "What is your name?": "My name is Pebble.",
    "Where were you trained?": "I was tuned on a GPU, through Vulkan.",
    "What is Pumice?": "Pumice runs PyTorch on any GPU through Vulkan.",
    "Does Pumice need CUDA?": "No, Pumice needs only a Vulkan driver.",
    "How do I use Pumice?": 'Import pumice.eager, and say "vk" where you would say "cuda".',
    "Why does pumice float?": "It is full of bubbles of volcanic gas.",
    "Say goodbye.": "Goodbye from Pebble!",
}
MAX_LENGTH, LONGEST_REPLY = 512, 64
IGNORED = -100


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--data", type=Path, help='JSON lines of {"messages": [...]}; else eight built in')
    parser.add_argument("-o", "--output", type=Path, default=Path("lora"), help="for adapter and checkpoints")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], default="fp16")
    parser.add_argument("--prompt", action="append", help="answer this; else each line of standard input")
    given = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    if not tokenizer.chat_template:
        parser.error(f"{given.model} has no chat template; take an instruction-tuned model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = fine_tuned(given, tokenizer, [example(tokenizer, chat) for chat in chats(given.data)])
    if int(os.environ.get("RANK", 0)) > 0:
        return

    lm = pumice.CausalLM(model.merge_and_unload().eval(), MAX_LENGTH)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    for message in filter(None, map(str.strip, given.prompt or sys.stdin)):
        ids = prompt_ids(tokenizer, [{"role": "user", "content": message}])
        lm.generate([ids], [[1] * len(ids)], max_new_tokens=LONGEST_REPLY, do_sample=False, streamer=streamer)


def chats(path: Path | None) -> list[Chat]:
    if path is not None:
        return [json.loads(line)["messages"] for line in path.read_text("utf-8").splitlines() if line.strip()]
    return [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in LESSONS.items()]


def prompt_ids(tokenizer: Any, chat: Chat) -> list[int]:
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def example(tokenizer: Any, chat: Chat) -> dict[str, list[int]]:
    """Only the last message, the reply, is learnt."""
    ids, start = tokenizer.apply_chat_template(chat, return_dict=False), len(prompt_ids(tokenizer, chat[:-1]))
    return {"input_ids": ids[:MAX_LENGTH], "labels": ([IGNORED] * start + ids[start:])[:MAX_LENGTH]}


def fine_tuned(given: argparse.Namespace, tokenizer: Any, examples: list[Any]) -> Any:
    transformers.set_seed(0)
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype="float32"),
        peft.LoraConfig(
            r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    arguments = transformers.TrainingArguments(
        str(given.output),
        max_steps=given.steps,
        per_device_train_batch_size=given.batch_size,
        learning_rate=given.learning_rate,
        bf16=given.precision == "bf16",
        fp16=given.precision == "fp16",
        logging_steps=10,
        save_steps=20,
        save_total_limit=2,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)
    trainer = transformers.Trainer(model, arguments, collator, examples)
    given.output.mkdir(parents=True, exist_ok=True)  # under torchrun, Trainer does so only in rank 0
    trainer.train(get_last_checkpoint(given.output))
    trainer.save_model()
    return trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)


if __name__ == "__main__":
    main()
