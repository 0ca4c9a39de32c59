"""The lines that a random program is made of, by family. One that PyTorch refuses is simply not kept."""

from functools import partial

from support.fuzzing.programs import OTHERS

_FUNCTIONS = "tanh", "sigmoid", "sin", "cos", "erf", "exp", "floor", "round", "atan", "expm1"
_ACTIVATIONS = "gelu", "silu", "softplus", "elu", "leaky_relu", "hardswish", "mish", "logsigmoid"
_RESIZINGS = "scale_factor=2", "scale_factor=1.5", "scale_factor=0.7", "size=5"
_RESAMPLINGS = "nearest", "linear", "bilinear", "bicubic"


def view(builder, subject):
    x, example, shape, dim, _ = subject
    same = partial(builder.partner, subject, same_shape=True)
    rng, choose, other_dim = builder.rng, builder.choose, builder.rng.randrange(max(example.dim(), 1))

    def pads(low):
        return [rng.randint(low, 2) for _ in range(2 * rng.randint(1, 2))]

    return choose(
        f"{x}.transpose({dim}, {other_dim})",
        f"{x}.permute({rng.sample(range(example.dim()), example.dim())})",
        f"{x}[{builder.subscript(subject)}]",
        f"{x}[{builder.subscript(subject)}]",
        f"{x}.reshape({choose(2, 3, 4)}, -1)",
        f"{x}.reshape(-1, {choose(2, 3, 4, 8)})",
        f"{x}.view(-1)",
        f"{x}.flatten({min(dim, other_dim)}, {max(dim, other_dim)})",
        f"{x}.unflatten({dim}, {choose((2, -1), (-1, 2), (-1, 4), (3, -1))})",
        f"{x}.unsqueeze({dim})",
        f"{x}.expand({choose(1, 2, 3)}, *{x}.shape)",
        f"{x}.flip({dim})",
        f"{x}.clone()",
        f"{x}.contiguous()",
        f"{x}.roll({rng.randint(-5, 5)}, {dim})",
        f"{x}.diagonal({rng.randint(-1, 1)}, {dim}, {other_dim})",
        f"{x}.unfold({dim}, {choose(1, 2, 3)}, {choose(1, 2, 3)})",
        f"{x}.chunk({choose(2, 3)}, {dim})[{choose(0, -1)}]",
        f"{x}.detach()",
        f"{x}.repeat({[choose(1, 1, 2, 3) for _ in shape]})",
        f"{x}.repeat_interleave({choose(2, 3)}, {dim})",
        lambda: f"torch.cat([{x}, {same()}, {x}.narrow({dim}, 0, 1)][:{choose(2, 3)}], {dim})",
        lambda: f"torch.stack([{x}, {same()}], {dim})",
        f"F.pad({x}, {pads(-1)}, value={choose(0, 0, 1, -2)})",
        f"F.pad({x}, {pads(0)}, mode={choose('reflect', 'replicate', 'circular')!r})",
        f"{x}.{choose('tril', 'triu')}({rng.randint(-2, 2)})",
        f"{x}.contiguous(memory_format=torch.channels_last)",
        f"F.pixel_{choose('', 'un')}shuffle({x}, 2)",
        f"{x}.narrow({dim}, {x}.shape[{dim}] // 2, {x}.shape[{dim}] - {x}.shape[{dim}] // 2)",
    )


