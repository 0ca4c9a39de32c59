"""Tracing with fake tensors, decompositions and symbolic shapes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch._decomp import decomposition_table as decomposition_table
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._prims_common import is_contiguous_or_false as is_contiguous_or_false
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch.fx.experimental.proxy_tensor import make_fx as make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.fx.experimental.symbolic_shapes import ShapeEnv as ShapeEnv
from torch.fx.experimental.symbolic_shapes import free_symbols as free_symbols
from torch.fx.experimental.symbolic_shapes import statically_known_true as statically_known_true

from pumice.errors import UnsupportedError
from pumice.pytorch.compat.dispatcher import tree_leaves


def symbolic_int(environment: ShapeEnv, name: str, example: int) -> Any:
    """A SymInt with a symbol of its own, even if another has the same example."""
    source = ConstantSource(name)
    return environment.create_symintnode(
        environment.create_symbol(example, source, DimDynamic.DYNAMIC), hint=example, source=source
    )


@contextmanager
def allowing_sizes_from_data(mode: FakeTensorMode) -> Iterator[None]:
    """Dynamo forbids them unless it is given `fullgraph=True`, though a decomposition may keep one inside."""
    if (environment := mode.shape_env) is None:
        yield
        return
    settings = environment.settings
    environment.settings = replace(settings, allow_dynamic_output_shape_ops=True)
    try:
        yield
    finally:
        environment.settings = settings


def without_new_guards(examples: Any) -> Any:
    """A context in which tracing raises, rather than narrow a dynamic size."""
    if not any(free_symbols(x) for x in tree_leaves(examples) if isinstance(x, torch.Tensor | torch.SymInt)):
        return nullcontext()
    mode: Any = detect_fake_mode()
    if (guarding := getattr(mode.shape_env, "error_on_new_guards", None)) is None:
        raise UnsupportedError("this PyTorch cannot trace its body without fixing dynamic sizes")
    return guarding()
