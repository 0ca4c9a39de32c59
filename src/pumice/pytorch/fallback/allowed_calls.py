"""The host calls that a saved file may hold: operators that do nothing but compute from their arguments."""

import re
from typing import Any

import torch

from pumice.errors import UnsupportedError
from pumice.ir import ops
from pumice.pytorch.compat.dispatcher import OpOverload, custom_op_module, is_dispatched, schema_of
from pumice.pytorch.fallback.host_calls import function_named

_ON_NUMBERS = {
    "_operator": """abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow rshift
        sub truediv xor""",
    "math": "acos asin atan ceil cos cosh floor log2 pow sin sinh sqrt tan tanh trunc",
    "torch": "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum _sym_sqrt",
    "builtins": "abs bool float int max min round",
}
_CONTROL_FLOW = """associative_scan auto_functionalized auto_functionalized_v2 cond map_impl scan while_loop
    with_effects"""
_CHECKS = """_assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors _local_scalar_dense
    allclose equal is_nonzero item sym_constrain_range sym_constrain_range_for_size sym_numel sym_size
    sym_storage_offset sym_stride"""
_NAMED = {
    *(f"{module}:{name}" for module, names in _ON_NUMBERS.items() for name in names.split()),
    *(f"higher_order.{name}" for name in _CONTROL_FLOW.split()),
}
_LIBRARIES = ("aten", "prims", "torch_nn", "torchvision")
_BARRED = re.compile(r"from_file|_?pin_memory|_reshape_alias.*|set(_data)?|.*_unsafe|_test_.*|_foobar")
"""They return tensors, but read files, touch devices or trust their arguments with memory."""
_SETTINGS = (torch.dtype, torch.layout, torch.memory_format)


def check_call(call: ops.HostCall) -> None:
    """Raises UnsupportedError if `call` names anything else, however deep in its arguments."""
    _check_operator(call.operator)
    _check_within([call.arguments, call.keywords])


def _check_within(item: Any) -> None:
    if isinstance(item, list):
        for part in item:
            _check_within(part)
    elif isinstance(item, dict):
        if "operator" in item:
            _check_operator(item["operator"], is_argument="kind" not in item)
        if "torch" in item and not isinstance(vars(torch).get(str(item["torch"])), _SETTINGS):
            raise UnsupportedError(f"torch.{item['torch']} is no dtype, layout or memory format")
        for key, part in item.items():
            _check_within(list(part.values()) if key == "dict" and isinstance(part, dict) else part)


def _check_operator(name: Any, is_argument: bool = False) -> None:
    if isinstance(name, str) and name in _NAMED:
        return
    is_overload = isinstance(name, str) and re.fullmatch(r"\w+\.\w+\.\w+", name)
    try:
        operator = function_named(name) if is_overload else None
    except (AttributeError, RuntimeError) as error:
        raise UnsupportedError(
            f"PyTorch has no operator {name}; import the module that defines it first"
        ) from error
    if not (isinstance(operator, OpOverload) and _only_computes(operator, is_argument)):
        raise UnsupportedError(f"{name} is not known to be a tensor operator without side effects")


def _only_computes(operator: OpOverload, is_argument: bool) -> bool:
    schema = schema_of(operator)
    name = schema.name.partition("::")[2]
    gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    if operator.namespace not in _LIBRARIES and (module := custom_op_module(schema.name)):
        # Control flow hands an operator that writes its arguments copies of them.
        is_pure = is_argument if schema.is_mutable else gives_tensors
        return is_pure and module.partition(".")[0] != "torch"
    if operator.namespace not in _LIBRARIES or schema.is_mutable or _BARRED.fullmatch(name):
        return False
    return (gives_tensors and is_dispatched(operator)) or name in _CHECKS.split()
