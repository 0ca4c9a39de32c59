"""Where in the user's code a node comes from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import StackSummary

import torch
from torch.fx import Node

from pumice.ir import Origin
from pumice.pytorch.compat.workarounds import filtering_frames

_EXPORT = str(Path(torch.__file__).parent / "export")
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<eval_with_key>")


def origin_of(node: Node) -> Origin:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n?(?: {4}(.*))?', node.meta.get("stack_trace") or "")
    lines = [
        f"{file}:{line}: {code}".rstrip(": ")
        for file, line, code in frames
        if not file.startswith(_NOT_THE_USERS)
    ]
    return Origin(str(node.target), modules[-1] if modules else "", lines[-1] if lines else "")


@contextmanager
def recording_all_frames() -> Iterator[None]:
    """Export keeps only the frames of `forward` methods, which would lose the line in a helper function."""

    def users_frames(stack: StackSummary) -> StackSummary:
        start = max((at for at, frame in enumerate(stack) if frame.filename.startswith(_EXPORT)), default=0)
        return StackSummary.from_list([x for x in stack[start:] if not x.filename.startswith(_NOT_THE_USERS)])

    with filtering_frames(users_frames):
        yield
