"""From the start of a process to a saved BERT's first result, with warm caches and without PyTorch."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

import pumice

_RUNS = 7
_CHILD = """
import json, sys, time
start = time.time()
import pumice
imported = time.time()
import numpy as np
program = pumice.load(sys.argv[1])
program(np.ones((1, 128), np.int64))
done = time.time()
assert "torch" not in sys.modules
import resource
print(json.dumps([imported - start, done, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10]))
"""
_LAUNCHER = (
    "import subprocess, sys, time; print(time.time(), flush=True); subprocess.run(sys.argv[1:], check=True)"
)
"""A child's peak memory starts from its parent's, so a small process starts it."""


def measure(path: Path) -> tuple[float, float, float]:
    """Seconds to import, seconds to the first result, and peak resident bytes."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-c", _CHILD, path]
    environment = os.environ | {"PUMICE_CACHE": str(path.parent / "cache")}
    start, figures = subprocess.check_output(command, env=environment, text=True).splitlines()  # type: ignore[arg-type]
    importing, done, peak = json.loads(figures)
    return importing, done - float(start), peak


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "bert.pumice"
        pumice.export(*workloads.build("bert-base-b1"), path, precision="fp16")
        cold, size = measure(path)[1], path.stat().st_size
        importing, first, peak = map(
            statistics.median, zip(*(measure(path) for _ in range(_RUNS)), strict=True)
        )
    print(f"{pumice.devices()[0].name}; medians of {_RUNS} processes")
    print(f"import pumice: {importing:.3f} s")
    print(f"First result: {first:.2f} s; {cold:.1f} s with Pumice's cache empty")
    print(f"Peak host memory: {peak / 2**20:.0f} MiB, {peak / size:.2f} of the file's {size / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
