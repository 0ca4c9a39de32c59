"""A compiled model."""

import copy
import io
import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from pumice import archive
from pumice.errors import DeviceError, InputError
from pumice.execution.budget import DeviceBudget, DeviceChoice
from pumice.execution.executable import Executable
from pumice.execution.freeing import forget_frames
from pumice.execution.host import host_array, is_torch_tensor, is_vk_tensor, torch_tensors
from pumice.ir import Array, TensorType, ops
from pumice.ir.control import ReadSize
from pumice.ir.signature import Container, FixedLeaf, OutputLeaf, Signature, SizeLeaf, Tree
from pumice.ir.symbolic import Sizes, evaluate
from pumice.ir.types import OPAQUE
from pumice.program import files
from pumice.program.arguments import Arguments, Kind, vk_interop
from pumice.program.compiled import Compiled
from pumice.program.profile import Profile, summarize
from pumice.program.progress import show_progress
from pumice.program.report import Report, report_of, with_weights_of
from pumice.program.tensor import Tensor, tensor
from pumice.runtime.compute_graph import Allocate
from pumice.runtime.nodes import Timing
from pumice.vulkan import Allocation

_PROFILED_RUNS = 7


class Program(Compiled):
    """Call it as you would the model. Made by `pumice.compile` or `pumice.load`.

    Results are `pumice.Tensor`s if any argument is one, else PyTorch tensors if any is, else NumPy arrays.
    """

    def __init__(self, signature: Signature, executable: Executable, report: Report) -> None:
        self._signature, self._executable, self._report = signature, executable, report
        self._main = executable.entry_points[archive.MAIN]
        outputs = self._main.graph.outputs
        # Passes may merge outputs that are separate tensors to the caller, and a host call may return a view.
        firsts = {x: at for at, x in reversed(list(enumerate(outputs)))}
        self._firsts = [firsts[x] for x in outputs]
        self._shared = [firsts[x] < at or isinstance(x.op, ops.HostCall) for at, x in enumerate(outputs)]
        self._types = [x.type for x in outputs]
        self._reads = {x.op.symbol.name: at for at, x in enumerate(outputs) if isinstance(x.op, ReadSize)}
        self._complex = [at for at in signature.complex_outputs if outputs[at].type != OPAQUE]

    @property
    def report(self) -> Report:
        if (computes := self._main.computes) and any(budget.offloads for budget in self._executable.budgets):
            self._report = with_weights_of(computes, self._report)  # a larger call displaces more of them
        return self._report

    def reset(self) -> None:
        """Give the buffers that calls change, such as a KV cache, the contents they had when compiled."""
        self._executable.reset()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Arguments(self._signature, self._main.device, args, kwargs)
        return self._call(call, call.kind)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Call the program, and return what each dispatch took on the GPU.

        Times are medians of several runs, or from one if calls change the program's state. Arguments are
        left as they are.
        """
        call, runs = Arguments(self._signature, self._main.device, args, kwargs), []
        for _ in range(1 if self._main.states else _PROFILED_RUNS):
            timings: list[Timing] = []
            self._main.run(call.inputs, call.sizes, call.kind >= Kind.VK, timings)
            runs.append(timings)
        return summarize(runs)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file that `pumice.load` runs on any device. It replaces `path` only once it is whole.

        State is saved as it is now, and with what `reset` restores.
        """
        with self._executable.lifetime.in_use():
            files.save(path, self._contents())

    def __reduce__(self) -> tuple[Any, ...]:
        with self._executable.lifetime.in_use():
            return from_bytes, (files.to_bytes(self._contents()), *self._pickled_options())

    def __deepcopy__(self, _memo: object) -> "Program":
        load, (saved, *_) = self.__reduce__()
        budgets = self._executable.budgets
        infos, limit = [x.device.info for x in budgets], budgets[0].limit
        return load(saved, infos, limit, budgets[0].offloads)  # type: ignore[no-any-return]

    def __copy__(self) -> "Program":
        return Program(self._signature, self._executable, self._report)

    def __repr__(self) -> str:
        return f"<pumice.Program({', '.join(self._signature.parameters)}) on {self._report.device}>"

    def _contents(self) -> archive.Contents:
        entry = archive.Entry(self._main.graph, self._signature)
        return archive.Contents({archive.MAIN: entry}, self._executable.snapshot())

    def _run(
        self, inputs: Sequence[Array | Allocation], sizes: Sizes, on_device: bool, allocate: Allocate | None
    ) -> list[Any]:
        earlier = sys.exception()
        try:
            return self._main.run(inputs, sizes, on_device, None, allocate)
        except DeviceError as error:
            forget_frames(error, earlier)
            raise

    def _call(self, call: Arguments, kind: Kind) -> Any:
        is_cached = kind is Kind.VK and vk_interop().device() is self._main.device
        outputs = self._run(
            call.inputs, call.sizes, kind >= Kind.VK, vk_interop().allocate if is_cached else None
        )
        results: list[Any] = []
        sizes = (
            call.sizes | {name: outputs[at] for name, at in self._reads.items()}
            if self._reads
            else call.sizes
        )
        for output, type, shared, first in zip(outputs, self._types, self._shared, self._firsts, strict=True):
            if shared and isinstance(output, Allocation):  # a second owner would free the first one's memory
                results.append(results[first].clone())
            else:
                results.append(self._for_caller(output, type, shared, sizes, kind))
        for at in self._complex:
            results[at] = _as_complex(results[at])
        for position, output in self._signature.written.items():
            _write_back(call.tensors[position], results[output])
            results[output] = call.tensors[position]
        return _assemble(self._signature.result, results, sizes)

    def _for_caller(
        self, result: Any, type: TensorType, shared: bool, sizes: Mapping[str, int], kind: Kind
    ) -> Any:
        device = self._main.device
        if isinstance(result, Allocation):
            shape: Any = tuple([evaluate(size, sizes) for size in type.shape]) if sizes else type.shape
            if kind is not Kind.VK:
                return Tensor(device, type.dtype, shape, result)
            if vk_interop().device() is device:
                return vk_interop().tensor_over(result, type.dtype, shape)
            result = Tensor(device, type.dtype, shape, result).numpy()  # "vk" is another GPU
        if is_torch_tensor(result):  # from a host call, which lays it out as it likes
            result = torch_tensors().row_major(result)
        if kind is Kind.VK:
            return _as_torch(result).to("vk") if host_array(result) is not None else result
        if kind is Kind.TORCH and is_torch_tensor(result):
            return result.clone()  # perhaps of a kind that NumPy cannot hold
        array = host_array(result)
        if array is None:
            return result
        if kind is Kind.DEVICE:
            return tensor(array, device=device.info)
        array = copy.copy(array) if shared else array
        if kind is Kind.TORCH:
            return _as_torch(array)
        return array


