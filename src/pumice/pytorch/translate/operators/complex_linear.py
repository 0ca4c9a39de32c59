"""Operators on complex tensors that move, add or multiply elements. Their real translations do the work."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pumice.errors import UnsupportedError
from pumice.ir import DType, TensorType, Value, build
from pumice.pytorch.translate.complex_numbers import Complex, ComplexType
from pumice.pytorch.translate.operators.matmul import drops_bias, matmul
from pumice.pytorch.translate.operators.prims import prims
from pumice.pytorch.translate.registry import TRANSLATIONS, aten, translates, translates_complex

_LINEAR = {
    (): "empty.memory_format empty_strided.default empty_permuted.default _efficientzerotensor.default",
    (0,): """alias.default detach.default clone.default view.default _unsafe_view.default unsqueeze.default
        squeeze.default squeeze.dim squeeze.dims expand.default permute.default slice.Tensor select.int
        split_with_sizes.default flip.default repeat.default diagonal.default unfold.default cat.default
        gather.default index_select.default index.Tensor embedding.default scalar_tensor.default neg.default
        sum.default sum.dim_IntList mean.default mean.dim cumsum.default empty_like.default
        _neg_view.default _unsafe_index.Tensor take.default""",
    (1,): "full.default full_like.default fill.Scalar",
    (0, 1): "slice_scatter.default select_scatter.default diagonal_scatter.default",
    (0, 2): "constant_pad_nd.default index_put.default _unsafe_index_put.default masked_scatter.default",
    (0, 3): "scatter_add.default index_copy.default index_add.default index_fill.int_Scalar",
    (1, 2): "where.self",
}
"""By the positions of the arguments in which they are linear."""
_LINEAR_PRIMS = (
    "view_of clone copy_strided transpose rev reshape collapse_view split_dim squeeze broadcast_in_dim"
)


def _by_parts(
    operator: Any, linear: Sequence[int], *args: Any, outs: Sequence[TensorType], **named: Any
) -> Any:
    if not isinstance(outs[0], ComplexType):
        raise UnsupportedError("it gives a real tensor for a complex one")

    def part(name: str, x: Any) -> Any:
        return (
            [part(name, y) for y in x]
            if isinstance(x, list | tuple)
            else getattr(Complex.of(x, outs[0].dtype), name)
        )

    types = [TensorType(x.dtype, x.shape) for x in outs]
    real, imag = (
        TRANSLATIONS[operator](
            [part(name, x) if at in linear else x for at, x in enumerate(args)], named, types
        )
        for name in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


for _linear, _names in _LINEAR.items():
    for _packet, _, _overload in (name.partition(".") for name in _names.split()):
        _operator = getattr(getattr(aten, _packet), _overload)
        translates_complex(_operator)(partial(_by_parts, _operator, _linear))
for _operator in (getattr(prims, name).default for name in _LINEAR_PRIMS.split()):
    translates_complex(_operator)(partial(_by_parts, _operator, (0,)))

translates(aten._neg_view.default)(Value.__neg__)
translates_complex(aten.view_as_real.default)(Complex.pairs)
translates_complex(aten.view_as_complex.default)(Complex.from_pairs)
translates_complex(aten._conj.default, aten._conj_physical.default, aten.conj_physical.default)(
    Complex.conjugate
)


@translates_complex(aten._to_copy.default, prims.convert_element_type.default)
def convert(x: Any, _dtype: object = None, *, out: TensorType) -> Complex | Value:
    if isinstance(out, ComplexType):
        return Complex.of(x, out.dtype).map(lambda part: build.broadcast(part, out.shape))
    x = x if isinstance(x, Complex) else Complex.of(x, DType.FLOAT32)
    return build.broadcast(x.real.ne(0) | x.imag.ne(0) if out.dtype is DType.BOOL else x.real, out.shape)


@translates_complex(aten.copy.default)
def overwrite(_target: object, source: Any, _non_blocking: bool = False, *, out: TensorType) -> Any:
    return convert(source, out=out)


@translates_complex(aten.matmul.default, aten.mm.default, aten.bmm.default)
def product(a: Complex, b: Complex, *, out: TensorType) -> Complex:
    return a.times(b, partial(matmul, out=TensorType(out.dtype, out.shape)))


@translates_complex(aten.addmm.default, aten.baddbmm.default)
def added_product(x: Complex, a: Complex, b: Complex, *, beta: complex = 1, alpha: complex = 1) -> Complex:
    found = a.times(b, build.matmul)
    found = found if alpha == 1 else found * Complex.of(alpha, a.dtype)
    if drops_bias(beta, a.dtype is DType.FLOAT64):
        return found
    return found + (x if beta == 1 else x * Complex.of(beta, a.dtype))


@translates_complex(aten.linear.default)
def linear(x: Complex, weight: Complex, bias: Complex | None = None, *, out: TensorType) -> Complex:
    found = product(x, weight.map(build.transpose) if len(weight.shape) == 2 else weight, out=out)
    return found if bias is None else found + bias