def pointwise(builder, subject):
    x, example, _, dim, _ = subject
    choose, partner = builder.choose, partial(builder.partner, subject)
    number = choose(0, 1, -1, 2, 3, 0.5, -1.5, 1.0, 0.0)
    common = [
        lambda: f"{x} {choose('+', '-', '*')} {partner()}",
        lambda: f"{partner()} {choose('+', '-', '*')} {x}",
        f"{x} {choose('+', '-', '*')} {number}",
        f"{number} - {x}",
        lambda: f"torch.{choose('maximum', 'minimum')}({x}, {partner()})",
        f"{x}.{choose('abs', 'neg', 'relu', 'sign', 'square')}()",
        lambda: f"{x} {choose('<', '>=', '==', '!=')} {choose(partner, number)}",
        lambda: f"torch.where({partner()} > 0, {x}, {choose(partner, number)})",
        lambda: f"{x}.masked_fill({partner()} > 0, {number})",
        f"{x}.clamp({choose(-1, 0, None)}, {choose(1, 2, 6)})",
        f"{x}.to({choose(*builder.floats)}, copy=True)",
        lambda: f"{x} / ({partner()}.abs() + 1)",
        lambda: f"torch.add({x}, {partner()}, alpha={choose(2, -3)})",
        f"{x} {choose('*', '+', '/')} {x}.shape[{dim}]",
        f"torch.{choose('zeros', 'ones')}_like({x})",
        f"{x}.clamp(0, 100).to({choose(*OTHERS)}, copy=True)",
        f"{x} + torch.arange({x}.shape[-1], device={x}.device)",
        f"{x} {choose('//', '%')} {choose(2, 3, -3)}",
    ]
    if example.is_floating_point():
        return choose(
            *common,
            f"{x}.{choose(*_FUNCTIONS)}()",
            f"F.{choose(*_ACTIVATIONS)}({x})",
            f"({x}.abs() + 0.5).{choose('log', 'sqrt', 'rsqrt', 'reciprocal')}()",
            f"{x} ** {choose(2, 3, 0, 1)}",
            lambda: f"torch.lerp({x}, {partner()}, {choose(0.25, 0.75, partner)})",
            lambda: f"torch.addcmul({x}, {partner()}, {partner()}, value=0.5)",
        )
    return choose(
        *common,
        lambda: f"{x} {choose('&', '|', '^')} {partner()}",
        f"~{x}",
        f"{x} {choose('<<', '>>')} {choose(1, 3)}",
        f"{x} * {choose(37, 100)}",
        f"torch.div({x}, {choose(2, -3)}, rounding_mode='trunc')",
        f"{x}.to({choose(*OTHERS)}, copy=True)",
        f"{x}.fmod({choose(3, -4)})",
    )


def overlaps(x):
    """Whether some elements share their memory. What a write to those does is not defined."""
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def write(builder, subject):
    x, example, shape, dim, _ = subject
    same = partial(builder.partner, subject, same_shape=True)
    assert not overlaps(example)
    choose, key = builder.choose, builder.subscript(subject)

    def partner():
        return f"{builder.partner(subject)}.clone()"

    return choose(
        f"{x}.{choose('add_', 'mul_', 'sub_', 'fill_')}({choose(2, -1, 3)})",
        f"{x}.{choose('neg_', 'relu_', 'zero_', 'abs_', 'tanh_', 'tril_')}()",
        lambda: f"{x}.{choose('add_', 'mul_', 'copy_', 'sub_')}({partner()})",
        f"{x}[{key}] = {choose(0, 1, 5)}",
        f"{x}[{key}] {choose('+=', '*=')} 2",
        lambda: f"{x}[{key}] {choose('=', '+=')} {same()}[{key}].clone()",
        f"{x}[1:] = {x}[:-1].clone()",
        f"{x}.copy_({x}.flip({dim}))",
        f"{x}.copy_({x}.transpose({dim}, -1).clone())",
        lambda: f"{x}.masked_fill_({partner()} > 0, 3)",
        f"{x}.clamp_(-1, 1)",
        f"{x}[{x} > 0] = {choose(0, 2)}",
        f"{x}.add_({x})",
        f"{x}.sub_({x}.amax({dim}, keepdim=True))",
        f"{x}.cumsum_({dim})",
        lambda: f"{x}.index_add_({dim}, {builder.indices(subject, dim, [shape[dim]])}, {same()}.clone())",
        lambda: f"{x}.index_fill_({dim}, {builder.indices(subject, dim, [2])}, 4)",
        lambda: f"{x}.scatter_add_({dim}, {builder.indices(subject, dim, shape)}, {same()}.clone())",
        lambda: f"{x}.index_copy_({dim}, {builder.permutation(subject)}, {same()}.clone())",
        lambda: f"{x}[{builder.indices(subject, 0, [3], True)}] = 7",
        f"{x}.select({dim}, 0).add_({x}.select({dim}, -1).clone())",
    )


