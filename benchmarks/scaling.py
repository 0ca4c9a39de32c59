"""How compile time grows with a model: each kind at two sizes a factor of ten apart, with empty caches."""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from measuring import NO_CACHES
from torch import Tensor, nn

import pumice

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return x + 0.1 * branch


def layers(count: int) -> Case:
    blocks = (Residual(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(count))
    return nn.Sequential(*blocks).eval(), (torch.randn(8, 64),)


def reshapes(count: int) -> Case:
    def model(x: Tensor) -> Tensor:
        for _ in range(count):
            x = x.reshape(6, 35).t().reshape(10, 21).t().reshape(210)
        return x

    return model, (torch.randn(210),)


def stacked(count: int) -> Case:
    return lambda *parts: torch.stack([x.sin() for x in parts], -1), tuple(torch.randn(count, 8, 16))


def sliced(count: int) -> Case:
    return lambda x: [(row * at).cos() for at, row in enumerate(x)], (torch.randn(count, 8, 16),)


def sliced_and_stacked(count: int) -> Case:
    return lambda x: torch.stack([x[:, at] * at for at in range(count)]), (torch.randn(8, count, 15),)


def assigned(count: int) -> Case:
    def model(x: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for at in range(count):
            result[at] = x[count - 1 - at] * at
        return result

    return model, (torch.randn(count, 16),)


KINDS: dict[str, tuple[Callable[[int], Case], int]] = {
    "Layers": (layers, 50),
    "Rounds of reshapes and transposes": (reshapes, 50),
    "Tensors stacked": (stacked, 20),
    "Slices returned": (sliced, 20),
    "Slices stacked": (sliced_and_stacked, 20),
    "Slices assigned": (assigned, 20),
}


@torch.no_grad()
def seconds_to_first_result(make: Callable[[int], Case], count: int) -> float:
    pumice.compile(*make(2))  # imports and the driver's start are the same for every size
    model, args = make(count)
    start = time.perf_counter()
    results = pumice.compile(model, args, fallback=False)(*args)
    seconds = time.perf_counter() - start
    torch.testing.assert_close(results, model(*args), rtol=1e-3, atol=1e-3)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="measurements at a time")
    jobs = parser.parse_args().jobs
    os.environ.update(NO_CACHES)
    print("| Model | Sizes | Seconds | Growth |\n| --- | --- | --- | --- |")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        pending = {
            name: [pool.submit(seconds_to_first_result, make, count) for count in (least, 10 * least)]
            for name, (make, least) in KINDS.items()
        }
        for name, futures in pending.items():
            least, (small, large) = KINDS[name][1], (future.result() for future in futures)
            print(
                f"| {name} | {least}, {10 * least} | {small:.1f}, {large:.1f} | {large / small:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
