"""`pumice.export`: a saved program, made without a device."""

from collections.abc import Mapping
from typing import Any, Literal

from pumice import archive
from pumice.execution.oversize import sharded_if_oversize
from pumice.ir import DType
from pumice.ir.control import typical_reads
from pumice.passes.quantize import Scheme
from pumice.passes.sharding import Limit, WeightShards
from pumice.program.compiler import capture
from pumice.program.fallback import announce_host_calls
from pumice.program.files import FilePath, save
from pumice.program.options import Options
from pumice.program.program import from_bytes as from_bytes  # the name in pickles of version 1
from pumice.program.progress import show_progress
from pumice.runtime.transfer import MOST_BYTES, MOST_ELEMENTS
from pumice.spirv import Capabilities, MatrixShape

TYPICAL_GPU = Capabilities(
    subgroup_size=32,
    matrix_shapes=(MatrixShape(16, 16, 16),),
    max_threads=1024,
    shared_bytes=48 << 10,
    cores=64,
    many_registers=True,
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
    quantize: Scheme | None = None,
) -> None:
    """Write the file that `compile(...).save(path)` would, without a GPU or a Vulkan loader.

    The arguments are those of `compile`. For an `ExportedProgram`, `args` may be `()`.
    """
    options = Options(precision, fallback, quantize=quantize)
    with show_progress() as progress:
        progress("Capturing the model", 0, 0)
        graph, signature = capture(model, args, kwargs, dynamic_shapes, set(DType))
        announce_host_calls(graph, options.fallback, stacklevel=3)
        progress("Optimizing the graph", 0, 0)
        graph = options.optimized(graph)
        # What cannot be cut to the sizes that kernels reach would load nowhere.
        limit = Limit(MOST_BYTES, MOST_ELEMENTS, signature.typical_sizes | typical_reads(graph))
        sharded_if_oversize(graph, limit, [TYPICAL_GPU], WeightShards())
        progress("Writing the file", 0, 0)
        save(path, archive.Contents({archive.MAIN: archive.Entry(graph, signature)}))
