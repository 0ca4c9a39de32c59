"""Programs into files and out of them."""

import io
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal

from pumice import archive
from pumice.errors import FormatError, PumiceError, UnsupportedError
from pumice.ir import DType, Graph, ops
from pumice.lowering import grouped
from pumice.lowering.counts import large_counts
from pumice.passes.partition import GpuPart, partition
from pumice.program.compiler import capture, report_of
from pumice.program.executor import Executor
from pumice.program.fallback import announce_host_calls
from pumice.program.freeing import freeing_on_failure
from pumice.program.options import Options
from pumice.program.program import Program
from pumice.program.progress import show_progress
from pumice.program.sites import DeviceChoice, Site, open_sites
from pumice.runtime.nodes import Sizes
from pumice.runtime.transfer import addressable_bytes, check_counts, concrete
from pumice.spirv import Capabilities, MatrixShape

FilePath = str | os.PathLike[str]
TYPICAL_GPU = Capabilities(
    subgroup_size=32,
    matrix_shapes=(MatrixShape(16, 16, 16),),
    max_threads=1024,
    shared_bytes=48 << 10,
    cores=64,
)
"""Stands in for a device, to tell without one which tensors a graph's kernels keep in memory."""


def export(
    model: Any,
    args: tuple[Any, ...] | list[Any],
    path: FilePath,
    kwargs: Mapping[str, Any] | None = None,
    *,
    precision: Literal["fp16"] | None = None,
    dynamic_shapes: Any = None,
    fallback: bool = True,
    quantize: Literal["int8", "int4"] | None = None,
) -> None:
    """Write the file that `compile(...).save(path)` would, without a GPU or a Vulkan loader.

    The arguments are those of `compile`. For an `ExportedProgram`, `args` may be `()`.
    """
    options = Options(precision, fallback, quantize=quantize)
    graph, signature = capture(model, args, kwargs, dynamic_shapes, set(DType))
    announce_host_calls(graph, options.fallback, stacklevel=3)
    graph = options.optimized(graph)
    _check_sizes(graph, signature.typical_sizes)
    save(path, archive.Contents({archive.MAIN: archive.Entry(graph, signature)}))


def save(path: FilePath, contents: archive.Contents) -> None:
    _check_host_calls(contents)
    with archive.replacing(path) as file:
        archive.write(file, contents)


def to_bytes(contents: archive.Contents) -> bytes:
    _check_host_calls(contents)
    archive.write(file := io.BytesIO(), contents)
    return file.getvalue()


def from_bytes(saved: bytes, device: DeviceChoice = None, memory_limit: int | None = None) -> Program:
    """Pickles name this function, so it must stay where it is."""
    with opened(io.BytesIO(saved), "the pickled program", device, memory_limit) as found:
        return program_from(*found, tune=False)


@contextmanager
def naming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"Cannot load {os.fspath(path)}: {error}") from error


def main_entry(contents: archive.Contents) -> archive.Entry:
    if archive.MAIN not in contents.programs:
        raise FormatError("it holds no program")
    return contents.programs[archive.MAIN]


@contextmanager
def opened(
    file: BinaryIO, name: FilePath, wanted: DeviceChoice = None, memory_limit: int | None = None
) -> Iterator[tuple[archive.Contents, list[Site]]]:
    """The verified contents, for the block to put on the devices."""
    with naming(name), ThreadPoolExecutor(1) as pool:
        opening = pool.submit(
            open_sites, wanted, memory_limit
        )  # drivers are slow to start, so they do it meanwhile
        with archive.read(file) as contents:
            _check_host_calls(contents, loading=True)
            announce_host_calls(main_entry(contents).graph, True, stacklevel=5)
            sites = opening.result()
            try:
                with freeing_on_failure():
                    yield contents, sites
            except (PumiceError, OSError, MemoryError, Warning):
                raise
            except Exception as error:
                raise FormatError(f"its graph is not one that Pumice makes: {error!r}") from error


def program_from(contents: archive.Contents, sites: list[Site], tune: bool) -> Program:
    entry = main_entry(contents)
    with show_progress() as progress:
        executor = Executor(
            entry.graph, sites, entry.signature.typical_sizes, progress, tune, entry.obligations
        )
    executor.restore(contents.current)
    return Program(entry.signature, executor, report_of(executor, entry.signature.typical_sizes))


def _check_sizes(graph: Graph, sizes: Sizes) -> None:
    """The limits that loading puts on tensors. A program that was compiled for a device has met them."""
    for part in partition(graph):
        if isinstance(part, GpuPart):
            expanded, groups = grouped(part.graph, TYPICAL_GPU)
            weights = [x for x in expanded.values if isinstance(x.op, ops.Lasting)]
            for value in *weights, *expanded.inputs, *groups, *expanded.outputs:  # the rest are fused away
                addressable_bytes(concrete(value.type, sizes))
            check_counts(large_counts(expanded), sizes)


def _check_host_calls(contents: archive.Contents, loading: bool = False) -> None:
    values = [value for entry in contents.programs.values() for value in entry.graph.values]
    calls = [value.op for value in values if isinstance(value.op, ops.HostCall)]
    if not calls:
        return
    try:
        from pumice.frontend.allowed_calls import check_call
    except ModuleNotFoundError as error:
        names = ", ".join(dict.fromkeys(call.operator for call in calls if call.reason)) or "some steps"
        raise UnsupportedError(
            f'This program needs PyTorch, to run {names} on the CPU: install Pumice with its "torch" extra'
        ) from error
    try:
        for call in calls:
            check_call(call)
    except UnsupportedError as error:
        if loading:
            raise FormatError(f"it would run something on the CPU, but {error}") from error
        raise UnsupportedError(f"This program cannot be saved: {error}") from error
