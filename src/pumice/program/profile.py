"""Where a call's time on the GPU goes."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from os import PathLike
from pathlib import Path

from pumice.runtime.nodes import Timing


@dataclass(frozen=True, kw_only=True)
class DispatchProfile:
    kernel: str
    module: str
    """The path of the user's module that most of the work comes from."""
    seconds: float
    flops: int
    """Of its matmuls; zero for other kernels."""
    bytes: int
    """That it has to read and write, if it touches each element once."""


@dataclass(frozen=True)
class Profile:
    """Prints as a table. Timing keeps dispatches from overlapping, so the sum is a little above a call's."""

    dispatches: list[DispatchProfile]

    @property
    def seconds(self) -> float:
        return sum(dispatch.seconds for dispatch in self.dispatches)

    def save_trace(self, path: str | PathLike[str]) -> None:
        """Write a trace that https://ui.perfetto.dev opens."""
        starts = accumulate((dispatch.seconds for dispatch in self.dispatches), initial=0.0)
        events = [
            {
                "name": f"{x.kernel} {x.module}".strip(),
                "cat": x.kernel,
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": start * 1e6,
                "dur": x.seconds * 1e6,
                "args": {"module": x.module, "flops": x.flops, "bytes": x.bytes},
            }
            for x, start in zip(self.dispatches, starts, strict=False)
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def __str__(self) -> str:
        lines = [f"{'Kernel':18} {'Time, us':>9} {'Share':>6} {'TFLOP/s':>8} {'GB/s':>7}  Module"]
        total = self.seconds or 1
        for x in self.dispatches:
            seconds = max(x.seconds, 1e-9)
            rate = f"{x.flops / seconds / 1e12:.2f}" if x.flops else ""
            figures = (
                f"{x.seconds * 1e6:9.1f} {x.seconds / total:6.1%} {rate:>8} {x.bytes / seconds / 1e9:7.1f}"
            )
            lines.append(f"{x.kernel:18} {figures}  {x.module}".rstrip())
        return "\n".join([*lines, f"{'Total':18} {self.seconds * 1e6:9.1f}"])


def summarize(runs: Sequence[Sequence[Timing]]) -> Profile:
    return Profile(
        [
            DispatchProfile(
                kernel=same[0].node.label,
                module=same[0].node.module,
                seconds=statistics.median(timing.seconds for timing in same),
                flops=same[0].flops,
                bytes=same[0].bytes,
            )
            for same in zip(*runs, strict=True)
        ]
    )
