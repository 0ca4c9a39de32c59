"""PyTorch's pytrees as the IR's signatures."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from pumice.ir.signature import Container, Signature, Tree


def build_signature(
    arguments: pytree.TreeSpec,
    inputs: Sequence[Tree],
    results: pytree.TreeSpec,
    outputs: Sequence[Tree],
    positional: Sequence[str],
) -> Signature:
    """`positional` has the names of the model's parameters, as far as they are known."""
    args, kwargs = _children(arguments)
    leaves = iter(inputs)
    names = [*positional, *(f"args[{at}]" for at in range(len(positional), len(_children(args))))]
    parameters = {name: _tree(spec, leaves) for name, spec in zip(names, _children(args), strict=False)}
    parameters |= {
        name: _tree(spec, leaves) for name, spec in zip(kwargs.context, _children(kwargs), strict=True)
    }
    return Signature(parameters, tuple(names), _tree(results, iter(outputs)))


def positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # built-in functions have no signature
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def _children(spec: pytree.TreeSpec) -> list[pytree.TreeSpec]:
    return list(spec.children())


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    rules, context = pytree.SUPPORTED_NODES[spec.type], spec.context
    children = [_tree(child, leaves) for child in _children(spec)]
    named = isinstance(context, list) and len(context) == len(children) and issubclass(spec.type, dict)

    def split(container: Any) -> dict[Any, Any]:
        return dict(container) if named else dict(enumerate(rules.flatten_fn(container)[0]))

    return Container(
        kind=spec.type if isinstance(spec.type, type) else tuple,
        children=dict(zip(context if named else range(len(children)), children, strict=True)),
        split=split,
        join=lambda items: rules.unflatten_fn(items, context),
    )
