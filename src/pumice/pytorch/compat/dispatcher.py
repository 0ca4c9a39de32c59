"""Operators, their schemas, dispatch modes and pytrees. It is as quick to import as `torch`."""

from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OperatorBase as OperatorBase
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch.utils import _python_dispatch, _pytree

pytree = _pytree
TreeSpec = _pytree.TreeSpec
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
is_deterministic = torch._C._get_deterministic_algorithms
"""`torch.are_deterministic_algorithms_enabled`, without a call in Python."""


def schema_of(operator: Any) -> Any:
    return operator._schema


def takes_symbolic_ints(formal: Any) -> bool:
    """Whether an argument of a schema is a SymInt, or an optional or a list of them."""
    type = formal.real_type
    while type.containedTypes():
        (type,) = type.containedTypes()
    return bool(type.kind() == "SymIntType")


def overload_name(operator: Any) -> str:
    return str(operator._overloadname)


def is_mutating(target: object) -> bool:
    """Whether a node's target is an operator that writes an argument."""
    return hasattr(target, "_schema") and bool(target._schema.is_mutable)


def is_dispatched(operator: Any) -> bool:
    """Whether the dispatcher knows it. It does not know TorchScript's built-ins."""
    return torch._C._dispatch_has_kernel(operator.name())


def is_composite(operator: Any) -> bool:
    """Whether PyTorch writes it in terms of other operators, for every device."""
    return is_dispatched(operator) and torch._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), "CompositeImplicitAutograd"
    )


def is_autocast_on_cuda(name: str) -> bool:
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "AutocastCUDA"
    )


def custom_op_module(name: str) -> str | None:
    """The module that defines a `torch.library.custom_op`; None for any other operator."""
    return str(OPDEFS[name]._init_fn.__module__) if name in OPDEFS else None


def custom_op_body(operator: Any) -> Any:
    """The function of a `torch.library.custom_op` that writes no argument, if no device has another."""
    found = OPDEFS.get(operator.name()) if isinstance(operator, OpOverload) else None
    return None if found is None or is_mutating(operator) or len(found._backend_fns) != 1 else found._init_fn


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether it has no elements, since a graph is being made."""
    return type(tensor) is not torch.Tensor and bool(torch._subclasses.fake_tensor.is_fake(tensor))


def sees_lazy_views(operator: Any) -> bool:
    """Whether its kernel is handed conjugated and negated views as they are."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(operator.name(), "Conjugate") or has(operator.name(), "Negative")
