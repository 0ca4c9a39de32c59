"""Checks a call's arguments against what the program was compiled for, and flattens them."""

import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum, auto
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from pumice.errors import InputError
from pumice.execution.host import dtype_name, host_array, is_torch_tensor, is_vk_tensor
from pumice.ir import Array, DType, Expr
from pumice.ir.signature import Container, FixedLeaf, InputLeaf, Signature, SizeLeaf, Tree
from pumice.ir.symbolic import evaluate
from pumice.lowering.strided_copy import row_major_strides
from pumice.program.sizes import SizeBinding, solve_sizes
from pumice.program.tensor import Tensor
from pumice.vulkan import Allocation, Device

_ON_DEVICE = {dtype.value: dtype for dtype in DType}


class Kind(IntEnum):
    """A kind of tensor. A call's results have the highest kind among its arguments."""

    NUMPY = auto()
    TORCH = auto()
    VK = auto()
    DEVICE = auto()


class Arguments:
    """One call's inputs, the sizes that they imply, and the kind of tensor to give back."""

    def __init__(
        self, signature: Signature, device: Device, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._device = device
        self.tensors: list[Any] = []
        self.inputs: list[Array | Allocation] = []
        self.kind = Kind.NUMPY
        self._owners: list[object] = []
        self._paths: list[str] = []
        self._bindings: list[SizeBinding] = []
        self._laid_out: list[tuple[str, InputLeaf, Any]] = []
        parameters = signature.parameters
        is_positional = (
            not kwargs and len(args) == len(parameters) and tuple(parameters) == signature.positional
        )
        values = args if is_positional else map(_by_name(signature, args, kwargs).__getitem__, parameters)
        for (name, tree), value in zip(parameters.items(), values, strict=True):
            self._take(name, tree, value)
        if not self.inputs and sys.modules.get("torch"):
            self.kind = Kind.TORCH
        self.sizes = solve_sizes(self._bindings, signature.guards) if self._bindings else {}
        for path, leaf, value in self._laid_out:
            _check_strides(path, leaf, value, self.sizes)
        for position in signature.written:
            self._check_writable(position)

    def _take(self, path: str, tree: Tree, value: Any) -> None:
        if isinstance(tree, InputLeaf):
            self._take_tensor(path, tree, value)
        elif isinstance(tree, Container):
            self._take_container(path, tree, value)
        elif isinstance(tree, SizeLeaf):
            if type(value) is not int or abs(value) >= 2**31:
                raise InputError(f"argument {path}: got {_describe(value)}, expected an int of 32 bits")
            self._bindings.append(SizeBinding(tree.size, value, path, None, (), 0))
        elif isinstance(tree, FixedLeaf) and repr(value) != repr(tree.value):
            raise InputError(
                f"argument {path}: got {_describe(value)}, expected {tree.value!r}, which was compiled in; "
                "pass a tensor for a number that changes"
            )

    def _take_container(self, path: str, tree: Container, value: Any) -> None:
        kinds = (tuple, list) if tree.kind in (tuple, list) else Mapping if tree.kind is dict else tree.kind
        if not isinstance(value, kinds):
            raise InputError(f"argument {path}: got {_describe(value)}, expected a {tree.kind.__name__}")
        items = tree.split(value)
        if items is None:
            raise InputError(
                f"argument {path}: got a {type(value).__name__} whose settings differ from the example's"
            )
        if items.keys() != tree.children.keys():
            raise InputError(f"argument {path}: got the items {list(items)}, expected {list(tree.children)}")
        for key, child in tree.children.items():
            self._take(f"{path}[{key!r}]", child, items[key])

    def _take_tensor(self, path: str, leaf: InputLeaf, value: Any) -> None:
        self.tensors.append(value)
        self._paths.append(path)
        if leaf.contiguous or leaf.strides is not None:
            self._laid_out.append((path, leaf, value))
        if isinstance(value, Tensor):
            if value._device is not self._device:
                value._device.require()
                raise InputError(
                    f"argument {path}: got a tensor on {value.device}, expected {self._device.info}"
                )
            self.kind, dtype, shape = Kind.DEVICE, value.dtype, value.shape
            self.inputs.append(value._memory)
        elif is_vk_tensor(value) and vk_interop().device() is self._device and _is_for_kernels(leaf):
            held, owner = vk_interop().memory_of(value)
            self._owners.append(owner)
            self.kind = self.kind if self.kind is Kind.DEVICE else Kind.VK
            dtype, shape = vk_interop().numpy_type(value.dtype), value.shape
            self.inputs.append(held)
        else:
            try:
                array = host_array(value)
            except InputError as error:
                raise InputError(f"argument {path}: {error}") from error
            if array is None:
                raise InputError(f"argument {path}: got {_describe(value)}, expected a tensor of {leaf}")
            if self.kind is Kind.NUMPY and is_torch_tensor(value):
                self.kind = Kind.TORCH
            dtype, shape = array.dtype, array.shape
            self.inputs.append(array[..., None].view(array.real.dtype) if leaf.as_pairs else array)
        same_type = dtype_name(dtype) == leaf.dtype
        if same_type and shape == leaf.shape:
            return
        sizes = list(zip(leaf.shape, shape, strict=False))
        fits = len(shape) == len(leaf.shape) and all(
            isinstance(size, Expr) or size == got for size, got in sizes
        )
        if not (same_type and fits):
            raise InputError(f"argument {path}: got {_describe(value)}, expected {leaf}")
        self._bindings += [
            SizeBinding(*pair, path, leaf, tuple(shape), axis) for axis, pair in enumerate(sizes)
        ]

    def _check_writable(self, position: int) -> None:
        written, path = self.inputs[position], self._paths[position]
        if isinstance(written, np.ndarray) and not written.flags.writeable:
            raise InputError(f"argument {path}: the model changes it in place, but it is read-only")
        for at, other in enumerate(self.inputs):
            if at != position and _overlap(written, other):
                raise InputError(
                    f"argument {path}: the model changes it in place, "
                    f"so it must not share memory with {self._paths[at]}"
                )


@cache
def vk_interop() -> ModuleType:
    """The module that converts "vk" tensors. It is imported late, because it needs PyTorch."""
    from pumice.pytorch.device import interop

    return interop


def _is_for_kernels(leaf: InputLeaf) -> bool:
    return leaf.as_pairs or leaf.dtype in _ON_DEVICE


def _overlap(a: Array | Allocation, b: Array | Allocation) -> bool:
    if isinstance(a, Allocation) and isinstance(b, Allocation):
        return a.address < b.address + b.size and b.address < a.address + a.size
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)


