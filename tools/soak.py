"""Checks that need a real GPU with 16 GiB: repeatability, huge tensors, and running out of memory.

Run it with `make soak`.
"""

import argparse
import gc
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import workloads

import pumice
from pumice.vulkan import open_device

HUGE = 2**31 + 4096
THREADS = 8


def host_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def repeats(name: str, precision: Literal["fp16"] | None, calls: int) -> str:
    model, inputs = workloads.build(name)
    with pumice.compile(model, inputs, precision=precision, fallback=False) as program:
        first, heap = program(*inputs).numpy().tobytes(), open_device().local_heap

        def differs(_turn: int) -> bool:
            return bool(program(*inputs).numpy().tobytes() != first)

        differs(0)
        host, device = host_mib(), heap.reserved_bytes
        assert not any(map(differs, range(calls))), "results differ"
        growth = f"host {host_mib() - host:+.1f} MiB, device {heap.reserved_bytes - device:+} bytes"
        with ThreadPoolExecutor(THREADS) as pool:
            turns = range(max(calls // 5, THREADS))
            assert not any(pool.map(differs, turns)), "results differ between threads"
    return f"{calls} calls are bit-identical, and so are {THREADS} threads' ({growth})"


def right_or_refused(work: Callable[[], bool]) -> str:
    try:
        assert work(), "wrong"
    except (pumice.UnsupportedError, pumice.OutOfMemoryError) as error:
        return f"refused: {' '.join(str(error).split())[:160]}"
    return "right"


def copies(count: int) -> bool:
    array = np.resize(np.arange(251, dtype=np.uint8), count)
    return np.array_equal(pumice.tensor(array).clone().numpy(), array)


def adds(count: int, dtype: torch.dtype) -> bool:
    x = torch.arange(101).to(dtype).repeat(count // 101 + 1)[:count]
    program = pumice.compile(lambda x: (x + 1, x.amax()), (x,), fallback=False)
    plus_one, most = program(x)
    return torch.equal(plus_one, x + 1) and int(most) == 100


def sums_rows_of_a_product() -> bool:
    x = torch.rand(1 << 16)
    program = pumice.compile(lambda x: (x[:, None] * x).sum(1), (x,), fallback=False)
    return torch.allclose(program(x), x * x.sum(), rtol=1e-4)


def multiplies_in_several_submits() -> str:
    a, queue = torch.randn(16384, 16384), open_device().queue
    program, on_device = pumice.compile(lambda a: a @ a, (a,), precision="fp16"), pumice.tensor(a)
    before = queue.submitted
    result = program(on_device)
    submits, want = queue.submitted - before, a[::509] @ a
    error = float((torch.from_numpy(result.numpy()[::509]) - want).norm() / want.norm())
    assert submits > 1 and error < 2e-3, f"{submits} submits, error {error}"
    return f"{submits} submits, error {error:.1e}"


def runs_out_of_memory() -> str:
    device, layer = open_device(), torch.nn.Linear(16384, 16384)
    free = device.free_bytes()
    held = [device.allocate(1 << 29) for _ in range((free >> 29) - 1)]
    try:
        pumice.compile(layer, (torch.ones(2, 16384),))
    except pumice.OutOfMemoryError as error:
        held.clear()
        pumice.compile(layer, (torch.ones(2, 16384),)).close()
        return f"{error} Free memory has since changed by {(device.free_bytes() - free) / 2**20:+.0f} MiB."
    raise AssertionError("it was not refused")


def all_checks(calls: int) -> dict[str, Callable[[], str]]:
    precisions: list[Literal["fp16"] | None] = ["fp16", None]
    checks: dict[str, Callable[[], str]] = {
        f"{name} {precision or 'float32'}": partial(repeats, name, precision, calls)
        for name in ("resnet50-b1", "bert-base-b1")
        for precision in precisions
    }
    large: dict[str, Callable[[], bool]] = {
        "copying past 2^31 elements": partial(copies, HUGE),
        "computing past 2^31 elements": partial(adds, HUGE, torch.uint8),
        "computing just below 2^31 elements": partial(adds, 2**31 - 8192, torch.uint8),
        "computing just below 4 GiB": partial(adds, 2**30 - 2**21, torch.float32),
        "2^32 elements that never reach memory": sums_rows_of_a_product,
    }
    checks |= {name: partial(right_or_refused, work) for name, work in large.items()}
    return checks | {"a long matmul": multiplies_in_several_submits, "a full device": runs_out_of_memory}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="run only the checks with this in their name")
    parser.add_argument("--calls", type=int, default=1000, help="how often each model is called")
    chosen = parser.parse_args()
    known = all_checks(chosen.calls)
    checks = {name: check for name, check in known.items() if chosen.part in name}
    if not checks:
        parser.error(f"the checks are: {'; '.join(known)}")
    if chosen.calls < 1:
        parser.error("--calls must be at least 1")
    print(open_device().info)
    failures = 0
    for name, check in checks.items():
        start = time.perf_counter()
        try:
            with torch.no_grad():
                outcome = check()
        except AssertionError as error:
            failures, outcome = failures + 1, f"FAILED: {error}"
        print(f"{name}: {outcome} [{time.perf_counter() - start:.0f} s]", flush=True)
        gc.collect()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
