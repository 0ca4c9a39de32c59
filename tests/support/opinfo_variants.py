"""OpInfo entries, called in the ways that their own samples leave out."""

import random
from copy import copy
from functools import partial
from itertools import islice

import torch
from torch.utils import _pytree as pytree

_OTHER_TYPES = torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool
_CHANGED_SAMPLES = 80


def _is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


def _map_leaves(function, tree):
    return pytree.tree_map(function, tree, is_leaf=lambda x: isinstance(x, torch.Size))


def _map_tensors(function, tree):
    return _map_leaves(lambda x: function(x) if _is_dense(x) else x, tree)


def _tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if _is_dense(x)]


def _rng_for(tree):
    """The same on every device."""
    return random.Random(repr([x.shape for x in _tensors(tree)]))


def _relaid(rng, x):
    """A copy with its axes in some order, and perhaps with gaps or an offset."""
    axes = list(range(x.dim()))
    order = rng.choice(
        [axes, axes[::-1], axes[::-1], axes[:1] + axes[2:] + axes[1:2], rng.sample(axes, x.dim())]
    )
    moved = x.permute(order).clone(memory_format=torch.contiguous_format)
    if rng.random() < 0.4:
        axis = rng.randint(0, x.dim())
        moved = torch.stack([moved, moved], axis).contiguous().select(axis, 1)
    return moved.permute([order.index(axis) for axis in axes])


def _all_relaid(tree):
    return _map_tensors(partial(_relaid, _rng_for(tree)), tree)


def _strided(operator, *args, **kwargs):
    args, kwargs = _all_relaid((args, kwargs))
    return operator(*args, **kwargs)


def _written_after(operator, *args, **kwargs):
    """Shows which operands a result aliases, and whether `reshape` gives a view of it."""
    args, kwargs = _all_relaid(_map_tensors(torch.Tensor.detach, (args, kwargs)))
    seen = []
    for result in _tensors(operator(*args, **kwargs)):
        flat = result.fill_(1).reshape(-1)
        result.zero_()
        seen.append(flat.clone())
    return {"results": seen, "operands": _tensors((args, kwargs))}


def _strides(operator, *args, **kwargs):
    """Only "vk" has them to show. Export refuses this."""
    args, kwargs = _all_relaid(_map_tensors(torch.Tensor.detach, (args, kwargs)))
    operands = [x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))]
    return str(
        [
            (
                [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1],
                x.untyped_storage().data_ptr() in operands,
            )
            for x in _tensors(operator(*args, **kwargs))
            if x.numel()
        ]
    )


def _into_out(operator, *args, **kwargs):
    args, kwargs = _map_tensors(torch.Tensor.detach, (args, kwargs))
    outs = _map_tensors(torch.ones_like, operator(*args, **kwargs))
    # Some of the CPU's kernels take `out` to be dense, and write past its end.
    if not all(type(x) is torch.Tensor and x.is_cpu for x in _tensors(outs)):
        outs = _all_relaid(outs)
    operator(*args, **kwargs, out=outs if isinstance(outs, torch.Tensor | list) else tuple(outs))
    return outs


def _no_such_call(*_args, **_kwargs):
    raise NotImplementedError


def _other_types(rng, dtype, leaf):
    if not (_is_dense(leaf) and leaf.dtype is dtype):
        return leaf
    return leaf.detach().abs().to(rng.choice([dtype, *_OTHER_TYPES]))


def _other_settings(rng, _dtype, leaf):
    if rng.random() < 0.6:
        return leaf
    if type(leaf) is bool:
        return not leaf
    if type(leaf) is int:
        return rng.choice([leaf - 1, leaf + 1, leaf + 1, leaf + 2, -leaf, 0, 1, -1])
    if type(leaf) is float:
        return rng.choice([-leaf, 0.0, 1.0, 1.1, 0.5, 2.0, leaf * 0.3, leaf * 7])
    if _is_dense(leaf) and leaf.dtype is torch.int64 and leaf.numel():
        flat = leaf.flatten().clone()
        flat[rng.randrange(len(flat))] = rng.choice([-1, -1, 0])
        return flat.view(leaf.shape)
    return leaf


def _calling(wrapper, entry, operator=None):
    """On the samples in which strides can matter most."""

    def samples(*settings):
        every = list(entry.sample_inputs_func(entry, *settings))
        return [x for x in every if any(y.squeeze().dim() > 1 for y in _tensors((x.input, x.args)))] or every

    changed = copy(entry)
    changed.op, changed.sample_inputs = partial(wrapper, operator or entry.op), samples
    return changed


def _describing(wrapper, entry):
    """The results are not the operator's, so its name must not bring in the rules for judging those."""
    changed = _calling(wrapper, entry)
    changed.name, changed.supports_autograd = f"{entry.name}, described", False
    return changed


def _sampling(change, entry):
    """Each sample comes a few times, with each of its arguments put through `change`."""

    def samples(device, dtype, _requires_grad):
        rng = random.Random(entry.full_name)
        given = list(islice(entry.sample_inputs_func(entry, device, dtype, False), 500))
        for sample in map(copy, rng.choices(given, k=_CHANGED_SAMPLES) if given else ()):
            sample.input, sample.args, sample.kwargs = _map_leaves(
                partial(change, rng, dtype), (sample.input, sample.args, sample.kwargs)
            )
            yield sample

    changed = copy(entry)
    changed.sample_inputs = samples
    return changed


VARIANTS = {
    "strided": partial(_calling, _strided),
    "strides": partial(_describing, _strides),
    "written-after": partial(_describing, _written_after),
    "in-place": lambda entry: _calling(_strided, entry, entry.inplace_variant or _no_such_call),
    "out": lambda entry: _calling(_into_out, entry, None if entry.supports_out else _no_such_call),
    "types": partial(_sampling, _other_types),
    "settings": partial(_sampling, _other_settings),
}
"""Each gives a changed entry. As ever, only the samples that eager PyTorch can run count."""


SHARE = [
    *(("strided", name) for name in ("cumsum", "nn.functional.grid_sample", "index_put")),
    *(("written-after", name) for name in ("__rpow__", "index_fill", "flip")),
    *(("in-place", name) for name in ("index_add", "tril")),
    *(("out", name) for name in ("linalg.matrix_rank", "sort", "tril")),
    *(("types", name) for name in ("ldexp", "where")),
    *(
        ("settings", name)
        for name in ("nn.functional.multilabel_margin_loss", "narrow", "nn.functional.avg_pool2d")
    ),
]
