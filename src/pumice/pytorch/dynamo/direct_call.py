"""Repeats a call whose arguments and results are dense "vk" tensors of fixed shapes.

A training step has about a thousand of them. Checking and permuting each one in the general way can take the
host longer than the step takes the GPU.
"""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from pumice.execution.host import is_vk_tensor
from pumice.ir.signature import Container, FixedLeaf, OutputLeaf
from pumice.program.program import Program
from pumice.pytorch.compat.dlpack import TensorMaker
from pumice.pytorch.device import interop, memory


class DirectCall:
    def __init__(self, program: Program, args: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._program, self._expected = program, list(map(_layout, args))
        self._makers = [TensorMaker(*_layout(x)) for x in outputs]
        self._positions = _positions(program)

    @classmethod
    def like(
        cls, program: Program, args: Sequence[Any], given: Sequence[Any], results: Sequence[Any]
    ) -> Self | None:
        """After a call that passed `args` to the program as the views `given`, if it can be repeated."""
        main, outputs = program._main, [x for x in results if x is not None]
        sizes = (size for x in (*main.graph.inputs, *main.graph.outputs) for size in x.shape)
        is_direct = (
            main.partitions == len(main.computes) == 1
            and main.device is interop.device()
            and all(isinstance(size, int) for size in sizes)
            and all(is_vk_tensor(x) and not x.is_complex() for x in (*given, *outputs))
            and all(x.is_contiguous() for x in given)
            and [x for x in _positions(program) if x is not None] == list(range(len(main.graph.outputs)))
            and all(
                _layout(x) == _layout(outputs[at]) for x, at in zip(outputs, program._firsts, strict=True)
            )
        )
        return cls(program, args, outputs) if is_direct else None

    def __call__(self, args: Sequence[Tensor]) -> list[Any] | None:
        """None, with nothing run, if an argument lies otherwise than in the first call."""
        inputs, program, outputs = [], self._program, list[Tensor]()
        for x, expected in zip(args, self._expected, strict=True):
            if _layout(x) != expected or x.data_ptr() % 16 or x.is_neg():
                return None
            inputs.append(interop.dense_memory(x))
        made = program._run(inputs, {}, True, interop.allocate)
        for held, maker, first in zip(made, self._makers, program._firsts, strict=True):
            if first < len(outputs):  # passes have merged two results, which must not share memory
                outputs.append(outputs[first].clone())
            else:
                outputs.append(maker.over(memory.StorageOwner(held), held.address))
        return [None if at is None else outputs[at] for at in self._positions]


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


def _positions(program: Program) -> list[int | None]:
    """Which of the graph's outputs each result is: None for None, and -1 for anything else."""
    result = program._signature.result
    assert isinstance(result, Container)
    return [
        x.position if isinstance(x, OutputLeaf) else None if x == FixedLeaf(None) else -1
        for x in result.children.values()
    ]
