"""Whether to cut a GEMM's K into slices for several workgroups, whose sums a second kernel adds up."""

from collections.abc import Callable, Iterable

from pumice.ir import DType
from pumice.kernels.matmul.heuristics import least_nanoseconds
from pumice.spirv import Capabilities

# The H200's, on which the GEMM's cost model was fitted.
_DISPATCH_NANOSECONDS, _CORE_BYTES_A_NANOSECOND = 3000, 28
CLEAR_WIN = 0.85
"""Of the estimated time. A second kernel is not worth a gain that may be the estimate's error."""
_FUSED_SHARE = 0.2
SPLITS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128)
LEAST_K_PER_SPLIT = 512
LARGE_TILE = 128


def best_split(
    sizes_of: Callable[[int], tuple[int, int, int, int]],
    choices: Iterable[int],
    dtype: DType,
    device: Capabilities,
    most_fused: int = 0,
) -> tuple[float, int]:
    """The estimated nanoseconds, and the slices that take them. `sizes_of` gives their batch, M, N and K.

    Up to `most_fused` slices are often added up by a kernel that would run anyway.
    """
    batch, m, n, k = sizes_of(1)
    whole, results = (least_nanoseconds((batch, m, n, k), dtype, device), 1), batch * m * n

    def adding(splits: int) -> float:
        """The partial sums are written in float32 and read again."""
        return pass_nanoseconds(8 * splits * results, device) * (_FUSED_SHARE if splits <= most_fused else 1)

    found = [
        (least_nanoseconds(sizes_of(x), dtype, device) + adding(x), x)
        for x in choices
        if x * LEAST_K_PER_SPLIT <= k and x * results <= 2 * device.cores * LARGE_TILE**2
    ]
    best = min(found, default=whole)
    return best if best[0] < CLEAR_WIN * whole[0] else whole


def pass_nanoseconds(nbytes: int, device: Capabilities) -> float:
    """Of one more kernel, which moves so many bytes."""
    moving = nbytes / (device.cores * _CORE_BYTES_A_NANOSECOND)
    return _DISPATCH_NANOSECONDS * device.slowness.dispatch + moving * device.slowness.memory
