"""What decides a call's kernels. Sizes, strides and most numbers are only its variables."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice.pytorch.compat.dispatcher import schema_of, takes_symbolic_ints
from pumice.pytorch.device.calls import Call, is_same_view
from pumice.pytorch.device.elementwise import Iteration, iteration_over
from pumice.pytorch.device.layouts import Extent, Layout, Variables, exact_layout, layout_class
from pumice.pytorch.device.memory import dense_order

ELEMENTS = "elements"
"""The one variable with which an elementwise operator is traced."""
_MOST_VARIABLES = 48
"""Tracing with more would take longer than tracing many fixed shapes."""
_FIXED_SETTINGS = frozenset(
    {"kernel_size", "stride", "padding", "output_padding", "dilation", "groups", "dim", "bins"}
)
_ATTENTION = (
    "aten::scaled_dot_product_attention",
    *(
        f"{name}{suffix}"
        for name in ("aten::_scaled_dot_product_flash_attention_for_cpu", "pumice::attention")
        for suffix in ("", "_backward")
    ),
)
_FIXED_AXES = {
    ("aten::convolution", "weight"): slice(2, None),
    ("aten::convolution_backward", "weight"): slice(2, None),
    **{
        (x, name): slice(-1, None)
        for x in _ATTENTION
        for name in ("query", "key", "value", "out", "grad_out", "gradient", "statistics")
    },
}
"""Windows and the width of a head are built into kernels."""
_DRAWS_IN_PLACE = (
    "aten::uniform_",
    "aten::normal_",
    "aten::bernoulli_",
    "aten::exponential_",
    "aten::cauchy_",
    "aten::geometric_",
    "aten::log_normal_",
)
_COPIES = ("aten::clone", "aten::_to_copy")
_ALSO_ELEMENTWISE = (
    "aten::_to_copy",
    "aten::copy_",
    "aten::fill_",
    "aten::zero_",
    "aten::masked_fill_",
    "aten::gelu",
    "aten::isfinite",
)


class Generality(Enum):
    ELEMENTWISE = auto()  # any shapes and ranks
    ANY_SIZES = auto()
    EXACT = auto()  # for what cannot be traced with symbolic sizes


@dataclass(frozen=True)
class Fixed:
    """Compared by its text, which tells 1 from 1.0 and True, and 0.0 from -0.0."""

    text: str
    value: Any = field(compare=False)


@dataclass(frozen=True)
class Operand:
    layout: Layout
    same_as: int | None = None
    """The place of an earlier operand that is the same view, where the call writes either."""


@dataclass(frozen=True)
class Number:
    """Is traced as a tensor with no axes, and passed by value."""

    dtype: torch.dtype


class Form(NamedTuple):
    """What tracing depends on. An argument is a `Fixed`, `Operand` or `Number`, a variable, or a tuple."""

    generality: Generality
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    written: tuple[int, ...]
    """Places among the operands."""
    takes_numbers: bool
    """Whether Python's numbers are among the `Number`s."""
    default_dtype: torch.dtype
    deterministic: bool


class Signature(NamedTuple):
    form: Form
    layouts: tuple[Layout, ...]
    """How the operands really lie in memory."""
    writes_directly: bool
    """If not, all results are complete before any operand is overwritten."""


class Description(NamedTuple):
    signature: Signature
    variables: Variables
    iteration: Iteration | None


