"""Builds the kernel for a group of values, and makes an ExecuteNode of it."""

from collections import ChainMap
from collections.abc import Hashable, Mapping
from copy import copy
from functools import partial
from typing import Self

from pumice.ir import DType, Order, Size, Value, ops
from pumice.ir.graph import ancestors
from pumice.kernels.access import Storer, format_of
from pumice.kernels.conv import conv
from pumice.kernels.gemm import tiled_product
from pumice.kernels.matmul import matmul
from pumice.kernels.pointwise import pointwise
from pumice.kernels.reduce import Reduction, reduce_rows
from pumice.kernels.scan import scan
from pumice.kernels.scatter import scatter
from pumice.kernels.sort import merge_runs
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.kernels.window import direct_conv, window_reduce
from pumice.lowering.fusion import Group
from pumice.lowering.inline import Inliner
from pumice.lowering.layout import is_thin
from pumice.lowering.tiles import choose_tiling
from pumice.runtime import ExecuteNode, GraphValue
from pumice.spirv import Binary, Buffer, Capabilities


class Codegen:
    """Groups that differ only in which tensors they touch, like a model's layers, share one kernel."""

    def __init__(self, device: Capabilities, orders: Mapping[Value, Order]) -> None:
        self._device, self._orders = device, orders
        self._built: dict[Hashable, tuple[Binary, Size]] = {}

    def with_order(self, value: Value, order: Order) -> Self:
        """The same generator, finding `value` laid out in `order`."""
        other = copy(self)
        other._orders = ChainMap({value: order}, self._orders)  # type: ignore[arg-type]
        return other

    def node(
        self, group: Group, stored: Mapping[Value, GraphValue], target: GraphValue, order: Order
    ) -> ExecuteNode:
        """The node that computes the group's root from `stored` values, into `target` laid out in `order`."""
        inlined = sorted(ancestors([group.root], stop=stored.__contains__), key=lambda value: value.serial)
        sources = list(dict.fromkeys(x for value in inlined for x in value.operands if x in stored))
        sources = sources if inlined else [group.root]
        arguments = (*(stored[source] for source in sources), target)
        numbers = {value: number for number, value in enumerate([*sources, *inlined])}
        key = (
            tuple((value.type, self._orders[value]) for value in numbers),
            tuple((value.op, *(numbers[x] for x in value.operands)) for value in inlined),
            tuple(argument.indirect for argument in arguments),
            tuple(numbers[value] for value in group.core),
            order,
        )
        if key not in self._built:
            self._built[key] = self._build(group, sources, arguments, order)
        kernel, groups = self._built[key]
        origin = (group.core or group.epilogue)[0].origin
        label = f"{kernel.name} {origin.module if origin else ''}".strip()
        return ExecuteNode(kernel, arguments, groups, label=label)

    def _build(
        self, group: Group, sources: list[Value], arguments: tuple[GraphValue, ...], order: Order
    ) -> tuple[Binary, Size]:
        name = type(group.core[0].op).__name__.lower() if group.core else "pointwise"
        k = TensorKernel(name, self._device)
        *buffers, target = (
            Buffer(k, number, format_of(argument.type.dtype), argument.indirect)
            for number, argument in enumerate(arguments)
        )
        inliner = Inliner(k, dict(zip(sources, buffers, strict=True)), self._orders)
        if isinstance(op := group.root.op, ops.Scatter) and group.core:
            loaders = [inliner.loader(operand) for operand in group.root.operands[1:]]
            scatter(k, op, loaders, target, group.root.type, order)
        elif group.core:
            _emit_core(k, group.core, inliner, inliner.storer(group.core[-1], group.epilogue, target, order))
        else:
            pointwise(k, inliner.loader(group.root), inliner.storer(group.root, (), target, order))
        return k.finish(), k.groups


def _emit_core(k: TensorKernel, core: tuple[Value, ...], inliner: Inliner, store: Storer) -> None:
    first, loaders = core[0], [inliner.loader(operand) for operand in core[0].operands]
    match first.op:
        case ops.Reduce(_, axes):
            reductions = [
                Reduction(value.op.kind, inliner.loader(value.operands[0]), partial(inliner.pin, value))
                for value in core
                if isinstance(value.op, ops.Reduce)
            ]
            reduce_rows(k, axes, reductions, inliner.loader(core[-1]), store)
        case ops.Scan(kind, axis):
            scan(k, kind, axis, loaders[0], store)
        case ops.Sort():
            merge_runs(k, first.op, loaders[0], loaders[1], store)
        case ops.WindowReduce(kind, window):
            window_reduce(k, kind, window, loaders[0], store)
        case ops.Conv(window, groups) if is_thin(first) or first.dtype.arithmetic is not DType.FLOAT32:
            direct_conv(k, window, groups, loaders[0], loaders[1], store)
        case ops.Conv(window, groups):
            problem = conv(k, window, groups, loaders[0], loaders[1], store)
            tiled_product(k, problem, choose_tiling(problem, k.device))
        case ops.Matmul():
            problem = matmul(loaders[0], loaders[1], store)
            tiled_product(k, problem, choose_tiling(problem, k.device))
        case _:
            raise AssertionError(f"no kernel computes {first}")
