"""Single operators on "vk", beside CUDA, the CPU, and the trip to the CPU that each replaces."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from measuring import finished, median_ms

import pumice.eager


def positive_definite(count: int, order: int) -> torch.Tensor:
    a = torch.randn(count, order, order)
    return a @ a.mT / order + torch.eye(order)


WORK: dict[str, tuple[Callable[..., Any], Callable[[int], torch.Tensor], int]] = {
    "rfft, frames of 400": (torch.fft.rfft, lambda n: torch.randn(n, 400), 3000),
    "fft, one row": (torch.fft.fft, lambda n: torch.randn(n, dtype=torch.complex64), 1 << 20),
    "sort, rows of 4,096": (lambda x: x.sort().values, lambda n: torch.randn(n, 4096), 256),
    "top 50 of 50,000": (lambda x: x.topk(50).values, lambda n: torch.randn(n, 50_000), 32),
    "cumsum": (lambda x: x.cumsum(0), torch.rand, 1 << 22),
    "nonzero": (torch.nonzero, lambda n: torch.rand(n, 1024) < 0.1, 1024),
    "cholesky, matrices of 64": (torch.linalg.cholesky, lambda n: positive_definite(n, 64), 256),
    "cholesky, one matrix": (torch.linalg.cholesky, lambda n: positive_definite(1, n), 256),
    "solve, matrices of 64": (
        lambda a: torch.linalg.solve(a, a[..., :4]),
        lambda n: positive_definite(n, 64),
        256,
    ),
    "solve, one matrix": (
        lambda a: torch.linalg.solve(a, a[..., :4]),
        lambda n: positive_definite(1, n),
        256,
    ),
}
"""Each with what makes its input for a size, and a usual size."""


def row(name: str, size: int, peer: str) -> str:
    function, make, _ = WORK[name]
    x = make(size)
    ours, theirs, expected = x.to("vk"), x.to(peer), function(x)
    tolerance = 0 if expected.dtype is torch.int64 else 1e-4 * float(expected.abs().max())
    torch.testing.assert_close(function(ours).cpu(), expected, rtol=0, atol=tolerance)
    times = (
        median_ms(finished(lambda: function(ours), torch.accelerator.synchronize)),
        median_ms(finished(lambda: function(theirs), torch.get_device_module(peer).synchronize)),
        median_ms(lambda: function(x)),
        median_ms(finished(lambda: function(ours.cpu()).to("vk"), torch.accelerator.synchronize)),
    )
    return f"| {name} | {size:,} | {' | '.join(f'{ms:.3f}' for ms in times)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose names have one of these")
    parser.add_argument("--tiny", action="store_true", help="one small size, to try the script")
    parser.add_argument("--peer", default="cuda")
    given = parser.parse_args()
    print(f"{pumice.devices()[0].name}, in ms\n")
    print(f"| Work | Size | Pumice | {given.peer} | CPU | Trip to the CPU |")
    print("| --- " * 6 + "|")
    for name, (*_, usual) in WORK.items():
        if not given.words or any(word in name for word in given.words):
            for size in [4] if given.tiny else [usual, 10 * usual]:
                print(row(name, size, given.peer), flush=True)


if __name__ == "__main__":
    main()
