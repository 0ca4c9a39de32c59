"""Compile time and memory for BERT in fp16 with empty caches, at its own depth and ten times that."""

import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from measuring import NO_CACHES

import pumice
from pumice.vulkan import open_device

_MIB = 1 << 20


def measure(layers: int) -> str:
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers)).eval()
    ids = torch.randint(30522, (32, 128))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    program = pumice.compile(model, (ids,), precision="fp16", fallback=False)
    seconds = time.perf_counter() - start
    host = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    report, reserved = program.report, open_device().local_heap.reserved_bytes
    sizes = host, report.weight_bytes, report.activation_bytes, reserved
    mebibytes = " | ".join(f"{size / _MIB:,.0f}" for size in sizes)
    return f"| {layers} | {report.dispatches} | {seconds:.1f} | {mebibytes} |"


def main() -> None:
    os.environ.update(NO_CACHES)
    print("| Layers | Dispatches | Seconds | Peak host growth, MiB | Weights | Activations | Device memory |")
    print("| --- " * 7 + "|")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print(*pool.map(measure, (12, 120)), sep="\n")


if __name__ == "__main__":
    main()