def _check_strides(path: str, leaf: InputLeaf, value: Any, sizes: Mapping[str, int]) -> None:
    shape = tuple(value.shape)
    dense = row_major_strides(shape)
    if isinstance(value, np.ndarray):
        got = [stride // value.itemsize for stride in value.strides]
    else:
        got = list(value.stride()) if is_torch_tensor(value) else dense
    wanted = dense if leaf.strides is None else [evaluate(stride, sizes) for stride in leaf.strides]
    if 0 not in shape and any(size > 1 and a != b for size, a, b in zip(shape, got, wanted, strict=True)):
        expected = "a contiguous tensor" if leaf.strides is None else f"the strides {wanted}"
        raise InputError(
            f"argument {path}: got the strides {got}, expected {expected}, as in the example. Strides change "
            "what this model means: it uses as_strided, or writes in place where contiguous() or reshape() "
            "may give either a view or a copy. Compile with a PyTorch tensor that has the argument's strides."
        )


def _by_name(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(zip(signature.positional, args, strict=False), **kwargs)
    expected, defaults, count = signature.parameters, signature.defaults, len(args) + len(kwargs)
    are_all_named = len(given) == count
    if are_all_named and given.keys() == expected.keys():
        return given
    for name in expected.keys() - given.keys():
        if name in defaults and _admits(expected[name], defaults[name]):
            given[name] = defaults[name]
    problems = [
        *(f"{name} is missing" for name in expected if name not in given),
        *(f"{x} was not among the example inputs" for x in given if x not in expected and x not in defaults),
        *(f"{name} is given twice" for name in signature.positional[: len(args)] if name in kwargs),
    ]
    if problems or not are_all_named:
        summary = (
            f"got {count} argument{'s' * (count != 1)}, expected {len(expected)} ({', '.join(expected)})"
        )
        raise InputError(": ".join([summary, "; ".join(problems)]) if problems else summary)
    for name, value in given.items():
        if name not in expected and repr(value) != repr(defaults[name]):
            raise InputError(
                f"argument {name}: got {_describe(value)}, expected its default, {defaults[name]!r}, because "
                "it was not among the example inputs"
            )
    return given


def _admits(tree: Tree, default: object) -> bool:
    """Whether a parameter was compiled for its default, so that a call may leave it out."""
    if isinstance(tree, Container) and isinstance(default, tuple):
        children = tree.children.values()
        return tree.kind is tuple and len(children) == len(default) and all(map(_admits, children, default))
    if isinstance(tree, FixedLeaf):
        return repr(tree.value) == repr(default)
    return isinstance(tree, SizeLeaf) and type(default) is int


def _describe(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