def program_from(contents: archive.Contents, budgets: list[DeviceBudget], tune: bool) -> Program:
    entry = files.main_entry(contents)
    executable, sizes = Executable(budgets, tune), entry.signature.typical_sizes
    with show_progress() as progress:
        main = executable.add(archive.MAIN, entry.graph, sizes, progress, entry.constraints)
    executable.restore(contents.current)
    return Program(entry.signature, executable, report_of(main, sizes))


def from_bytes(
    saved: bytes, device: DeviceChoice = None, memory_limit: int | None = None, offload: bool = False
) -> Program:
    """Pickles name this function, so it must stay where it is."""
    with files.opened(io.BytesIO(saved), "the pickled program", device, memory_limit, offload) as found:
        return program_from(*found, tune=False)


def _as_torch(result: Any) -> Any:
    return result if is_torch_tensor(result) else torch_tensors().from_array(result)


def _as_complex(pairs: Any) -> Any:
    if isinstance(pairs, Tensor):
        raise InputError("a pumice.Tensor cannot hold a complex result; call with other tensors")
    if is_torch_tensor(pairs):
        return sys.modules["torch"].view_as_complex(pairs).detach()
    return pairs.view(np.result_type(pairs, np.complex64))[..., 0]


def _write_back(target: Any, result: Any) -> None:
    if isinstance(target, Tensor):
        target.copy_(result)
        return
    if is_vk_tensor(target) and is_vk_tensor(result):
        target.detach().copy_(result)
        return
    array = result.numpy() if isinstance(result, Tensor) else host_array(result)
    assert array is not None
    if is_torch_tensor(target):
        torch_tensors().write_into(target, array)
    else:
        np.copyto(target, array)


def _assemble(tree: Tree, tensors: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    if isinstance(tree, OutputLeaf):
        result = tensors[tree.position]
        return result if tree.device == "cpu" or not is_torch_tensor(result) else result.to(tree.device)
    if isinstance(tree, Container):
        return tree.join([_assemble(child, tensors, sizes) for child in tree.children.values()])
    assert isinstance(tree, FixedLeaf | SizeLeaf)
    return tree.value if isinstance(tree, FixedLeaf) else evaluate(tree.size, sizes)
