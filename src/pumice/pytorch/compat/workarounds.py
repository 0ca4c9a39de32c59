"""Faults in PyTorch's tracing, mended only while Pumice traces."""

import copy
import logging
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from traceback import StackSummary
from types import SimpleNamespace
from typing import Any

import torch
from torch import _meta_registrations
from torch._C import DispatchKey
from torch._decomp import decomposition_table, decompositions
from torch._dynamo import config
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.variables.tensor import TensorVariable
from torch._export import utils as export_utils
from torch._ops import OperatorBase
from torch._subclasses import fake_impls
from torch.export import ExportedProgram, _trace, _unlift, exported_program
from torch.fx import proxy
from torch.fx.proxy import TracerBase

from pumice.pytorch.compat.interpolation import interpolate_linearly
from pumice.pytorch.compat.margin_losses import MARGIN_LOSSES
from pumice.pytorch.compat.nearest import nearest_indices
from pumice.pytorch.compat.patching import replaced, wrap
from pumice.pytorch.compat.python_kernels import wrapped_kernels

_IN_PLACE_VIEWS = ("as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_")
tracing_lock = compile_lock
"""Tracing changes global state, such as `nn.Module.__call__`, so threads take turns, with Dynamo too."""


@contextmanager
def tracing() -> Iterator[None]:
    with tracing_lock, mended_tracing():
        yield


@contextmanager
def mended_tracing() -> Iterator[None]:
    """Patches PyTorch's tracing for the block. Some thread must hold `tracing_lock`."""
    lstm_layer: Any = decompositions.one_layer_lstm

    def lstm_layer_with_flat_state(*args: Any, **kwargs: Any) -> Any:
        # PyTorch 2.11 leaves a spare axis on the final state.
        output, state = lstm_layer(*args, **kwargs)
        return output, tuple(part.reshape(part.shape[-2:]) for part in state)

    with (
        replaced(decompositions, "one_layer_lstm", lstm_layer_with_flat_state),
        # PyTorch 2.11 branches on a remainder in pooling, and so ties dynamic sizes to the example's parity.
        replaced(_meta_registrations, "div_rtn", operator.floordiv),
        replaced(decompositions, "_compute_upsample_nearest_indices", nearest_indices),
        replaced(decompositions, "_upsample_linear", interpolate_linearly),
        replaced(decompositions, "_max_unpoolnd", partial(_checked_unpooling, decompositions._max_unpoolnd)),
        wrapped_kernels(MARGIN_LOSSES, lambda op, _stock, *args, **named: MARGIN_LOSSES[op](*args, **named)),
        # Export replaces the last copy into a buffer by its source, unconverted and not broadcast.
        replaced(exported_program, "_remove_unnecessary_copy_op_pass", lambda *unchanged: unchanged),
        # Export would write some assigned buffers back itself, after capture/assignments.py has.
        replaced(_trace, "register_buffer_assignment_hook", lambda *_: SimpleNamespace(remove=lambda: None)),
        # Export drops an archive's guards if a caller's path holds the name of certain libraries.
        replaced(_unlift, "_ok_to_generate_guards_fn", lambda: True),
        replaced(fake_impls, "_unique", partial(_fake_unique, fake_impls._unique)),
        _wrapped_rule(fake_impls.op_implementations_dict, torch.ops.aten.bincount.default, _fake_bincount),
        _wrapped_rule(decomposition_table, torch.ops.aten.pow.Tensor_Scalar, _unguarded_power),
        _wrapped_rule(decomposition_table, torch.ops.aten.pow.Scalar, _unguarded_power),
        _quick_composites(),
    ):
        yield


@contextmanager
def _quick_composites() -> Iterator[None]:
    """Export's bookkeeping of the composite operators would be a third of a small compile.

    It lists them again for each namespace, and builds a generic type for each of their thousands of kernels.
    """
    py_impl = OperatorBase.py_impl

    def quick_py_impl(op: Any, key: Any) -> Any:
        def register(kernel: Any) -> Any:
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()
            return kernel

        is_plain = isinstance(key, DispatchKey) and key not in op.py_kernels and key != DispatchKey.Python
        return register if is_plain else py_impl(op, key)

    with (
        replaced(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops)),
        replaced(OperatorBase, "py_impl", quick_py_impl),
    ):
        yield


def _checked_unpooling(
    original: Callable[..., Any], x: torch.Tensor, places: torch.Tensor, sizes: list[int], rank: int
) -> Any:
    """PyTorch's lets a place outside one channel land in another. Beyond them all, it raises."""
    return original(x, places.masked_fill((places < 0) | (places >= math.prod(sizes)), 2**62), sizes, rank)


