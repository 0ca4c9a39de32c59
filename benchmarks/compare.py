"""Times Pumice beside PyTorch on CUDA, in one run on one card, after checking every result.

Each workload has a process of its own. They all compile at once, then take turns to be timed.
Both sides' inputs and outputs are in pinned host memory.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import statistics
import sys
import traceback
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import heavy_workloads
import torch
import workloads
from measuring import Call, finished, median_ms, pipelined_call, relative_error, resident_call

import pumice
from pumice.lowering import calibrated
from pumice.pytorch.device.pinned import pin  # `pin_memory()` on "vk", which leaves CUDA its own
from pumice.vulkan import open_device

TOLERANCES = {"fp16": 1e-2, "fp32": 1e-4}
PEERS = {"ncnn": "with_ncnn", "ONNX Runtime": "with_onnx_runtime"}
SIDES = ["pumice", "pumice tuned", "compiled", "eager", *PEERS, "pumice resident", "compiled resident"]
SIDES += ["tuned resident", "pumice pageable", "pumice pipelined", "pumice CUDA-pinned"]
SUITES = {
    "small": workloads.WORKLOADS,
    "heavy": heavy_workloads.WORKLOADS,
    "kernels": heavy_workloads.KERNELS,
}
Row = dict[str, Any]
Inputs = tuple[torch.Tensor, ...]


def pumice_calls(model: torch.nn.Module, inputs: Inputs, half: bool, tune: bool) -> dict[str, Call]:
    program = pumice.compile(model, inputs, precision="fp16" if half else None, fallback=False)
    pinned, by_cuda = list(map(pin, inputs)), [x.pin_memory() for x in inputs]
    calls = {"pumice": lambda: program(*pinned), "pumice resident": resident_call(program, *inputs)}
    calls |= {"pumice pageable": lambda: program(*inputs), "pumice CUDA-pinned": lambda: program(*by_cuda)}
    calls["pumice pipelined"] = pipelined_call(program, *inputs)
    if tune:
        tuned = pumice.compile(model, inputs, precision="fp16" if half else None, fallback=False, tune=True)
        calls |= {"pumice tuned": lambda: tuned(*pinned), "tuned resident": resident_call(tuned, *inputs)}
    return calls


def on_cuda(inputs: Iterable[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    uploaded = (x.cuda(non_blocking=True) for x in inputs)
    return [x.to(dtype) if x.is_floating_point() else x for x in uploaded]


def cuda_calls(model: torch.nn.Module, inputs: Inputs, half: bool, compiled: bool) -> dict[str, Call]:
    dtype = torch.float16 if half else torch.float32
    model = deepcopy(model).cuda()
    rotary = {x: x.inv_freq for x in model.modules() if hasattr(x, "inv_freq")}
    model.to(dtype)
    for layer, frequencies in rotary.items():  # `from_pretrained` leaves them in float32 too
        layer.inv_freq = frequencies
    if any(isinstance(layer, torch.nn.BatchNorm2d | torch.nn.GroupNorm) for layer in model.modules()):
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    pinned, resident = [x.pin_memory() for x in inputs], on_cuda(inputs, dtype)
    given = inputs[0].dtype if inputs[0].is_floating_point() else torch.float32
    result = torch.empty(model(*resident).shape, dtype=given, pin_memory=True)
    calls: dict[str, Call] = {"eager": lambda: result.copy_(model(*on_cuda(pinned, dtype)).to(given))}
    if compiled:
        fast = torch.compile(model, mode="reduce-overhead")
        calls["compiled"] = lambda: result.copy_(fast(*on_cuda(pinned, dtype)).to(given))
        calls["compiled resident"] = finished(lambda: fast(*resident), torch.cuda.synchronize)
    return calls


def prepare_ours(name: str, precision: str, tune: bool) -> tuple[Row, dict[str, Call]]:
    """Pumice and CUDA, each checked against eager float32."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    model, inputs = (workloads if name in workloads.WORKLOADS else heavy_workloads).build(name)
    expected, half = deepcopy(model).cuda()(*on_cuda(inputs, torch.float32)).cpu(), precision == "fp16"
    calls = pumice_calls(model, inputs, half, tune and half) | cuda_calls(model, inputs, half, compiled=half)
    row: Row = {}
    for side in [side for side in calls if "resident" not in side]:
        row[f"{side} error"] = error = relative_error(calls[side](), expected)
        if not error <= TOLERANCES[precision]:
            raise RuntimeError(f"{name}: {side} is {error:.1e} from eager float32")
    return row, calls


