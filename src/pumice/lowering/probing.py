"""What only some graphs need to know of a device. It is found out for the first of them, and kept.

That is how cooperative matrices are laid out, and whether those of bfloat16 work. Each is proved on a
finished kernel, against NumPy.
"""

import json
import threading
from collections.abc import Callable
from contextvars import Context
from dataclasses import astuple, replace
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from pumice import cache
from pumice.errors import DeviceError, OutOfMemoryError
from pumice.ir import Array, DType, Graph, TensorType, Value, build, ops
from pumice.kernels.fragments import probe_layouts, shapes_of
from pumice.kernels.matmul.heuristics import matrix_shapes
from pumice.kernels.registry import supporting
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.lowering.bench import Bench
from pumice.lowering.offers import offers_of
from pumice.runtime import ExecuteNode, GraphValue, NodeKind, Role
from pumice.spirv import Capabilities, FragmentLayout, FragmentLayouts, MatrixShape
from pumice.vulkan import Device

Lower: TypeAlias = Callable[[Graph, Capabilities], list[ExecuteNode]]

_HALF_TYPES = DType.FLOAT16, DType.BFLOAT16
_MOST_COMPONENTS = 64
_TOKENS, _WIDTH = 80, 32
"""Several blocks of keys, of which the last is ragged."""
_TOLERANCES = {DType.FLOAT16: 4e-3, DType.BFLOAT16: 2e-2}
"""For attention, whose probabilities are rounded to the type."""
_found: WeakKeyDictionary[Device, dict[object, Any]] = WeakKeyDictionary()
_lock = threading.Lock()


class Prober:
    def __init__(self, device: Device, lower: Lower) -> None:
        self._device, self._offers, self._lower = device, offers_of(device), lower

    def with_proved_matrices(self, graph: Graph) -> Capabilities:
        offers = self._offers
        products = (
            x
            for x in graph.values
            if isinstance(x.op, ops.Matmul | ops.IndexedMatmul | ops.Conv | ops.Attention | ops.AttentionPass)
        )
        is_needed = any(x.operands[0].dtype is DType.BFLOAT16 for x in products)
        if not (is_needed and matrix_shapes(offers, DType.BFLOAT16)):
            return offers
        is_right = self._kept("bfloat16 matrices", partial(self._multiplies_rightly, DType.BFLOAT16))
        return offers if is_right else replace(offers, bfloat16_shapes=())

    def with_layouts(self, graph: Graph, offers: Capabilities, tune: bool) -> Capabilities:
        """Only those that are linear, and give the right answer."""
        tried = slice(None if tune else 1)
        wanting = (
            x
            for x in graph.values
            for y in supporting(x, offers)[tried]
            if y.wants_fragment_layouts(x, offers)
        )
        dtypes, found = {x.operands[0].dtype for x in wanting}, []
        for dtype in filter(dtypes.__contains__, _HALF_TYPES):
            matrix = matrix_shapes(offers, dtype)[0]
            if listed := self._kept(("fragment layouts", matrix), partial(self._layouts, matrix, dtype)):
                each = (FragmentLayout(*(tuple(map(tuple, bits)) for bits in layout)) for layout in listed)
                found.append((matrix, FragmentLayouts(*each)))
        return replace(offers, fragment_layouts=tuple(found))

    def _kept(self, name: object, find: Callable[[], Any]) -> Any:
        """What `find` gives as JSON; false if the driver cannot build its kernels, or has no memory now."""
        device, key = self._device, (name, cache.source_version(), self._device.identity)
        with _lock:
            known = _found.setdefault(device, {})
            if name not in known and (kept := cache.load("tuning", key, json.loads)) is not None:
                known[name] = kept
            if name not in known:
                try:  # in a context of its own, so that a plan of "vk" gets no guards from it
                    known[name] = Context().run(find)
                except OutOfMemoryError:
                    return False
                except DeviceError:
                    device.require()
                    known[name] = False
                cache.store("tuning", key, json.dumps(known[name]).encode())
            return known[name]

    def _layouts(self, matrix: MatrixShape, dtype: DType) -> tuple[Any, ...]:
        if (layouts := probed_layouts(self._device, matrix)) is None:
            return ()
        operands = np.random.default_rng(0).uniform(-1, 1, (3, _TOKENS, _WIDTH)).astype(dtype.numpy)
        queries, keys, values = operands.astype(np.float64)
        weights = np.tril(np.exp(queries @ keys.T))
        offers = replace(self._offers, fragment_layouts=((matrix, layouts),))
        result = self._run(
            lambda q, k, v: build.attention(q, k, v, None, ops.Attention(1.0, causal=True)), operands, offers
        )
        errors = abs(result - weights / weights.sum(1, keepdims=True) @ values)
        return astuple(layouts) if (errors <= _TOLERANCES[dtype]).all() else ()

    def _multiplies_rightly(self, dtype: DType) -> bool:
        """With either operand transposed, on numbers beyond float16 whose sums are exact."""
        operands = (np.random.default_rng(0).integers(-64, 64, (2, _TOKENS, _TOKENS)) * 2.0**30).astype(
            dtype.numpy
        )
        (a, b), offers = operands.astype(np.float64), self._offers
        first = self._run(lambda x, y: build.matmul(build.transpose(x), y), operands, offers)
        second = self._run(lambda x, y: build.matmul(x, build.transpose(y)), operands, offers)
        return bool(np.allclose([first, second], [a.T @ b, a @ b.T], rtol=0, atol=2.0**60))

    def _run(self, function: Callable[..., Value], operands: Array, offers: Capabilities) -> Array:
        """`function` takes the matrices that `operands` stacks, and must make one kernel."""
        dtype = DType.of(operands.dtype)
        assert dtype is not None
        x = Value(ops.Input("x"), [], dtype, operands.shape)
        result = function(*(build.squeeze(build.narrow(x, 0, at, 1), [0]) for at in range(len(operands))))
        (node,) = (y for y in self._lower(Graph((x,), (result,)), offers) if y.kind is NodeKind.COMPUTE)
        bench = Bench(self._device, node)
        bench.fill(node.reads[0], operands)
        bench.randomize(node.writes)
        bench.recorded(node, 1)()
        return bench.results(node)[0]


