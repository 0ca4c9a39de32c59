"""Saved files, edited with the safetensors library; and processes that lack a package."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

VERSION_1 = Path(__file__).parents[1] / "saving" / "version_1.pumice"


def graph_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["graph"])


def rewrite(source, target, graph=None, **changes):
    """A copy with another graph, whose checksum is right, or with other metadata."""
    with safetensors.safe_open(source, "pt") as file:
        metadata = file.metadata()
    if graph is not None:
        text = graph if isinstance(graph, str) else json.dumps(graph)
        metadata |= {"graph": text, "checksum": str(zlib.crc32(text.encode()))}
    safetensors.torch.save_file(safetensors.torch.load_file(source), target, metadata | changes)
    return target


def python_without(packages, code, *args, **variables):
    barred = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    command = [sys.executable, "-c", barred + code, *map(str, args)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


class EveryPrimitive(nn.Module):
    """What version_1.pumice was exported from. Its weights use no random numbers, so it never changes."""

    def __init__(self):
        super().__init__()
        self.table, self.conv, self.linear = (
            nn.Embedding(7, 8),
            nn.Conv1d(8, 8, 3, padding=1),
            nn.Linear(8, 24),
        )
        self.register_buffer("seen", torch.arange(7.0))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = (torch.arange(parameter.numel()) * 0.7 + number).sin().view_as(parameter) / 2

    def forward(self, batch, scale=2):
        ids = batch["ids"]
        self.seen.index_add_(0, ids.flatten(), batch["counts"].flatten().float())
        x = F.max_pool2d(self.conv(self.table(ids).mT), 3, 1, 1).mT
        x = F.scaled_dot_product_attention(*self.linear(x).chunk(3, -1), is_causal=True)
        x = torch.cat([F.pad(x, (1, 0), value=-torch.inf).softmax(-1), x.cumsum(1).sort(-1).values], -1)
        return {
            "x": x * scale + torch.arange(ids.shape[1])[:, None],
            "more": (self.seen + 0, ids.clone(), ids.shape[1] + 1, None),
        }

    @staticmethod
    def arguments(length):
        ids = torch.arange(2 * length).view(2, length) * 3 % 7
        return ({"ids": ids, "counts": ids.int() + 1}, 2)

    @classmethod
    def dynamic_shapes(cls):
        axes = {1: torch.export.Dim("length", max=40)}
        return ({"ids": axes, "counts": axes}, None)
