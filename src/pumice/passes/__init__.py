"""Graph-to-graph rewrites that hold for any device."""

from collections.abc import Callable
from functools import partial

from pumice.garbage import collector_paused
from pumice.ir import Graph
from pumice.ir.verify import verify
from pumice.passes.fold_constants import fold_constants
from pumice.passes.fold_scales import fold_scales
from pumice.passes.merge_projections import merge_projections
from pumice.passes.narrow_producers import narrow_producers
from pumice.passes.pad_channels import pad_channels
from pumice.passes.precision import store_in_half
from pumice.passes.simplify import simplify
from pumice.passes.subgraphs import in_subgraphs


@collector_paused()
def optimize(graph: Graph, half: bool, quantizer: Callable[[Graph], Graph] | None = None) -> Graph:
    steps: list[Callable[[Graph], Graph]] = [simplify, fold_constants, simplify]
    steps += [partial(fold_scales, half=half or quantizer is not None), fold_constants]
    steps += [merge_projections, narrow_producers, pad_channels, fold_constants]
    verify(graph)
    graph = in_subgraphs(graph, partial(optimize, half=half, quantizer=quantizer))
    for step in steps:
        graph = step(graph)
    return finish(graph if quantizer is None else quantizer(graph), half)


def finish(graph: Graph, half: bool) -> Graph:
    """The passes that follow quantising."""
    graph = simplify(fold_constants(store_in_half(graph)) if half else graph)
    verify(graph)
    return graph
