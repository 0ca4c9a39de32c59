"""Where in the user's code a node comes from."""

import re
from pathlib import Path

import torch
from torch.fx import Node

from pumice.ir import Origin

_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<eval_with_key>")


def origin_of(node: Node) -> Origin:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n?(?: {4}(.*))?', node.meta.get("stack_trace") or "")
    lines = [
        f"{file}:{line}: {code}".rstrip(": ")
        for file, line, code in frames
        if not file.startswith(_NOT_THE_USERS)
    ]
    return Origin(str(node.target), modules[-1] if modules else "", lines[-1] if lines else "")
