"""The "vk" device beside CUDA, in one run: an operator's host time, large copies and a training step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from measuring import finished, median_ms

import pumice.eager

_QUEUED = 200
WAITS: dict[str, Callable[[], None]] = {"vk": torch.vk.synchronize, "cuda": torch.cuda.synchronize}  # type: ignore[attr-defined]


def host_microseconds(device: str) -> float:
    """For each of many queued additions, submits included. The wait for them is not."""
    x, times = torch.ones(16, 16, device=device), []
    for _ in range(50):
        start = time.perf_counter()
        for _ in range(_QUEUED):
            x + x
        times.append((time.perf_counter() - start) / _QUEUED)
        WAITS[device]()
    return statistics.median(times) * 1e6


def copy_milliseconds(device: str) -> dict[str, float]:
    host = torch.randn(64_000_000)
    there, other = host.to(device), host.to(device)
    copies: dict[str, Callable[[], Any]] = {
        "to the device": lambda: there.copy_(host),
        "on the device": lambda: other.copy_(there),
        "to the host": lambda: host.copy_(there),
        "to new host memory": there.cpu,
    }
    return {name: median_ms(finished(copy, WAITS[device])) for name, copy in copies.items()}


def training_milliseconds(device: str) -> float:
    torch.manual_seed(0)
    model: Any = transformers.BertForSequenceClassification(transformers.BertConfig())
    ids, labels = torch.randint(30522, (32, 128)).to(device), torch.randint(2, (32,)).to(device)
    optimizer, losses = torch.optim.AdamW(model.to(device).parameters(), lr=2e-5), []
    run = torch.compile(model, backend="pumice", options={"fallback": False}) if device == "vk" else model

    def step() -> None:
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(run(ids).logits, labels))
        losses[-1].backward()
        optimizer.step()

    for _ in range(3):
        step()
    milliseconds = median_ms(finished(step, WAITS[device]))
    if not losses[-1].item() < losses[0].item():
        raise RuntimeError(f"on {device}, the loss went from {losses[0].item()} to {losses[-1].item()}")
    return milliseconds


def main() -> None:
    def row(name: str, figures: list[float]) -> None:
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)

    print(f"{pumice.devices()[0].name}\n\n| Measure | vk | CUDA eager |\n| --- | --- | --- |")
    row("Host time of a small operator, µs", list(map(host_microseconds, WAITS)))
    copies = list(map(copy_milliseconds, WAITS))
    for name in copies[0]:
        row(f"256 MB {name}, ms", [times[name] for times in copies])
    row("BERT-base training step, ms", list(map(training_milliseconds, WAITS)))


if __name__ == "__main__":
    main()
