"""Checks a call's arguments against what the program was compiled for, and flattens them."""

from collections.abc import Mapping, Sequence
from typing import Any

from pumice.errors import InputError
from pumice.ir import Array, DType, Expr, Size, TensorType
from pumice.ir.signature import Container, FixedLeaf, Signature, TensorLeaf, Tree
from pumice.ir.symbolic import Symbol, leaves, substitute, terms
from pumice.program.host import host_array, is_torch_tensor
from pumice.program.tensor import Tensor
from pumice.vulkan import Allocation, Device


class Arguments:
    """One call's inputs, the sizes that they imply, and the kinds of tensor among them."""

    def __init__(
        self,
        signature: Signature,
        types: Sequence[TensorType],
        device: Device,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._types, self._device = types, device
        self.inputs: list[Array | Allocation] = []
        self.sizes: dict[str, int] = {}
        self.has_device_tensor = self.has_torch_tensor = False
        self._dynamic: list[tuple[str, TensorType, tuple[int, ...]]] = []
        given = _by_name(signature, args, kwargs)
        for name, tree in signature.parameters.items():
            self._take(name, tree, given[name])
        if self._dynamic:
            self._bind_sizes()

    def _take(self, path: str, tree: Tree, value: Any) -> None:
        if isinstance(tree, TensorLeaf):
            self._take_tensor(path, self._types[tree.position], value)
        elif isinstance(tree, Container):
            interchangeable = (
                (tuple, list) if tree.kind in (tuple, list) else Mapping if tree.kind is dict else tree.kind
            )
            if not isinstance(value, interchangeable):
                raise InputError(f"argument {path}: got {_describe(value)}, expected a {tree.kind.__name__}")
            items = tree.split(value)
            if items.keys() != tree.children.keys():
                raise InputError(
                    f"argument {path}: got the items {list(items)}, expected {list(tree.children)}"
                )
            for key, child in tree.children.items():
                self._take(f"{path}[{key!r}]", child, items[key])
        elif isinstance(tree, FixedLeaf) and repr(value) != repr(tree.value):
            raise InputError(
                f"argument {path}: got {_describe(value)}, expected {tree.value!r}, which was compiled in; "
                "pass a tensor for a number that changes"
            )

    def _take_tensor(self, path: str, type: TensorType, value: Any) -> None:
        dtype: DType | None
        if isinstance(value, Tensor):
            if value._device is not self._device:
                raise InputError(
                    f"argument {path}: got a tensor on {value.device}, expected {self._device.info}"
                )
            self.has_device_tensor, dtype, shape = True, value._dtype, value.shape
            self.inputs.append(value._memory)
        else:
            try:
                array = host_array(value)
            except InputError:
                array = None
            if array is None:
                raise InputError(f"argument {path}: got {_describe(value)}, expected a tensor of {type}")
            self.has_torch_tensor |= is_torch_tensor(value)
            dtype, shape = DType.of(array.dtype), array.shape
            self.inputs.append(array)
        if dtype is type.dtype and shape == type.shape:
            return
        sizes = zip(shape, type.shape, strict=False)
        fits = len(shape) == len(type.shape) and all(
            isinstance(size, Expr) or size == got for got, size in sizes
        )
        if dtype is not type.dtype or not fits:
            raise InputError(f"argument {path}: got {_describe(value)}, expected {type}")
        self._dynamic.append((path, type, shape))

    def _bind_sizes(self) -> None:
        for path, type, shape in self._dynamic:
            for axis, (size, got) in enumerate(zip(type.shape, shape, strict=True)):
                if (expected := self._match(size, got)) is not None:
                    raise InputError(
                        f"argument {path}: got {TensorType(type.dtype, shape)}, expected {type}: "
                        f"axis {axis} must be {expected}"
                    )

    def _match(self, size: Size, got: int) -> str | None:
        """Solve `size == got` for its symbol. If there is no solution, say what was expected."""
        rest = substitute(size, self.sizes)
        if isinstance(rest, int):
            return None if rest == got else f"{rest}, to match the axes before it"
        (unknown,) = leaves(rest)
        assert isinstance(unknown, Symbol)
        step, offset = terms(rest)[(unknown,)], terms(rest).get((), 0)
        value, remainder = divmod(got - offset, step)
        low, high = (bound * step + offset for bound in unknown.bounds)
        if remainder or not low <= got <= high:
            span = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
            return span + (f", in steps of {step}" if step > 1 else "")
        self.sizes[unknown.name] = value
        return None


def _by_name(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(zip(signature.positional, args, strict=False), **kwargs)
    expected = signature.parameters.keys()
    if given.keys() == expected and len(given) == len(args) + len(kwargs):
        return given
    problems = [
        *(f"{name} is missing" for name in expected if name not in given),
        *(f"{name} was not among the example inputs" for name in given if name not in expected),
        *(f"{name} is given twice" for name in signature.positional[: len(args)] if name in kwargs),
    ]
    count, names = len(args) + len(kwargs), ", ".join(expected)
    summary = f"got {count} argument{'s' * (count != 1)}, expected {len(expected)} ({names})"
    raise InputError(": ".join([summary, "; ".join(problems)]) if problems else summary)


def _describe(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
