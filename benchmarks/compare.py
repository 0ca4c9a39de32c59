"""Times Pumice beside PyTorch on CUDA, in one run on one card, after checking every result.

Each workload has a process of its own. They all compile at once, then take turns to be timed.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import workloads

import pumice

TOLERANCES = {"fp16": 1e-2, "fp32": 1e-4}
Call = Callable[[], Any]


def median_ms(call: Call, repeats: int = 50) -> float:
    for _ in range(10):
        call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def finished(start: Call, wait: Call) -> Call:
    return lambda: (start(), wait())


def pumice_calls(model: torch.nn.Module, x: torch.Tensor, half: bool) -> dict[str, Call]:
    program = pumice.compile(model, (x,), precision="fp16" if half else None, fallback=False)
    resident = pumice.tensor(x)
    queue = resident._device.queue
    return {"pumice": lambda: program(x), "pumice resident": finished(lambda: program(resident), queue.drain)}


def cuda_calls(model: torch.nn.Module, x: torch.Tensor, half: bool, compiled: bool) -> dict[str, Call]:
    dtype = torch.float16 if half else torch.float32
    model = deepcopy(model).to("cuda", dtype)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def upload() -> torch.Tensor:
        return x.cuda().to(dtype) if x.is_floating_point() else x.cuda()

    calls: dict[str, Call] = {"eager": lambda: model(upload()).float().cpu()}
    if compiled:
        fast, resident = torch.compile(model, mode="reduce-overhead"), upload()
        calls["compiled"] = lambda: fast(upload()).float().cpu()
        calls["compiled resident"] = finished(lambda: fast(resident), torch.cuda.synchronize)
    return calls


def measure(name: str, precision: str, compiled: bool, ready: Any, turn: Any) -> dict[str, Any]:
    try:
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False
        model, (x,) = workloads.build(name)
        expected = deepcopy(model).cuda()(x.cuda()).cpu()
        start = time.perf_counter()
        calls = pumice_calls(model, x, precision == "fp16")
        row: dict[str, Any] = {
            "workload": name,
            "precision": precision,
            "compile s": time.perf_counter() - start,
        }
        calls |= cuda_calls(model, x, precision == "fp16", compiled)
        for side in [side for side in calls if "resident" not in side]:
            row[f"{side} error"] = error = float((calls[side]() - expected).norm() / expected.norm())
            if not error <= TOLERANCES[precision]:
                raise RuntimeError(f"{name}: {side} is {error:.1e} from eager float32")
        for call in [*calls.values()] * 3:
            call()
    finally:
        ready.wait()
    with turn:
        return row | {side: median_ms(call) for side, call in calls.items()}


def print_table(rows: list[dict[str, Any]]) -> None:
    sides = ["pumice", "eager", "compiled", "pumice resident", "compiled resident"]
    print(f"| Workload | Precision | {' | '.join(sides)} | error |\n{'| --- ' * (len(sides) + 3)}|")
    for row in rows:
        times = " | ".join(f"{row[side]:.2f}" if side in row else "" for side in sides)
        print(f"| {row['workload']} | {row['precision']} | {times} | {row['pumice error']:.1e} |")
    if ratios := [row["pumice"] / row["compiled"] for row in rows if "compiled" in row]:
        mean = statistics.geometric_mean(ratios)
        print(f"\nPumice's time over compiled CUDA's: geometric mean {mean:.2f}, worst {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(workloads.WORKLOADS))
    parser.add_argument(
        "--fp32", nargs="*", default=[], metavar="WORKLOAD", help="also time these in float32"
    )
    parser.add_argument("--json", type=Path, help="write all figures here")
    options = parser.parse_args()
    if unknown := {*options.names, *options.fp32} - workloads.WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("The comparison needs an NVIDIA GPU and a CUDA build of PyTorch.")
    jobs = [(name, "fp16", True) for name in options.names or workloads.WORKLOADS]
    jobs += [(name, "fp32", False) for name in options.fp32]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        ready, turn = manager.Barrier(len(jobs)), manager.Lock()
        rows = [future.result() for future in [pool.submit(measure, *job, ready, turn) for job in jobs]]
    device = pumice.tensor(0).device
    print(f"{device.name}, {device.driver}, PyTorch {torch.__version__}; median milliseconds\n")
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
