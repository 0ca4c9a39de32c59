"""Asks an operator's CPU kernel how it lays out its results, where its fake kernel is known to be wrong."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import tree_leaves, tree_map
from pumice.pytorch.tensors import extent
from pumice.pytorch.translate.sizes import SYMBOLIC, hint_of

_FFTS = {f"fft_{kind}fft{axes}" for kind in ("", "i", "r", "ir", "h", "ih") for axes in ("", "2", "n")}
_FFTS |= {"_fft_r2c", "_fft_c2c", "_fft_c2r"}
"""In PyTorch 2.11 their fake strides are wrong for row-major operands too."""
_RANDOM = ("normal", "rrelu", "rrelu_with_noise")
WRONG_FAKE_STRIDES = {
    *(*_FFTS, "stft", *_RANDOM),
    *("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"),
    "_native_batch_norm_legit_no_training",
    *("copysign", "div", "divide", "floor_divide", "floordiv", "xlogy", "special_xlog1py"),
    *("pow", "__rpow__", "float_power"),
    *("interpolate", "upsample_nearest", "upsample_nearest1d", "_upsample_nearest_exact1d"),
    *("upsample_nearest3d", "_upsample_nearest_exact3d", "channel_shuffle", "max_unpool2d"),
    *("pad", "reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
    *("index", "_unsafe_index", "getitem", "index_fill"),
    *("heaviside", "ldexp", "logaddexp", "logical_and", "logical_or", "logical_xor", "isin", "one_hot"),
    *("logsigmoid", "log_sigmoid", "log_sigmoid_forward", "max_pool1d"),
    *("nll_loss", "nll_loss_nd", "nll_loss2d_forward", "cross_entropy", "cross_entropy_loss"),
    *("binary_cross_entropy", "native_dropout_backward"),
}
"""Their fake kernels order a result's axes otherwise than their real ones, for some strided operands."""


def real_results(name: str, function: Callable[..., Any], arguments: Any) -> Any:
    """`function(arguments)` on real tensors that are laid out like the fake ones among the `arguments`.

    None if the fake kernel of operator `name` is right for them, or if the real one cannot be asked.
    """
    leaves = tree_leaves(arguments)
    if name not in WRONG_FAKE_STRIDES or not all(map(has_example, leaves)):
        return None
    if name not in _FFTS and all(is_row_major(x) for x in leaves if isinstance(x, Tensor)):
        return None
    if name in _RANDOM:  # asking must not use up the caller's random numbers
        function = torch.random.fork_rng(devices=[])(function)
    with ThreadPoolExecutor(1) as untraced:  # modes and dispatch keys belong to a thread
        return untraced.submit(_probe, function, tree_map(_without_symbols, arguments)).result()


def has_example(leaf: Any) -> bool:
    """A sparse tensor has no strides, and a size that depends on the data has no value yet."""
    if isinstance(leaf, Tensor):
        return leaf.layout is torch.strided and all(map(has_example, (*leaf.shape, *leaf.stride())))
    return not (isinstance(leaf, SYMBOLIC) and hint_of(leaf) is None)


def is_row_major(x: Tensor) -> bool:
    """For the example's sizes, which adds no guard."""
    shape, strides = _hints(x.shape), _hints(x.stride())
    return all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


class _StandIn:
    """Makes real tensors with the layout of a fake one."""

    def __init__(self, fake: Tensor) -> None:
        self._shape, self._strides, self._dtype = _hints(fake.shape), _hints(fake.stride()), fake.dtype

    def filled(self, integer: int, widened: bool) -> Tensor:
        dtype = self._dtype
        is_float = dtype.is_floating_point or dtype.is_complex
        dtype = torch.promote_types(dtype, torch.float32) if widened and is_float else dtype
        # NumPy's zeros take no memory until they are written, so a lookup in a large table costs little.
        zeros = np.zeros(max(extent(self._shape, self._strides), 1) * dtype.itemsize, np.uint8)
        made = torch.from_numpy(zeros).view(dtype).as_strided(self._shape, self._strides)
        return made if is_float or not integer else made.fill_(integer)


def _without_symbols(leaf: Any) -> Any:
    return _StandIn(leaf) if isinstance(leaf, Tensor) else hint_of(leaf)


def _probe(function: Callable[..., Any], arguments: Any) -> Any:
    def call(integer: int, widened: bool) -> Any:
        return function(
            tree_map(lambda x: x.filled(integer, widened) if isinstance(x, _StandIn) else x, arguments)
        )

    # An index may have to be 0, and a divisor cannot be. The kernel may lack half, or count on autocast.
    for attempt in (0, False), (1, False), (0, True):
        with suppress(Exception):
            return call(*attempt)
    return None


def _hints(sizes: Any) -> list[int]:
    return list(map(hint_of, sizes))
