"""PyTorch's decompositions: the core ones for whole graphs, and all others for single nodes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import pumice.pytorch.translate.operators  # noqa: F401 (fills the tables)
from pumice.errors import UnsupportedError
from pumice.pytorch.compat.dispatcher import is_composite, is_mutating
from pumice.pytorch.compat.fake_tracing import (
    FakeTensorMode,
    allowing_sizes_from_data,
    decomposition_table,
    detect_fake_mode,
    enable_python_dispatcher,
    make_fx,
)
from pumice.pytorch.compat.margin_losses import MARGIN_LOSSES
from pumice.pytorch.translate.clones import drop_clones
from pumice.pytorch.translate.custom_operators import body_of
from pumice.pytorch.translate.decompositions import DECOMPOSITIONS, decomposition_of
from pumice.pytorch.translate.decompositions.histogram import integer_histc
from pumice.pytorch.translate.operators.matmul import drops_bias
from pumice.pytorch.translate.registry import COMPLEX_TRANSLATIONS, TRANSLATIONS, aten, is_random

Table = dict[Any, Callable[..., Any]]
_FIXED_POINT = (
    aten.upsample_bilinear2d.default,
    aten.upsample_bilinear2d.vec,
    aten.upsample_bicubic2d.default,
    aten.upsample_bicubic2d.vec,
)
"""On integers, these round otherwise than their decompositions do."""
_MOST_COMPARED = 64


def core_decompositions() -> Table:
    table = dict(torch.export.default_decompositions().materialize())
    table |= {operator: partial(_if_float, table[operator]) for operator in _FIXED_POINT if operator in table}
    table |= {aten.isin.Tensor_Tensor: _isin, aten.histc.default: _histc}
    table |= {
        x: partial(_rounding_beta, decomposition_table[x]) for x in (aten.addmv.default, aten.addr.default)
    }
    table |= dict.fromkeys([aten.eye.default, aten.eye.m], _eye)
    return _worthwhile(table | MARGIN_LOSSES)


def training_decompositions() -> Table:
    """With a log-softmax in parts, the backward pass needs only its input and two numbers a row."""
    return core_decompositions() | {aten._log_softmax.default: decomposition_table[aten._log_softmax.default]}


@cache
def cached_core_decompositions() -> Table:
    """Not to be changed, as `run_decompositions` does with its table."""
    return core_decompositions()


def _if_float(rule: Callable[..., Any], x: torch.Tensor, *settings: Any, **named: Any) -> Any:
    return rule(x, *settings, **named) if x.is_floating_point() else NotImplemented


def _rounding_beta(rule: Callable[..., Any], *tensors: torch.Tensor, beta: Any = 1, **named: Any) -> Any:
    is_double = any(x.dtype in (torch.float64, torch.complex128) for x in tensors)
    return rule(*tensors, beta=0 if drops_bias(beta, is_double) else beta, **named)


def _histc(x: torch.Tensor, *settings: Any, **named: Any) -> Any:
    return NotImplemented if x.is_floating_point() else integer_histc(x, *settings, **named)


def _isin(elements: torch.Tensor, tests: torch.Tensor, **settings: Any) -> Any:
    """PyTorch compares or sorts by a fractional power of the size, which no guard holds."""
    if tests.numel() > _MOST_COMPARED:
        return decomposition_table[aten.isin.Tensor_Tensor](elements, tests, **settings)
    found = (elements[..., None] == tests.reshape(-1)).any(-1)
    return ~found if settings.get("invert") else found


def _eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None, **_settings: Any) -> Any:
    """From 257 rows on, PyTorch 2.13 counts them in uint16, for which even it has no `arange`."""
    rows, columns = (torch.arange(size, device=device) for size in (n, n if m is None else m))
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


def can_decompose(node: Node) -> bool:
    return _rule_for(node) is not None


def own_decomposition(node: Node) -> Callable[..., Any] | None:
    if str(node.target) not in DECOMPOSITIONS:
        return None
    return decomposition_of(node.target, map_arg(node.args, lambda x: x.meta.get("val")))


def _rule_for(node: Node) -> Callable[..., Any] | None:
    return own_decomposition(node) or _all_decompositions().get(node.target) or body_of(node.target)


def decompose_node(node: Node) -> GraphModule:
    """The node in simpler operators, with a placeholder for each of its input nodes.

    These decompositions may end in operators that have no translation either. Trying them on one node at a
    time lets that node fall back whole, under the name that the user knows.
    """
    table = _all_decompositions()
    if (rule := _rule_for(node)) is None:
        raise UnsupportedError("it has no translation")
    if node.target in _FIXED_POINT and not node.meta["val"].is_floating_point():
        raise UnsupportedError("PyTorch resamples integers in fixed point")
    examples = [x.meta["val"] for x in node.all_input_nodes]

    def call(*inputs: Any) -> Any:
        args, kwargs = map_arg(
            (node.args, node.kwargs), dict(zip(node.all_input_nodes, inputs, strict=True)).get
        )
        return rule(*args, **kwargs)

    mode = detect_fake_mode([*examples, node.meta["val"]]) or FakeTensorMode()
    with mode, allowing_sizes_from_data(mode), enable_python_dispatcher(), torch.no_grad():
        module: GraphModule = make_fx(call, table)(*examples)
        if any(is_mutating(x.target) for x in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module), table)(*examples)
    drop_clones(module.graph, keep_returned=False)
    return module


@cache
def _all_decompositions() -> Table:
    return _worthwhile({**decomposition_table, **core_decompositions()})


def _worthwhile(table: Table) -> Table:
    """Random operators stay whole, so that they draw the numbers that they would in eager PyTorch."""

    def stays_whole(operator: Any) -> bool:
        has_own_kernel = not (hasattr(operator, "name") and is_composite(operator))
        is_ours = (
            operator in TRANSLATIONS or operator in COMPLEX_TRANSLATIONS or str(operator) in DECOMPOSITIONS
        )
        return (is_ours and operator is not aten.histc.default) or (is_random(operator) and has_own_kernel)

    return {operator: rule for operator, rule in table.items() if not stays_whole(operator)}