def reduce(builder, subject):
    x, example, shape, dim, dtype = subject
    rng, choose = builder.rng, builder.choose
    dims, keep = rng.sample(range(example.dim()), rng.randint(1, example.dim())), choose(True, False)

    def per(axis, kind=None):
        return builder.leaf(shape[axis:][:1], dtype, kind)

    def pool(kind):
        rank = example.dim() - choose(1, 2)
        return f"F.{kind}_pool{rank}d({x}, {choose(2, 3)}, {choose(1, 2)}, {choose(0, 1)}"

    return choose(
        f"{x}.{choose('sum', 'mean', 'amax', 'amin')}({dims}, keepdim={keep})",
        f"{x}.{choose('sum', 'mean', 'amax')}({dims}, keepdim={keep})",
        f"{x} - {x}.{choose('mean', 'amax', 'sum')}({dims}, keepdim=True)",
        f"{x}.{choose('sum', 'max', 'mean', 'argmax')}()",
        f"{x}.{choose('var', 'logsumexp')}({dims}, keepdim={keep})",
        f"{x}.{choose('argmax', 'argmin', 'any', 'all', 'prod')}({dim}, keepdim={keep})",
        f"{x}.{choose('max', 'min', 'cummax')}({dim})[{choose(0, 1)}]",
        f"{x}.{choose('softmax', 'log_softmax', 'cumsum', 'cumsum', 'logcumsumexp')}({dim})",
        f"{x}.sort(dim={dim}, stable=True, descending={keep})[{choose(0, 1)}]",
        f"{x}.topk({choose(1, 2)}, {dim})[0]",
        f"F.normalize({x} + 3, dim={dim})",
        lambda: f"F.{choose('layer_norm', 'rms_norm')}({x}, {x}.shape[-1:], {per(-1)}, eps=0.01)",
        lambda: f"F.group_norm({x}, {choose(1, 2, 3)}, {per(1)}, {per(1)}, eps=0.01)",
        # Eager PyTorch's gradient of batch norm is wrong for a weight or a running mean with gaps.
        lambda: f"F.batch_norm({x}, None, None, {per(1)}.contiguous(), training=True, eps=0.01)",
        lambda: (
            f"F.batch_norm({x}, {per(1, 'buffer')}.contiguous(), {per(1, 'buffer')}.abs() + 0.5, "
            f"{per(1)}.contiguous())"
        ),
        f"{pool('max')}, ceil_mode={keep})",
        f"{pool('avg')}, {keep}, {choose(True, False)})",
        f"F.adaptive_{choose('avg', 'max')}_pool{example.dim() - 2}d({x}, {choose(1, 2, 3, 5)})",
        f"F.interpolate({x}, {choose(*_RESIZINGS)}, mode={choose(*_RESAMPLINGS)!r})",
    )


