"""One form of call to one operator as a graph, with a symbol for each of its variables."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice.errors import UnsupportedError
from pumice.ir import DType, Graph, Size, ops
from pumice.ir.signature import OutputLeaf
from pumice.ir.size_classes import guarded
from pumice.ir.symbolic import Sizes, at_most, hint, symbol
from pumice.ir.verify import guards_of
from pumice.pytorch.compat.dispatcher import is_mutating, schema_of, tree_leaves
from pumice.pytorch.compat.fake_tracing import (
    FakeTensorMode,
    ShapeEnv,
    enable_python_dispatcher,
    make_fx,
    symbolic_int,
)
from pumice.pytorch.compat.workarounds import mended_tracing, tracing_lock, without_failure_logs
from pumice.pytorch.device.layouts import Extent, Layout, order_of
from pumice.pytorch.device.numbers import taking_tensors
from pumice.pytorch.device.on_cpu import taking_numbers
from pumice.pytorch.device.plans import RefusedCallError, Result, Structure
from pumice.pytorch.device.signatures import Fixed, Form, Number, Operand
from pumice.pytorch.translate.boundary import Boundary
from pumice.pytorch.translate.decompose import cached_core_decompositions
from pumice.pytorch.translate.real_strides import real_results
from pumice.pytorch.translate.reducing_into import REDUCES_IN_TYPE_OF_OUT, in_type_of_out
from pumice.pytorch.translate.registry import aten
from pumice.pytorch.translate.sizes import Symbols

LARGEST_SIZE = 2**31 - 1
_NORMS = (
    *("native_layer_norm", "native_group_norm", "_batch_norm_with_update"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
)
_tracer = ThreadPoolExecutor(1, "pumice-trace")
"""It must last: in a CUDA build without a GPU, fake mode keeps a pointer into the thread that enters it."""


@dataclass(frozen=True)
class Trace:
    graph: Graph
    """It takes the operands, the numbers, and a seed if `seeded`. It gives the `results`, then checks."""
    results: list[Result]
    """The new contents of what is written, and then the new tensors."""
    structure: Structure
    seeded: bool
    variables: dict[str, Size]
    """Tracing may have found a variable to be equal to another, or to a number."""
    guards: list[Size]


def trace_call(operator: Any, form: Form, variables: Sizes, dtypes: Collection[DType]) -> Trace:
    """Raises UnsupportedError, with the reason, unless all of the call can run on the GPU."""
    # Within a kernel, the calling thread's dispatch keys and modes are set in ways that mislead tracing.
    with tracing_lock:  # taken here, as this thread may hold it already
        return _tracer.submit(_trace, operator, form, variables, dtypes).result()


def leaves_of(form: Form, kind: type) -> list[Any]:
    leaves = tree_leaves((form.arguments, [x for _, x in form.keywords]))
    return [x for x in leaves if isinstance(x, kind)]


@mended_tracing()
@without_failure_logs()
def _trace(operator: Any, form: Form, variables: Sizes, dtypes: Collection[DType]) -> Trace:
    environment, symbols, numbers = ShapeEnv(), Symbols({}), dict[str, torch.SymInt]()

    def value_of(extent: Extent) -> Any:
        if isinstance(extent, str) and extent not in numbers:
            numbers[extent] = symbolic_int(environment, extent, variables[extent])
            symbols.define(numbers[extent], symbol(extent, 2, LARGEST_SIZE, variables[extent]))
        return numbers[extent] if isinstance(extent, str) else extent

    layouts = [(*x.layout.resolved(value_of), x.layout.dtype) for x in leaves_of(form, Operand)]
    layouts += [((), (), x.dtype) for x in leaves_of(form, Number)]
    sizes = [value_of(name) for name in leaves_of(form, str)]

    def flat(*inputs: Any) -> list[Tensor]:
        return [x for x in tree_leaves(_call(operator, form, inputs)) if x is not None]

    try:
        with FakeTensorMode(shape_env=environment), enable_python_dispatcher(), torch.no_grad():
            examples = [*(torch.empty_strided(*x[:2], dtype=x[2], device="cpu") for x in layouts), *sizes]
            changed, returned = _call(operator, form, examples)
            module = make_fx(torch.func.functionalize(flat), cached_core_decompositions())(*examples)
            if any(is_mutating(node.target) for node in module.graph.nodes):  # a decomposition wrote
                module = make_fx(torch.func.functionalize(module), cached_core_decompositions())(*examples)
    except Exception as error:
        if any(word in type(error).__name__ for word in ("Unbacked", "DynamicOutputShape", "DataDependent")):
            raise UnsupportedError("a size depends on the data") from error
        raise RefusedCallError(f"PyTorch cannot trace it: {repr(error)[:200]}") from error
    with guarded() as choices:
        graph, seeded = _translated(Boundary(module, symbols, dtypes))
    results = [_result(x, symbols) for x in tree_leaves((changed, returned)) if x is not None]
    real = real_results(operator.overloadpacket.__name__, lambda x: _call(operator, form, x), examples)
    if real is not None:
        results = list(map(_ordered_as, (x for x in tree_leaves(real) if x is not None), results))
    if operator is aten.scaled_dot_product_attention.default:
        results = [_laid_out_as(leaves_of(form, Operand)[0].layout, *results)]
    found = {name: symbols.size(number) for name, number in numbers.items()}
    # PyTorch's fake kernels check less than its real ones, so the graph's own rules are guards too.
    every = dict.fromkeys([*symbols.exact_guards(), *choices, *guards_of(graph)])
    guards = [x for x in every if not at_most(0, x)]
    return Trace(graph, results, _structure(returned), seeded, found, guards)


def _call(operator: Any, form: Form, inputs: Sequence[Any]) -> tuple[list[Tensor], Any]:
    """As a pure function of the operands, the numbers and the sizes. Gives what is written, and results."""
    operands, first_size = leaves_of(form, Operand), len(inputs) - len(leaves_of(form, str))
    tensors = list(inputs[: len(operands)])
    for at, operand in enumerate(operands):
        if operand.same_as is not None:
            tensors[at] = tensors[operand.same_as]
        elif any(at in (place, operands[place].same_as) for place in form.written):
            tensors[at] = tensors[at].clone()
    pending = {Operand: iter(tensors), Number: iter(inputs[len(operands) :]), str: iter(inputs[first_size:])}

    def filled(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [filled(part) for part in argument]
        return argument.value if isinstance(argument, Fixed) else next(pending[type(argument)])

    args, kwargs = filled(form.arguments), {name: filled(x) for name, x in form.keywords}
    function = taking_tensors(operator) if form.takes_numbers else taking_numbers(operator, args)
    if "out" in kwargs and operator.overloadpacket.__name__ in REDUCES_IN_TYPE_OF_OUT:
        function = in_type_of_out(function)
    if operator.overloadpacket.__name__ in _NORMS:
        function = partial(_with_wide_statistics, function)
    result = (_linear if operator is aten.linear.default else function)(*args, **kwargs)
    returns_arguments = form.written and any(x.alias_info is not None for x in schema_of(operator).returns)
    return [tensors[at] for at in form.written], None if returns_arguments else result


def _with_wide_statistics(norm: Callable[..., Any], x: Tensor, *rest: Any, **named: Any) -> Any:
    """Beside parameters in float32, the real kernels keep a half's statistics in that. Fake ones do not."""
    is_mixed = x.itemsize == 2 and any(isinstance(y, Tensor) and y.dtype is torch.float32 for y in rest)
    if not is_mixed or named:
        return norm(x, *rest, **named)
    result, *statistics = norm(x.float(), *rest)
    return result.to(x.dtype), *statistics


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """PyTorch's own flattens the rows with concrete sizes, which would tie a plan to one shape."""
    if x.dim() > 2 and weight.dim() == 2 and bias is not None and bias.dim() == 1 and x.is_contiguous():
        return aten.addmm(bias, x.flatten(0, -2), weight.T).view(*x.shape[:-1], weight.shape[0])
    return aten.linear.default(x, weight, bias)