def probed_layouts(device: Device, matrix: MatrixShape) -> FragmentLayouts | None:
    probe_layouts(k := TensorKernel("layouts", device.capabilities), matrix, _MOST_COMPONENTS)
    result = GraphValue(TensorType(DType.FLOAT32, (3, k.threads, _MOST_COMPONENTS + 1)), Role.ACTIVATION)
    bench = Bench(device, node := ExecuteNode(k.finish(), (result,), k.groups))
    bench.recorded(node, 1)()
    layouts = []
    for lanes, shape in zip(bench.results(node)[0], shapes_of(matrix), strict=True):
        held = (np.nan_to_num(lane[1 : 1 + int(lane[0])], nan=-1).tolist() for lane in lanes)
        table = [[divmod(int(x), shape[1]) for x in lane] for lane in held]
        if (layout := FragmentLayout.of(table, shape)) is None:
            return None
        layouts.append(layout)
    return FragmentLayouts(*layouts)


def with_assumed_layouts(offers: Capabilities) -> Capabilities:
    """For kernels that are only compiled: a lane holds part of one line of each matrix, as on AMD."""
    assumed = []
    for matrix in (x for dtype in _HALF_TYPES for x in matrix_shapes(offers, dtype)[:1]):
        shapes = (matrix.k, matrix.m), *shapes_of(matrix)[1:]
        a, b, accumulator = (FragmentLayout.dense(shape, offers.subgroup_size or 1) for shape in shapes)
        assumed.append((matrix, FragmentLayouts(a.transposed, b, accumulator)))
    return replace(offers, fragment_layouts=tuple(assumed))