def contraction(builder, subject):
    x, example, shape, dim, dtype = subject
    same = partial(builder.partner, subject, same_shape=True)
    rng, choose, size = builder.rng, builder.choose, builder.size()

    def weight(*own):
        return builder.leaf(own, dtype)

    def bias(size):
        return choose("None", lambda: weight(size))

    def conv(transposed):
        groups, rank = choose(1, 1, 1, 2, shape[1]), example.dim() - 2
        out, kernel = groups * choose(1, 2, 3, 4, 8, 17), [choose(1, 1, 2, 3, 3, 5) for _ in range(rank)]

        def each(*options):
            return [choose(*options) for _ in range(rank)]

        filters = (
            weight(shape[1], out // groups, *kernel)
            if transposed
            else weight(out, shape[1] // groups, *kernel)
        )
        settings = (
            f"stride={each(1, 1, 2, 3)}, padding={each(0, 1, 2)}, dilation={each(1, 1, 2)}, groups={groups}"
        )
        return f"F.conv{'_transpose' * transposed}{rank}d({x}, {filters}, {bias(out)}, {settings})"

    def attention(by_hand):
        own = choose(shape[-2], size)
        k, v = (same() if own == shape[-2] else weight(*shape[:-2], own, shape[-1]) for _ in "kv")

        def flags():
            return builder.leaf(choose([shape[-2], own], [1, own], [shape[-2], 1]), "b8", span=(0, 5))

        if not by_hand:
            mask = choose(
                "",
                "is_causal=True",
                "scale=0.3",
                "scale=-0.5",
                lambda: f"attn_mask={flags()}",
                lambda: f"attn_mask={weight(shape[-2], own)}",
            )
            return f"F.scaled_dot_product_attention({x}, {k}, {v}, {mask})"
        scores = f"({x} @ {k}.transpose(-1, -2))"
        for _ in range(rng.randint(0, 3)):
            step = choose(
                f" {choose('*', '/')} {choose(0.5, 2, -2)}",
                lambda: f" + {weight(shape[-2], own)}",
                lambda: f".masked_fill(~{flags()}, {choose('-inf', -1e4, f'torch.finfo({dtype}).min')})",
            )
            scores = f"({scores}{step})"
        return f"{scores}.softmax(-1) @ {v}"

    return choose(
        lambda: f"F.linear({x}, {weight(size, shape[-1])}, {bias(size)})",
        lambda: f"{x} @ {weight(shape[-1], size)}",
        lambda: f"{weight(size, shape[-2])} @ {x}",
        lambda: f"{x} @ {same()}.transpose(-1, -2)",
        lambda: f"{x}.transpose(-1, -2) @ {same()}",
        lambda: f"{x} @ {weight(shape[-1])}",
        lambda: (
            f"({x} @ {weight(shape[-1], size)} + {weight(size)}) * "
            f"{weight(*choose([size], [1, size], [1, 1, size]))}"
        ),
        lambda: (
            f"torch.addmm({weight(size)}, {x}, {weight(shape[-1], size)}, "
            f"beta={choose(0, 0.5, 1)}, alpha={choose(1, -2)})"
        ),
        lambda: (
            f"torch.cat([F.linear({x}, {weight(size, shape[-1])}, {bias(size)})[..., ::2], "
            f"F.linear({x}, {weight(3, shape[-1])}, {bias(3)}).flip(-1)], -1)"
        ),
        lambda: f"torch.tensordot({x}, {weight(shape[dim], size)}, ([{dim}], [0]))",
        lambda: conv(False),
        lambda: conv(False),
        lambda: conv(False),
        lambda: conv(True),
        lambda: attention(True),
        lambda: attention(False),
        lambda: attention(False),
    )


def index(builder, subject):
    x, example, shape, dim, _ = subject
    target = f"{x}.clone()" if overlaps(example) else x  # these two scatters copy its strides
    indices = partial(builder.indices, subject)
    same = partial(builder.partner, subject, same_shape=True)
    choose, size = builder.choose, builder.rng.randint(1, 9)
    other = [*shape[:dim], size, *shape[dim + 1 :]]
    return choose(
        lambda: f"{x}.index_select({dim}, {indices(dim, [size])})",
        lambda: f"{x}.gather({dim}, {indices(dim, other)})",
        lambda: f"{x}[{':, ' * dim}{indices(dim, choose([size], [2, size], [1]), True)}]",
        lambda: f"{x}[{indices(0, [size, 1], True)}, ..., {indices(-1, [3], True)}]",
        lambda: f"F.embedding({indices(0, [2, size])}, {x}, padding_idx={choose(None, 0)})",
        lambda: f"{x}.scatter_add({dim}, {indices(dim, shape)}, {same()})",
        lambda: f"{x}.scatter({dim}, {indices(dim, other)}, 2)",
        lambda: (
            f"{x}.scatter_reduce({dim}, {indices(dim, shape)}, {same()}, "
            f"{choose('amax', 'amin', 'sum', 'mean')!r}, include_self={choose(True, False)})"
        ),
        lambda: f"{x}.index_add({dim}, {indices(dim, [shape[dim]])}, {same()}, alpha={choose(1, 2)})",
        lambda: f"{x}.index_put(({indices(0, shape[:1], True)},), {same()}, accumulate=True)",
        lambda: f"{x}.index_copy({dim}, {builder.permutation(subject)}, {same()})",
        f"{x}.gather({dim}, {x}.argmax({dim}, keepdim=True))",
        lambda: f"{target}.slice_scatter({same()}[::2], 0, step=2)",
        lambda: f"{target}.select_scatter({same()}.select({dim}, 0), {dim}, -1)",
        lambda: (
            f"F.cross_entropy({x}, {indices(1, [shape[0], *shape[2:]])}, "
            f"ignore_index={choose(-100, 0)}, reduction={choose('none', 'sum')!r})"
        ),
        f"{x}[{x} > 0].sum() + {x}",
        f"F.one_hot({x}.long().abs() % 5, 5)",
    )


FAMILIES = [view, pointwise, write, reduce, contraction, index]