def _translated(boundary: Boundary) -> tuple[Graph, bool]:
    for node in boundary.placeholders:
        boundary.add_argument(node)
    seeded = boundary.add_seed(anywhere=True)
    boundary.translator.run()
    leaves = [boundary.add_result(*pair) for pair in boundary.translator.results()]
    graph = boundary.graph()
    if calls := [x.op for x in graph.values if isinstance(x.op, ops.HostCall)]:
        raise UnsupportedError(next((call.reason for call in calls if call.reason), "it needs the CPU"))
    if any(isinstance(x.op, ops.HostStep) for x in graph.values):
        raise UnsupportedError("a size or a loop depends on the data")
    results = [graph.outputs[leaf.position] for leaf in leaves if isinstance(leaf, OutputLeaf)]
    if len(results) < len(leaves):
        raise UnsupportedError("it gives something else than tensors")
    return Graph(graph.inputs, (*results, *boundary.translator.effects)), seeded


def _result(example: Tensor, symbols: Symbols) -> Result:
    shape = tuple(map(symbols.size, example.shape))
    sizes, strides = list(map(hint, shape)), [hint(symbols.size(x)) for x in example.stride()]
    is_broadcast = any(stride == 0 and size > 1 for size, stride in zip(sizes, strides, strict=True))
    order = tuple(range(len(shape))) if is_broadcast or 0 in sizes else order_of(sizes, strides)
    return Result(example.dtype, shape, order)


def _ordered_as(real: Tensor, result: Result) -> Result:
    is_comparable = real.dim() == len(result.shape) and real.numel() > 0
    return result._replace(order=order_of(real.shape, real.stride())) if is_comparable else result


def _laid_out_as(query: Layout, result: Result) -> Result:
    """As the fused kernels of the CPU and CUDA have it. Merging the heads afterwards then copies nothing."""
    is_fused = len(query.order) == len(result.shape) == 4 and query.order[-1] == 3
    return result._replace(order=query.order) if is_fused else result


def _structure(returned: Any) -> Structure:
    return [_structure(x) for x in returned] if isinstance(returned, tuple | list) else returned is not None
