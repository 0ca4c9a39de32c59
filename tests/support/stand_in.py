"""Lowers a graph for a device that is not there, or that has no memory."""

from unittest import mock

from pumice import lowering
from pumice.runtime import ComputeGraph


def nodes_of(graph, capabilities):
    """Every dispatch, those that pack weights included. Nothing is allocated, uploaded or run."""
    device = mock.MagicMock(capabilities=capabilities)
    device.allocate_together = lambda sizes, *_, **__: [mock.MagicMock() for _ in sizes]
    weights = {x.op.weight: x.op.weight.elements for x in graph.values if hasattr(x.op, "weight")}
    with mock.patch.object(ComputeGraph, "prepare"):
        compute = lowering.lower(graph, device)
    for weight, elements in weights.items():  # lowering lets them go, since a device would have them now
        weight.elements = elements
    return [*compute.execute_nodes, *(node.pack for node in compute.prepack_nodes if node.pack)]