def descriptions(
    operator: Any, call: Call, targets: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[Description]:
    """From the most general to the exact one. `targets` are the tensors that the call writes."""
    name = schema_of(operator).name
    is_elementwise = torch.Tag.pointwise in operator.tags or name in _ALSO_ELEMENTWISE
    written = tuple(next(at for at, other in enumerate(call.tensors) if other is x) for x in targets)
    in_step = is_elementwise or name in _DRAWS_IN_PLACE
    writes_directly = all(
        call.memories[at] is not held or (in_step and is_same_view(call.tensors[at], other))
        for at in written
        for other, held in zip(call.tensors, call.memories, strict=True)
    )

    settings = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()

    def described(generality: Generality, iteration: Iteration | None = None) -> Description:
        describer = _Describer(operator, call, written, generality, iteration)
        arguments, keywords = describer.arguments(args, kwargs)
        form = Form(generality, arguments, keywords, written, any(call.numbers), *settings)
        return Description(
            Signature(form, tuple(describer.layouts), writes_directly), describer.variables, iteration
        )

    memory_format = kwargs.get("memory_format")
    # PyTorch lays a number's powers out by rows, whatever the exponents' layout.
    row_major = memory_format is torch.contiguous_format or operator is torch.ops.aten.pow.Scalar
    if is_elementwise and (row_major or memory_format in (None, torch.preserve_format)):
        iteration = iteration_over(call.tensors, targets, row_major)
        if iteration is not None:
            (first, *_), is_copy = call.tensors, name in _COPIES and not row_major
            if is_copy and dense_order(first.shape, first.stride()) is not None:
                iteration = iteration._replace(strides=first.stride())  # even those of axes of size 1
            yield described(Generality.ELEMENTWISE, iteration)
    if "as_strided" not in name and "reshape_alias" not in name:  # their results depend on the gaps too
        general = described(Generality.ANY_SIZES)
        if len(general.variables) <= _MOST_VARIABLES:
            yield general
    yield described(Generality.EXACT)


class _Describer:
    def __init__(
        self,
        operator: Any,
        call: Call,
        written: Sequence[int],
        generality: Generality,
        iteration: Iteration | None,
    ) -> None:
        self._schema, self._call, self._written = schema_of(operator), call, written
        self._generality, self._iteration = generality, iteration
        self.variables, self.layouts = Variables(), list[Layout]()
        self._numbers = iter(call.numbers)
        self._merged = (
            tuple(self.variables.new("size", x) for x in iteration.merged_shape) if iteration else ()
        )

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], Any]:
        formals = self._schema.arguments
        named = {formal.name: formal for formal in formals} if kwargs else {}
        return (
            tuple(self._argument(x, formal) for x, formal in zip(args, formals, strict=False)),
            tuple((name, self._argument(x, named[name])) for name, x in kwargs.items()),
        )

    def _argument(self, item: Any, formal: Any, first_in_list: int | None = None) -> Any:
        if isinstance(item, Tensor):
            return Number(item.dtype) if item.is_cpu else self._operand(item, formal, first_in_list)
        if isinstance(item, list | tuple):
            first = len(self.layouts)
            return tuple(self._argument(x, formal, first) for x in item)
        if type(item) in (int, float):
            if passed := next(self._numbers, None):
                return Number(passed)
            if type(item) is int and self._is_variable(item) and self._is_size(formal):
                return self.variables.new("size", item)
        item = torch.device("cpu") if isinstance(item, torch.device) else item
        return Fixed(repr(item), item)

    def _is_variable(self, number: int) -> bool:
        """PyTorch's tracing takes a symbol for neither 0 nor 1."""
        return self._generality is Generality.ANY_SIZES and 2 <= number < 2**31

    def _is_size(self, formal: Any) -> bool:
        is_typed_so = takes_symbolic_ints(formal) and formal.name not in _FIXED_SETTINGS
        return is_typed_so or self._schema.name == "aten::arange"

    def _operand(self, tensor: Tensor, formal: Any, first_in_list: int | None) -> Operand:
        place, tensors = len(self.layouts), self._call.tensors
        is_written = any(is_same_view(tensor, tensors[at]) for at in self._written)
        same_as = next((at for at in range(place) if is_written and is_same_view(tensor, tensors[at])), None)
        if self._generality is Generality.EXACT:
            layout = exact_layout(tensor)
            traced = layout._replace(skew=0)
        elif self._iteration is not None and tensor.dim():
            shape, strides = self._iteration.merged_shape, self._iteration.merged_strides[place]
            layout = layout_class(tensor, self._merged, shape, strides, self.variables)
            traced = Layout(tensor.dtype, (ELEMENTS,), (0,), (None,))
        else:
            peers = range(place) if self._schema.name in _ATTENTION else (same_as, first_in_list)
            extents = self._extents(tensor, formal, [at for at in peers if at is not None and at < place])
            layout = layout_class(tensor, extents, tensor.shape, tensor.stride(), self.variables)
            traced = layout.without_gaps()
        self.layouts.append(layout)
        return Operand(traced, same_as)

    def _extents(self, tensor: Tensor, formal: Any, peers: Sequence[int]) -> tuple[Extent, ...]:
        """It shares the variables of `peers` where it agrees with them. A long list then needs few."""
        axes, shape = range(tensor.dim()), tensor.shape
        fixed = axes[_FIXED_AXES.get((self._schema.name, formal.name), slice(0))]
        extents: list[Extent] = list(shape)
        for axis in (axis for axis in axes if axis not in fixed and self._is_variable(shape[axis])):
            equal = [at for at in peers if self._call.tensors[at].shape[axis : axis + 1] == (shape[axis],)]
            extents[axis] = (
                self.layouts[equal[0]].shape[axis] if equal else self.variables.new("size", shape[axis])
            )
        return tuple(extents)
