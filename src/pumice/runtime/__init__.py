"""The compute graph: built kernels and their memory, recorded once and replayed."""

from pumice.runtime.compute_graph import ComputeGraph
from pumice.runtime.nodes import ExecuteNode, GraphValue, NodeKind, PrepackNode, Role

__all__ = ["ComputeGraph", "ExecuteNode", "GraphValue", "NodeKind", "PrepackNode", "Role"]
