"""Decomposing fails if a tensor that is written has a second name, as those of a shared module have."""

import copy

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from pumice.pytorch.capture.layouts import storages
from pumice.pytorch.capture.nodes import may_have_been_written


def separate_unused_names(exported: ExportedProgram) -> None:
    """Gives each name that the graph does not use a copy of its own. The model keeps its tensors."""
    given = zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    )
    state = {
        str(spec.target): node
        for node, spec in given
        # A batch norm does not count its writes to a buffer.
        if spec.kind is InputKind.BUFFER
        or (spec.kind is InputKind.PARAMETER and may_have_been_written(node.meta["val"]))
    }
    used = storages([node.meta["val"] for node in state.values() if node.users])
    for name, node in state.items():
        if not node.users and storages(node.meta["val"]) & used:
            tensors = exported.state_dict if name in exported.state_dict else exported.constants
            tensors[name] = copy.deepcopy(tensors[name])