def measure(name: str, precision: str, peer: str | None, tune: bool, ready: Any, turn: Any) -> Row:
    try:
        torch.set_num_threads(2)
        torch.set_grad_enabled(False)
        if peer is None:
            row, calls = prepare_ours(name, precision, tune)
        else:
            call, error = importlib.import_module(f"peers.{PEERS[peer]}").prepare(name)
            row, calls = {f"{peer} error": error}, {peer: call}
        for call in [*calls.values()] * 3:
            call()
    except Exception:
        traceback.print_exc()
        row, calls = {"failed": peer or "pumice"}, {}
    ready.wait()
    with turn:
        return row | {side: median_ms(call) for side, call in calls.items()}


def print_table(rows: dict[tuple[str, str], Row]) -> None:
    sides = [side for side in SIDES if any(side in row for row in rows.values())]
    print(f"| Workload | {' | '.join(sides)} | error |\n{'| --- ' * (len(sides) + 2)}|")
    for (name, precision), row in rows.items():
        times = " | ".join(f"{row[side]:.2f}" if side in row else "" for side in sides)
        label = name if precision == "fp16" else f"{name}, float32"
        print(f"| {label} | {times} | {row.get('pumice error', math.nan):.1e} |")
    for (name, _), row in rows.items():
        if operations := heavy_workloads.OPERATIONS.get(name):
            rates = (
                f"{side} {operations / row[side] / 1e9:.0f}" for side in row if side.endswith("resident")
            )
            print(f"{name}, TFLOP/s: {', '.join(rates)}")
    for ours, theirs in (
        ("pumice", "compiled"),
        ("pumice resident", "compiled resident"),
        ("pumice", "pumice tuned"),
    ):
        if ratios := [row[ours] / row[theirs] for row in rows.values() if theirs in row]:
            mean = statistics.geometric_mean(ratios)
            print(f"{ours} over {theirs}: geometric mean {mean:.2f}, worst {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = [name for suite in SUITES.values() for name in suite]
    parser.add_argument(
        "names", nargs="*", default=["small"], metavar="WORKLOAD", help=", ".join([*SUITES, *every])
    )
    parser.add_argument(
        "--float32", action="store_true", help="also time ResNet and BERT at batch 32 in float32"
    )
    parser.add_argument("--tune", action="store_true", help="also time tune=True")
    parser.add_argument(
        "--peers", action="store_true", help="also time ncnn and ONNX Runtime on ResNet and BERT"
    )
    parser.add_argument("--json", type=Path, help="write all figures here")
    options = parser.parse_args()
    names = [name for given in options.names for name in SUITES.get(given, [given])]
    if unknown := set(names) - set(every):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        sys.exit("The comparison needs an NVIDIA GPU and a CUDA build of PyTorch.")
    classics = [name for name in names if name.startswith(("resnet", "bert"))]
    jobs: list[tuple[str, str, str | None]] = [(name, "fp16", None) for name in names]
    jobs += [(name, "fp32", None) for name in classics if options.float32 and name.endswith("b32")]
    jobs += [(name, "fp16", peer) for name in classics for peer in PEERS if options.peers]
    calibrated(open_device())  # while the GPU is idle; the workers find the result in the cache
    context = multiprocessing.get_context("spawn")
    rows: dict[tuple[str, str], Row] = {}
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        ready, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(measure, *job, options.tune, ready, turn) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            rows.setdefault(job[:2], {}).update(future.result())
        device = pumice.devices()[0]
        print(f"{device.name}, {device.driver}, PyTorch {torch.__version__}; median milliseconds\n")
        print_table(rows)
        if options.json:
            listed = [
                {"workload": name, "precision": precision} | row for (name, precision), row in rows.items()
            ]
            options.json.write_text(json.dumps(listed, indent=2))
    if failed := [f"{name} ({row['failed']})" for (name, _), row in rows.items() if "failed" in row]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
