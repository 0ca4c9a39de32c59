"""What a case is, and how pumice is compared with eager PyTorch on it."""

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import pumice

ROUTES = ("compile", "torch.compile", "saved")


@dataclass
class Case:
    """A model and the argument tuples to run on it in order; the first is the example input."""

    model: nn.Module
    calls: list[tuple[Tensor, ...]]
    dynamic_shapes: Any = None
    rtol: float | None = None
    atol: float | None = None
    uses_cpu: bool = False  # holds an operator that may fall back


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = build
    return build


def on_vulkan(c: Case, route: str) -> Callable[..., Any]:
    model = copy.deepcopy(c.model)
    if route == "torch.compile":
        torch.compiler.reset()
        options = {"fallback": c.uses_cpu}
        return torch.compile(model, backend="pumice", fullgraph=True, options=options)
    example = copy.deepcopy(c.calls[0])
    program = pumice.compile(model, example, dynamic_shapes=c.dynamic_shapes, fallback=c.uses_cpu)
    return pickle.loads(pickle.dumps(program)) if route == "saved" else program


def shared_memory(tensors: list[Tensor]) -> set[tuple[int, int]]:
    starts = [t.untyped_storage().data_ptr() if t.numel() else None for t in tensors]
    return {(i, j) for i, start in enumerate(starts) for j in range(i) if start and start == starts[j]}


def assert_close(got: list[Tensor], want: list[Tensor], c: Case) -> None:
    assert len(got) == len(want), f"{len(got)} tensors, expected {len(want)}"
    for g, w in zip(got, want, strict=True):
        loose = 2e-3 if w.dtype == torch.float16 else 1e-4 if w.is_floating_point() else 0.0
        rtol, atol = (loose if t is None else t for t in (c.rtol, c.atol))
        torch.testing.assert_close(g, w, rtol=rtol, atol=atol)


def check(name: str, route: str) -> None:
    c = CASES[name]()
    compare(c, on_vulkan(c, route))


def compare(c: Case, program: Callable[..., Any]) -> None:
    """Outputs, dtypes, mutated inputs and memory sharing agree with eager on every call."""
    eager = copy.deepcopy(c.model)
    results = []
    for args in c.calls:
        eager_args, our_args = copy.deepcopy(args), copy.deepcopy(args)
        want, got = tree_leaves(eager(*eager_args)), tree_leaves(program(*our_args))
        assert_close([*got, *our_args], [*want, *eager_args], c)
        extra = shared_memory([*our_args, *got]) - shared_memory([*eager_args, *want])
        assert not extra, f"tensors {sorted(extra)} share memory, and do not in eager"
        results.append((got, want))
    for got, want in results:  # a later call leaves earlier results alone
        assert_close(got, want, c)
