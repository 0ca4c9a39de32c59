"""Builds the kernel for a group of values, and makes an ExecuteNode of it."""

import pickle
from collections import ChainMap
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple, Self

from pumice import cache
from pumice.ir import DType, Order, Size, Value, ops
from pumice.ir.graph import ancestors
from pumice.ir.symbolic import minimum, product
from pumice.kernels.access import Storer, format_of
from pumice.kernels.attention.decode import row_attention
from pumice.kernels.attention.flash import attention
from pumice.kernels.conv.implicit_gemm import conv
from pumice.kernels.matmul.gemm import tiled_product
from pumice.kernels.matmul.gemv import matvec
from pumice.kernels.matmul.operands import is_faster, matmul
from pumice.kernels.matmul.problem import Problem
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
from pumice.lowering.sharings import has_few_rows, sharings
from pumice.lowering.tiles import blockings, tilings
from pumice.runtime import ExecuteNode, GraphValue
from pumice.spirv import Binary, Buffer, Capabilities

Tuner = Callable[[ExecuteNode, Callable[[], Sequence[ExecuteNode]]], int]
_CANDIDATES = 8


class _Built(NamedTuple):
    kernel: Binary
    groups: Size
    instructions: Size


class Codegen:
    """Groups that differ only in which tensors they touch, like a model's layers, share one kernel."""

    def __init__(
        self,
        device: Capabilities,
        orders: Mapping[Value, Order],
        tuner: Tuner | None = None,
        direct: bool = False,
    ) -> None:
        self._device, self._orders, self._tuner = device, orders, tuner
        self._direct = direct
        self._chosen: dict[Hashable, _Built] = {}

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
            tuple(argument.indirect and not self._direct for argument in arguments),
            tuple(numbers[value] for value in group.core),
            order,
        )
        first = (group.core or group.epilogue)[0]
        read = [_bytes_read(source, [x for x in inlined if source in x.operands]) for source in sources]

        def as_node(built: _Built) -> ExecuteNode:
            module, traffic = first.origin.module if first.origin else "", (*read, target.type.nbytes)
            return ExecuteNode(
                built.kernel,
                arguments,
                built.groups,
                label=built.kernel.name,
                module=module,
                flops=sum(map(_flops, group.core)),
                instructions=built.instructions,
                traffic=traffic,
            )

        if key not in self._chosen:
            build = partial(self._cached, key, partial(self._build, group, sources, arguments, order))
            choice = 0
            if self._tuner is not None and _flops(first) != 0:
                choice = self._tuner(
                    as_node(build(0)), lambda: [as_node(build(n)) for n in range(1, _CANDIDATES)]
                )
            self._chosen[key] = build(choice)
        return as_node(self._chosen[key])

    def _cached(self, key: Hashable, build: Callable[[int], _Built], choice: int) -> _Built:
        full_key = (cache.source_version(), self._device, key, choice)
        if isinstance(known := cache.load("kernels", full_key, pickle.loads), _Built):
            return known
        cache.store("kernels", full_key, pickle.dumps(built := build(choice)))
        return built

    def _build(
        self, group: Group, sources: list[Value], arguments: tuple[GraphValue, ...], order: Order, choice: int
    ) -> _Built:
        """`choice` picks among a template's tilings: 0 is the likeliest to be fastest."""
        name = type(group.core[0].op).__name__.lower() if group.core else "pointwise"
        k = TensorKernel(name, self._device)
        *buffers, target = (
            Buffer(k, number, format_of(argument.type.dtype), argument.indirect and not self._direct)
            for number, argument in enumerate(arguments)
        )
        inliner = Inliner(k, dict(zip(sources, buffers, strict=True)), self._orders)
        if isinstance(op := group.root.op, ops.Scatter) and group.core:
            loaders = [inliner.loader(operand) for operand in group.root.operands[1:]]
            scatter(k, op, loaders, target, group.root.type, order)
        elif group.core:
            _emit_core(
                k,
                group.core,
                inliner,
                inliner.storer(group.core[-1], group.epilogue, target, order, group.core),
                choice,
            )
        else:
            pointwise(k, inliner.loader(group.root), inliner.storer(group.root, (), target, order))
        return _Built(k.finish(), k.groups, k.instructions)


def _emit_core(
    k: TensorKernel, core: tuple[Value, ...], inliner: Inliner, store: Storer, choice: int
) -> None:
    first, loaders = core[0], [inliner.loader(operand) for operand in core[0].operands]

    def tiled(problem: Problem) -> None:
        tiled_product(k, problem, tilings(problem, k.device)[: choice + 1][-1])

    match first.op:
        case ops.Reduce(_, axes):
            reductions = [
                Reduction(value.op.kind, inliner.loader(value.operands[0]), partial(inliner.pin, value))
                for value in core
                if isinstance(value.op, ops.Reduce)
            ]
            reduce_rows(k, axes, reductions, inliner.loader(core[-1]), store)
        case ops.Attention() if found := blockings(first, k.device):
            attention(k, first.op, found[: choice + 1][-1], loaders, store)
        case ops.Attention():
            row_attention(k, first.op, loaders, store)
        case ops.Scan(kind, axis):
            scan(k, kind, axis, loaders[0], store)
        case ops.Sort():
            merge_runs(k, first.op, loaders[0], loaders[1], store)
        case ops.WindowReduce(kind, window):
            window_reduce(k, kind, window, loaders[0], store)
        case ops.Conv(window, groups) if is_thin(first) or first.dtype.arithmetic is not DType.FLOAT32:
            direct_conv(k, window, groups, loaders[0], loaders[1], store)
        case ops.Conv(window, groups):
            tiled(conv(k, window, groups, loaders[0], loaders[1], store))
        case ops.Matmul() if len(core) > 1 or (has_few_rows(first) and is_faster(loaders[1], -2, than=-1)):
            matrices, sharing = (
                [inliner.loader(x.operands[1]) for x in core],
                sharings(first, k.device)[: choice + 1][-1],
            )
            matvec(k, sharing, loaders[0], matrices, partial(inliner.pin, first), store)
        case ops.Matmul():
            tiled(matmul(loaders[0], loaders[1], store))
        case _:
            raise AssertionError(f"no kernel computes {first}")


def _flops(value: Value) -> Size:
    match value.op:
        case ops.Matmul():
            return 2 * value.numel * value.operands[0].shape[-1]
        case ops.Conv():
            return 2 * value.numel * product(value.operands[1].shape[1:])
        case ops.Attention():
            return 2 * (value.numel + value.operands[0].numel) * value.operands[1].shape[-2]
    return 0


def _bytes_read(source: Value, readers: Sequence[Value]) -> Size:
    """A slice or a lookup reads no more than it gives."""
    if readers and all(isinstance(reader.op, ops.View | ops.Gather) for reader in readers):
        return minimum(sum(reader.numel for reader in readers), source.numel) * source.dtype.itemsize
    return source.type.nbytes
