"""Finds the first operator at which a compiled model parts from eager PyTorch."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pumice.execution.executable import Executable
from pumice.execution.host import host_array
from pumice.ir import Array, DType, Origin, ops
from pumice.ir.graph import behind_views
from pumice.lowering import grouped
from pumice.passes.partition import GpuPart, partition
from pumice.program.arguments import Arguments
from pumice.program.compiler import example_array, torch_frontend
from pumice.program.options import Options

if TYPE_CHECKING:
    from pumice.pytorch.capture.reference import Step

_HALF_MAX = 65504


class Culprit(NamedTuple):
    origin: Origin
    cause: str
    overflow: bool = False


class Search:
    """Probes stored values first, because probing a fused one stores it, and so rounds it."""

    def __init__(
        self,
        model: Any,
        examples: Callable[[], Any],
        dynamic_shapes: Any,
        options: Options,
        tolerance: float,
    ) -> None:
        self._examples, self._options, self._tolerance = examples, options, tolerance
        self._device = options.devices()[0]
        self._frontend, self._steps = torch_frontend(), dict[str, "Step"]()

        def observe(exported: Any) -> None:
            with self._frontend.repeatably():
                self._steps.update(self._frontend.run_steps(exported, *examples()))

        graph, self._signature = self._frontend.capture(
            model, *examples(), dynamic_shapes, example_array, options.dtypes(), observe
        )
        self._graph, self._probes = options.optimized(graph), list[Executable]()

    def first_wrong(self) -> Culprit | None:
        seen = self._observe(self._stored())
        wrong = {name for name, got in seen.items() if self._error(name, got) > self._tolerance}
        # An error that a later operator forgives, as a sigmoid does an infinity, is not the one wanted.
        blamed = self._behind([*self._steps][-1], through=self._steps.keys() - (seen.keys() - wrong))
        first = next((name for name in blamed if name in wrong), None)
        if first is None:
            return None
        fused = self._behind(first, through=self._steps.keys() - seen.keys())
        if (overflow := self._overflow(fused, seen[first])) is not None:
            return overflow
        seen = self._observe(fused[:-1]) | {first: seen[first]}
        first = next(x for x in fused if x in seen and self._error(x, seen[x]) > self._tolerance)
        return Culprit(self._steps[first].origin, _describe(seen[first], self._steps[first].result))

    def _stored(self) -> set[str]:
        graphs = [part.graph for part in partition(self._graph) if isinstance(part, GpuPart)]
        names = {name for name, x in self._graph.names.items() if isinstance(x.op, ops.HostCall)}
        for graph, groups in (grouped(graph, self._device.capabilities) for graph in graphs):
            names |= {name for name, value in graph.names.items() if behind_views(value) in groups}
        return names

    def _observe(self, wanted: Collection[str]) -> dict[str, Array]:
        graph = self._graph
        computed = {name for name, step in self._steps.items() if step.operands and step.result is not None}
        names = [name for name in wanted if name in graph.names and name in computed]
        if not names:
            return {}
        probe = replace(graph, outputs=(*(graph.names[name] for name in names), *graph.outputs))
        call = Arguments(self._signature, self._device, *self._examples())
        executable = Executable(self._options.open_budgets(), self._options.tune)
        entry = executable.add("probe", probe, call.sizes)
        self._probes.append(executable)  # the next one reads the weights back from it
        with self._frontend.repeatably():
            results = map(host_array, entry.run(call.inputs, call.sizes, on_device=False))
        return {name: array for name, array in zip(names, results, strict=False) if array is not None}

    def _error(self, name: str, got: Array) -> float:
        return distance(got, self._steps[name].result)

    def _behind(self, last: str, through: Collection[str]) -> list[str]:
        """`last` and the steps that lead to it, in order, as far back as they are among `through`."""
        found = {last}
        for name in reversed(self._steps):
            if name in found:
                found.update(x for x in self._steps[name].operands if x in through)
        return [name for name in self._steps if name in found]

    def _overflow(self, fused: list[str], got: Array) -> Culprit | None:
        """Of the steps that one kernel computes, the first to meet a number that half cannot hold."""
        uses_half = any(value.dtype is DType.FLOAT16 for value in self._graph.values)
        if not uses_half or np.isfinite(got).sum() >= np.isfinite(self._steps[fused[-1]].result).sum():  # type: ignore[arg-type]
            return None
        peaks = {name: _peak(step.result) for name, step in self._steps.items()}
        chain = self._behind(fused[-1], through=[name for name in fused if peaks[name] > _HALF_MAX])
        for name in chain if peaks[fused[-1]] > _HALF_MAX else fused:
            step = self._steps[name]
            operand = max((peaks[x] for x in step.operands), default=0)
            if step.operands and (peak := max(operand, peaks[name])) > _HALF_MAX:
                what = "an operand" if operand > _HALF_MAX else "its result"
                return Culprit(
                    step.origin,
                    f"{what} overflows float16, reaching {peak:.3g} where 65504 is the most",
                    True,
                )
        return None


def distance(got: Any, want: Any) -> float:
    """The error by relative norm. It is infinite where shapes, integers, infinities or NaN differ."""
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "biuOU":
        return 0 if np.array_equal(got, want) else math.inf
    got, want = (x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (got, want))
    finite = np.isfinite(want)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], want[~finite], equal_nan=True)):
        return math.inf
    scale = np.abs(want[finite]).max(initial=0) or 1  # the squares of a mask's huge numbers would overflow
    error, size = (np.linalg.norm(x / scale) for x in (got[finite] - want[finite], want[finite]))
    return float(error / (size or 1))


def _peak(array: Array | None) -> float:
    if array is None or array.dtype.kind in "biuc":
        return 0
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _describe(got: Array, want: Array | None) -> str:
    error = distance(got, want)
    if error < math.inf:
        return f"its result is {error:.1e} from eager's"
    if want is None or got.shape != want.shape:
        return "its result has another shape than eager's"
    if want.dtype.kind in "biu":
        return f"{np.count_nonzero(got != want)} of its {want.size} results differ from eager's"
    return "its result has infinities or NaN in other places than eager's"
