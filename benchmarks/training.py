"""Training steps on "vk" beside CUDA, under autocast with fused AdamW. Their losses must agree."""

import argparse
import importlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers as hf
from measuring import finished, median_ms

Batch = dict[str, torch.Tensor]
_TOLERANCE = 0.05
"""Of the first loss, between mean losses in each tenth of a run. The sides' dropout differs."""


class Figures(NamedTuple):
    milliseconds: float
    peak_bytes: int
    losses: list[float]


def bert(tiny: bool) -> tuple[Any, Batch]:
    small: Any = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
    }
    rows, tokens = (4, 8) if tiny else (32, 128)
    batch = {"input_ids": torch.randint(30522, (rows, tokens)), "labels": torch.randint(2, (rows,))}
    return hf.BertForSequenceClassification(hf.BertConfig(**small if tiny else {})), batch


def gpt2(tiny: bool) -> tuple[Any, Batch]:
    small: Any = {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 64}
    config = hf.GPT2Config(use_cache=False, **small if tiny else {})
    ids = torch.randint(config.vocab_size, (2, 8) if tiny else (8, 1024))
    return hf.GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def resnet(tiny: bool) -> tuple[Any, Batch]:
    small: Any = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
    labels: Any = {"num_labels": 1000}
    rows, side = (4, 16) if tiny else (64, 224)
    batch = {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(1000, (rows,))}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**labels, **small if tiny else {})), batch


MODELS = {"bert-base-32x128": bert, "gpt2-8x1024": gpt2, "resnet50-b64": resnet}


def measure(
    name: str, device: str, compiles: bool, given: argparse.Namespace, ready: Any, turn: Any
) -> Figures:
    """In a process of its own: with the "vk" device, PyTorch cannot run a backward pass on CUDA."""
    try:
        if device == "vk":
            importlib.import_module("pumice.eager")
        torch.manual_seed(0)
        model, batch = MODELS[name](given.tiny)
        model, batch = model.train().to(device), {key: x.to(device) for key, x in batch.items()}
        dtype = getattr(torch, given.dtype)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        scaler = torch.amp.GradScaler(device, 1024, enabled=dtype is torch.float16)
        run = torch.compile(model) if compiles else model

        def step() -> Any:
            optimizer.zero_grad()
            with torch.autocast(device, dtype):
                loss = run(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        losses = [step().item() for _ in range(given.steps)]
    finally:
        ready.wait()
    with turn:
        module = torch.get_device_module(device)
        milliseconds = median_ms(finished(step, module.synchronize))
        peak_bytes = 0 if device == "cpu" else module.max_memory_allocated()
        return Figures(milliseconds, peak_bytes + (held_by_programs() if device == "vk" else 0), losses)


def held_by_programs() -> int:
    """Compiled graphs keep memory for their intermediate values, which no tensor accounts for."""
    from pumice.pytorch.device import memory

    return memory.device().local_heap.used_bytes - memory.usage.allocated - memory.usage.cached


def print_row(name: str, given: argparse.Namespace) -> None:
    sides = [(given.peer, False), ("vk", False), ("vk", True), *[(given.peer, True)] * given.compiled_peer]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(sides), context) as pool:
        ready, turn = manager.Barrier(len(sides)), manager.Lock()
        found = [
            x.result() for x in [pool.submit(measure, name, *side, given, ready, turn) for side in sides]
        ]
    length, expected = max(given.steps // 10, 1), found[0].losses
    error = (
        max(
            abs(statistics.mean(x.losses[at : at + length]) - statistics.mean(expected[at : at + length]))
            for x in found[1:]
            for at in range(0, given.steps, length)
        )
        / expected[0]
    )
    cells = " | ".join(f"{x.milliseconds:.1f} ms, {x.peak_bytes / 2**30:.1f} GiB" for x in found)
    print(f"| {name} | {cells} | {error:.1e} |", flush=True)
    if not error <= _TOLERANCE:
        raise RuntimeError(f"the losses of {name} differ: {[x.losses[::length] for x in found]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compiled-peer", action="store_true", help="also time CUDA with torch.compile")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try the script")
    parser.add_argument("--peer", default="cuda")
    given = parser.parse_args()
    columns = [
        "Model",
        "CUDA eager",
        "vk eager",
        "vk compiled",
        *["CUDA compiled"] * given.compiled_peer,
        "Losses differ by",
    ]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for name in given.names:
        print_row(name, given)


if __name__ == "__main__":
    main()