def _fake_unique(
    original: Callable[..., Any],
    mode: Any,
    op: Any,
    x: torch.Tensor,
    dim: int | None,
    *rest: Any,
    **named: Any,
) -> tuple[torch.Tensor, ...]:
    """PyTorch's has a wrong shape for the axis -1, and wrong strides for any axis but the first.

    2.11 also gives indices and counts the elements' type.
    """
    dim = dim + x.dim() if dim is not None and -x.dim() <= dim < 0 else dim
    found, *others = original(mode, op, x, dim, *rest, **named)
    if dim:
        shape = [size for axis, size in enumerate(found.shape) if axis != dim]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        found = found.new_empty_strided(found.shape, [*strides[:dim], math.prod(shape), *strides[dim:]])
    return found, *(y.new_empty(y.shape, dtype=torch.int64) for y in others)


def _fake_bincount(original: Callable[..., Any], *args: Any, **named: Any) -> torch.Tensor:
    """PyTorch 2.11 gives the result the type of the indices."""
    weights, counts = named.get("weights", args[3] if len(args) > 3 else None), original(*args, **named)
    of_sums = torch.float32 if weights is not None and weights.dtype is torch.float32 else torch.float64
    return counts.new_empty(counts.shape, dtype=torch.int64 if weights is None else of_sums)  # type: ignore[no-any-return]


def _unguarded_power(original: Callable[..., Any], base: Any, exponent: Any) -> Any:
    """PyTorch 2.11 compares a number with 0.5, 1 and 2, which rules out dynamic sizes that give them."""
    tensor, number = (base, exponent) if isinstance(base, torch.Tensor) else (exponent, base)
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return original(base, exponent)
    dtype = torch.result_type(tensor, 1 if isinstance(number, torch.SymInt) else 1.0)
    scalar = torch.scalar_tensor(number, dtype=dtype, device="cpu")  # type: ignore[arg-type]
    return original(base, scalar) if tensor is base else original(scalar, exponent)


@contextmanager
def _wrapped_rule(rules: dict[Any, Any], op: Any, around: Callable[..., Any]) -> Iterator[None]:
    """`around` takes the rule that gives the operator's fake results, and then that rule's arguments."""
    original, rules[op] = rules[op], partial(around, rules[op])
    try:
        yield
    finally:
        rules[op] = original


def keeping_guards(exported: ExportedProgram) -> ExportedProgram:
    """Decomposing drops an archive's guards unless it has examples, of which it reads only the structure."""
    if exported.example_inputs is not None:
        return exported
    kept, structure = copy.copy(exported), exported.call_spec.in_spec
    kept._example_inputs = structure.unflatten([0] * structure.num_leaves)
    return kept


def guard_tensors_of_modules() -> None:
    """PyTorch 2.11 skips their guards while no attribute is reassigned, and so misses `requires_grad_`.

    Dynamo builds a graph's guards after its back end has returned, so this setting must stay.
    """
    config.skip_tensor_guards_with_matching_dict_tags = False


@cache
def follow_in_place_views() -> None:
    """After `x.unsqueeze_(0)` and its like, Dynamo would go on answering `x.shape` with the old sizes.

    It traces a frame before it calls a back end, so this must be done first, and stay.
    """

    def call_method(
        original: Callable[..., Any], self: Any, tx: Any, name: str, *rest: Any, **named: Any
    ) -> Any:
        result = original(self, tx, name, *rest, **named)
        if name in _IN_PLACE_VIEWS:
            self.synchronize_attributes(tx)
        return result

    wrap(TensorVariable, "call_method", call_method)


@contextmanager
def without_failure_logs() -> Iterator[None]:
    """Fake tensors log a traceback before they raise. An eager call then raises the CPU's own error."""
    with replaced(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True):
        yield


@contextmanager
def recording_frames(find: Callable[[], StackSummary]) -> Iterator[None]:
    """Chooses the frames that tracing records for each node, and saves it from looking up all the others."""
    captured = SimpleNamespace(summary=find)
    with (
        replaced(proxy, "CapturedTraceback", SimpleNamespace(extract=lambda: captured)),
        replaced(TracerBase, "_filter_traceback_frames", lambda _tracer, _stack: find()),
    ):
        yield


def bounds_a_masked_select(condition: Any) -> bool:
    """PyTorch caps that result by the size of the tensor before it broadcasts, which can be too little."""
    sizes = getattr(condition, "all_input_nodes", [])
    sources = [x.target for size in sizes for x in size.all_input_nodes]
    return getattr(condition, "target", None) is operator.le and sources == [
        torch.ops.aten.masked_select.default
    ]
