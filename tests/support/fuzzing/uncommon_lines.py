"""More families of lines, with the operators and idioms that fewer models have."""

from functools import partial

from support.fuzzing.lines import overlaps
from support.fuzzing.programs import OTHERS

_FUNCTIONS = "asinh", "sinc", "erfc", "frac", "trunc", "ceil", "exp2", "deg2rad", "sgn", "positive", "signbit"
_ACTIVATIONS = "celu", "selu", "relu6", "hardtanh", "hardsigmoid", "softsign", "softshrink", "tanhshrink"
_IN_PLACE_ACTIVATIONS = "relu", "relu6", "silu", "elu", "leaky_relu", "hardtanh", "hardswish", "mish"
_BINARY = "fmax", "fmin", "hypot", "copysign", "logaddexp", "logical_and", "logical_xor", "rsub", "clamp_min"
_LOSSES = "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"


def alias(builder, subject):
    """Calls that return their argument, a view of it or a copy, depending on what they are given."""
    x, example, shape, dim, dtype = subject
    same = partial(builder.partner, subject, same_shape=True)
    rng, choose, other_dim = builder.rng, builder.choose, builder.rng.randrange(max(example.dim(), 1))
    return choose(
        f"{x}.to({choose(dtype, *builder.floats)})",
        f"{x}.{choose('ravel()', 'squeeze()', 'conj()', 'resolve_neg()', 'real', 'mT', 'data', 'flatten()')}",
        f"{x}.{choose('squeeze', 'movedim')}({dim}{choose('', f', {other_dim}')})",
        f"{x}.unbind({dim})[{choose(0, -1)}]",
        f"{x}.{choose('split', 'tensor_split')}({choose(1, 2, 3)}, {dim})[{choose(0, 1, -1)}]",
        f"torch.{choose('atleast_1d', 'atleast_2d', 'atleast_3d', 'as_tensor', 'asarray')}({x})",
        lambda: f"torch.broadcast_tensors({x}, {builder.partner(subject)})[{choose(0, 1)}]",
        lambda: f"{x}.{choose('view_as', 'reshape_as', 'expand_as', 'type_as')}({same()})",
        f"{x}.sum_to_size({[choose(size, 1) if isinstance(size, int) else 1 for size in shape]})",
        f"torch.einsum({choose('...ij->...ji', '...ii->...i', '...->...', 'i...->...i')!r}, {x})",
        f"F.{choose('dropout', 'dropout2d', 'alpha_dropout')}({x}, {choose('0.0, True', '0.5, False')})",
        f"F.pad({x}, (0, 0))",
        f"torch.{choose('cat', 'stack', 'hstack', 'vstack', 'dstack')}([{x}])",
        f"{x}.clone(memory_format=torch.{choose('contiguous_format', 'channels_last')})",
        f"{x}.to(memory_format=torch.{choose('contiguous_format', 'channels_last')})",
        f"torch.empty_like({x}).copy_({x})",
        f"{x}.new_{choose('zeros', 'ones')}({x}.shape)",
        f"torch.full_like({x}, {choose(2, -1)})",
        f"{x}.rot90({rng.randint(-1, 4)}, [{dim}, {other_dim}])",
        f"{x}.tile({choose((1,), (2,), (1, 2))})",
        f"{x}.narrow_copy({dim}, 0, 1)",
        f"{x}.clone().as_strided({choose('(2, 2), (1, 2)', '(3,), (2,), 1', '(2, 3), (0, 1)')})",
        f"{x}.long().view({choose(*(name for name in OTHERS if name != 'b8'))})",  # a bool is 0 or 1
        f"({x} > 0).to(u8).view(b8)",
        f"torch.view_as_real(torch.view_as_complex({x}.unflatten(-1, (-1, 2))))",
        f"{x}.diag_embed({rng.randint(-1, 1)})",
        f"F.interpolate({x}, scale_factor=1.0)",
        f"F.interpolate({x}, scale_factor=1.125, mode={choose('linear', 'bilinear', 'bicubic')!r})",
        f"F.channel_shuffle({x}, 2)",
    )


def function(builder, subject):
    x, _, _, dim, _ = subject
    choose, partner = builder.choose, partial(builder.partner, subject)

    def scalar():
        return builder.leaf([], choose("f32", "i64", "b8"))

    return choose(
        f"torch.{choose(*_FUNCTIONS)}({x})",
        f"F.{choose(*_ACTIVATIONS)}({x})",
        lambda: f"torch.{choose(*_BINARY)}({x}, {partner()})",
        lambda: f"torch.{choose(*_BINARY)}({partner()}, {x})",
        lambda: f"{x} {choose('+', '*', '<')} {scalar()}",
        lambda: f"torch.where({x} > 0, {choose(scalar, 1, 2.5)}, {choose(scalar, 0, x)})",
        lambda: f"{x}.clamp({partner()}, {choose(partner, None)})",
        lambda: f"torch.addcdiv({x}, {partner()}, {partner()}.abs() + 1)",
        lambda: f"torch.xlogy({x}, {partner()}.abs() + 1)",
        lambda: f"torch.atan2({x}, {partner()}.abs() + 1)",
        lambda: f"({x}.abs() + 0.5) ** {partner()}.clamp(-2, 2)",
        lambda: f"torch.{choose('remainder', 'fmod', 'floor_divide')}({x}, {partner()}.abs().long() + 1)",
        f"{choose(2, 0.5)} ** {x}",
        f"({x} / ({x} > 0)).nan_to_num(1, 2, 3)",
        f"({x} / ({x} > 0)).{choose('isinf', 'isfinite', 'isnan', 'tanh', 'sigmoid')}()",
        f"{x}.masked_fill({x} > 0, {choose('-inf', 'inf')}).{choose('exp().clamp(max=9)', 'atan()')}",
        f"{x}.round(decimals={choose(0, 1, -1)})",
        f"F.glu({x}, {dim})",
        f"F.gelu({x}, approximate='tanh')",
        lambda: f"F.prelu({x}, {builder.leaf([1], subject.dtype)})",
        lambda: f"F.{choose(*_LOSSES)}({x}, {builder.partner(subject, True)}, reduction='none')",
        lambda: f"torch.polar({x}.abs(), {partner()}).{choose('real', 'imag', 'conj().imag')}",
        lambda: f"(torch.complex({x}, {partner()}) * {choose('1j', '(2-1j)')}).{choose('real', 'abs()')}",
        f"{x} + torch.linspace(0, 1, {x}.shape[-1], device={x}.device)",
        f"{x} * torch.eye({x}.shape[-2], {x}.shape[-1], device={x}.device)",
        f"{x} + {x}.new_tensor({choose(2, [1.5], [[3]])})",
        f"{x} * ({x}.shape[{dim}] * {x}.shape[0] * {choose(2654435761, -(10**12))} / 1e13)",
        f"{x} + int((12 - {x}.shape[{dim}]) / {choose(4, -2)})",
        f"{x} * {x}.{choose('numel()', 'dim()', 'shape[0] ** -0.5', 'shape[-1] // 2')}",
    )


def mutation(builder, subject):
    """Each line names the tensor that it writes first. None resizes its `out=`, which is deprecated."""
    x, example, shape, dim, _ = subject
    assert not overlaps(example)
    choose, indices = builder.choose, partial(builder.indices, subject)
    first_start = int(builder.program.grad)  # eager's `_foreach_` gradient can be wrong where views overlap

    def same():
        return f"{builder.partner(subject, same_shape=True)}.clone()"

    def partner():
        return f"{builder.partner(subject)}.clone()"

    def reshaped():
        assert x.startswith("v") and example._base is None
        return f"{x}.{choose(f'unsqueeze_({dim})', 'squeeze_()', f'transpose_({dim}, -1)', 'detach_()')}"

    return choose(
        lambda: f"torch.{choose('add', 'mul', 'maximum')}(out={x}, input={same()}, other={same()})",
        lambda: f"torch.{choose('neg', 'abs', 'tanh')}(out={x}, input={choose(x, same)})",
        lambda: f"torch.cumsum(out={x}, input={same()}, dim={dim})",
        lambda: f"torch.where(out={x}, condition={same()} > 0, input={x}, other={same()})",
        lambda: f"torch.sum(out={x}.select({dim}, 0), input={same()}, dim={dim})",
        lambda: f"torch._foreach_{choose('add_', 'mul_', 'copy_')}([{x}], [{same()}])",
        f"torch._foreach_{choose('add_', 'mul_')}([{x}[:1], {x}[{choose(first_start, 1)}:]], 2)",
        f"F.{choose(*_IN_PLACE_ACTIVATIONS)}({x}, inplace=True)",
        f"{x}.{choose('data', 'detach()')}.{choose('add_(1)', 'mul_(2)', 'zero_()')}",
        f"{x}.{choose('sigmoid_', 'square_', 'sign_', 'floor_', 'logical_not_', 'triu_', 'bitwise_not_')}()",
        lambda: f"{x}.{choose('gt_', 'eq_', 'logical_or_', 'bitwise_xor_', 'clamp_max_')}({partner()})",
        lambda: f"{x}.{choose('addcmul_', 'lerp_')}({partner()}, {partner()})",
        f"{x}.{choose('div_', 'remainder_', 'floor_divide_', 'pow_')}(2)",
        f"{x}.fill_diagonal_(3)",
        f"{x}.fill_({x}.amax())",
        lambda: f"{x}.masked_scatter_({partner()} > 0, {same()})",
        lambda: f"{x}[{x} > 0] {choose('=', '+=')} {same()}[{x} > 0]",
        lambda: f"{x}[{indices(0, [3], True)}] += 1",
        lambda: f"{x}[..., {builder.permutation(subject._replace(dim=-1))}] = {same()}",
        lambda: f"{x}[[0, -1]] = {x}[[-1, 0]]",
        lambda: f"{x}.index_put_(({indices(0, shape[:1])},), {same()}, accumulate=True)",
        lambda: f"{x}.scatter_({dim}, {indices(dim, shape)}, 2)",
        lambda: f"{x}.scatter_reduce_({dim}, {indices(dim, shape)}, {same()}, {choose('amax', 'sum')!r})",
        lambda: f"{x}.addmm_({same()}, {builder.leaf(shape[-1:] * 2, subject.dtype)}, beta={choose(0, 2)})",
        f"{x}.{choose('split', 'chunk')}(2, {dim})[{choose(0, -1)}].add_(1)",
        f"{x}.unbind({dim})[0].mul_(2)",
        f"{x}.{choose('reshape(-1)', 'contiguous()', 'mT.flatten()', 'float()', 'long()')}.add_(1)",
        f"{x}.diagonal(0, {dim}, -1).neg_()",
        reshaped,
    )


def statistic(builder, subject):
    x, example, _, dim, _ = subject
    rng, choose = builder.rng, builder.choose
    dims, keep = rng.sample(range(example.dim()), rng.randint(1, example.dim())), choose(True, False)
    return choose(
        f"torch.{choose('var_mean', 'std_mean')}({x}, {dims}, correction=0, keepdim={keep})[{choose(0, 1)}]",
        f"torch.aminmax({x}, dim={dim}, keepdim={keep})[{choose(0, 1)}]",
        f"torch.linalg.vector_norm({x}, {choose(0, 1, 2, 3, 'inf', '-inf')}, {dims}, {keep})",
        f"({x} / ({x} > 0) * ({x} > 0)).{choose('nansum', 'nanmean')}({dims}, {keep})",
        # Eager PyTorch's median along an expanded axis is wrong on the CPU.
        f"{x}.clone().{choose('median', 'nanmedian', 'mode', 'cummin')}({dim})[0]",
        f"{x}.kthvalue({choose(1, 2)}, {dim}, {keep})[0]",
        f"{x}.quantile({choose(0.5, 0.3)}, {dim}, {keep})",
        f"{x}.count_nonzero({dims})",
        f"{x}.{choose('sum', 'cumsum', 'prod')}({dim}, dtype={choose('f32', 'i32', 'i64')})",
        f"{x}.tanh().cumprod({dim})",
        f"{x}.diff({choose(1, 2)}, {dim})",
        f"torch.{choose('trapezoid', 'cumulative_trapezoid')}({x}, dim={dim})",
        f"{x}.{choose('trace', 'median', 'norm', 'all', 'msort')}()",
        f"{x}.renorm(2, {dim}, 1.5)",
        f"F.softmin({x}, {dim})",
        lambda: f"F.cosine_similarity({x}, {builder.partner(subject, same_shape=True)} + 3, {dim})",
        # The offsets keep results away from zero, which a rounding error would miss.
        f"torch.fft.{choose('fft', 'rfft', 'ifft')}({x}, dim={dim}).{choose('real', 'imag')} + 0.37",
        f"torch.fft.irfft(torch.fft.rfft({x}, dim={dim}) * 1j, dim={dim}) + 0.37",
        f"torch.fft.fftshift({x}, {dims})",
    )


def layer(builder, subject):
    x, example, shape, dim, dtype = subject
    same = partial(builder.partner, subject, same_shape=True)
    choose, size = builder.choose, builder.rng.randint(1, 9)

    def weight(*own):
        return builder.leaf(own, dtype)

    definite = f"({x} @ {x}.mT / {x}.shape[-1] + torch.eye({x}.shape[-2], device={x}.device))"
    solvers = "inv", "cholesky", "det", "eigvalsh", "svdvals"
    return choose(
        lambda: f"torch.einsum('...i,...i->...', {x}, {same()})",
        lambda: f"torch.einsum('i...,ij->...j', {x}, {weight(shape[0], size)})",
        lambda: f"torch.baddbmm({weight(size)}, {x}, {weight(shape[0], shape[-1], size)}, beta=0.5)",
        lambda: f"torch.{choose('outer', 'kron', 'inner')}({x}, {choose(lambda: weight(size), same)})",
        lambda: f"F.bilinear({x}, {same()}, {weight(2, shape[-1], shape[-1])})",
        lambda: f"torch.cdist({x}, {weight(size, shape[-1])}, {choose(1, 2)})",
        lambda: f"torch.linalg.cross({x}, {same()}, dim={dim})",
        f"torch.linalg.{choose(*solvers)}({definite})",
        f"torch.linalg.solve({definite}, {x})",
        f"torch.linalg.solve_triangular({definite}, {x}, upper={choose(True, False)})",
        f"F.unfold({x}, {choose(1, 2, (1, 3))}, padding={choose(0, 1)}, stride={choose(1, 2)})",
        f"F.fold(F.unfold({x}, 2, padding=1), {x}.shape[-2:], 2, padding=1)",
        lambda: (
            f"F.grid_sample({x}, {weight(shape[0], size, 2, 2)}, align_corners={choose(True, False)}, "
            f"padding_mode={choose('zeros', 'border', 'reflection')!r})"
        ),
        f"F.instance_norm({x}, eps=0.01)",
        f"F.local_response_norm({x}, {choose(2, 3)})",
        f"F.lp_pool{example.dim() - 2}d({x}, 2, 2)",
        f"F.max_unpool2d(*F.max_pool2d({x}, 2, return_indices=True), 2)",
        f"F.interpolate({x}, size={choose(3, 7)}, mode={choose('area', 'nearest-exact')!r})",
        f"F.interpolate({x}, {choose(3, 7)}, mode='bilinear', {choose('antialias', 'align_corners')}=True)",
        lambda: f"F.conv2d(F.interpolate({x}, scale_factor=2), {weight(size, shape[1], 3, 3)}, padding=1)",
        lambda: f"F.conv1d({x}, {weight(size, shape[-2], choose(2, 3))}, padding='same')",
        lambda: (
            f"F.embedding_bag({builder.indices(subject, 0, [2, size])}, {x}, "
            f"mode={choose('sum', 'mean', 'max')!r})"
        ),
        f"F.scaled_dot_product_attention({x}, {x}[:, :1], {x}[:, -1:], enable_gqa=True)",
    )


def control(builder, subject):
    """Sizes, numbers and branches that follow from the data, and transforms of a function."""
    x, _, shape, dim, _ = subject
    choose, same = builder.choose, partial(builder.partner, subject, same_shape=True)
    body = f"lambda y: {choose('y * 2 + 1', 'y.cumsum(-1)', 'y.flip(0).tanh()', 'y - y.amax()')}"
    return choose(
        f"{x}[{x} > 0]",
        f"{x}[{x}.flatten(1).sum(1) > 0].{choose('sum(0)', 'mul(2)')}",
        lambda: f"{x}.masked_select({builder.partner(subject)} > 0).cumsum(0)",
        f"({x} > 0).nonzero(){choose('', '.sum(0)', '[:, -1]')}",
        f"torch.where({x} > 0)[{choose(0, -1)}]",
        f"{x}.long().{choose('unique', 'unique_consecutive')}(return_{choose('counts', 'inverse')}=True)[1]",
        f"{x}.long().abs().flatten().bincount(minlength={choose(0, 5)})",
        lambda: f"{x}.repeat_interleave({builder.leaf([shape[dim]], 'i64', span=(0, 3))}, {dim})",
        f"{x} * ({x} > 0).sum().item()",
        f"{x} + {x}.amax().item()",
        lambda: (
            f"torch.searchsorted({x}.sort()[0].contiguous(), {same()} + 0.25, right={choose(True, False)})"
        ),
        lambda: f"torch.isin({x}.long(), {builder.leaf([3], 'i64', span=(-2, 3))})",
        lambda: f"{x}.take({builder.indices(subject, dim, [2, 3], True)})",
        f"{x}.take_along_dim({x}.argsort(dim={dim}, stable=True), {dim})",
        lambda: f"{x}.masked_scatter({same()} > 0, {same()})",
        f"torch.cond({x}.sum() > 0, {body}, lambda y: y.neg(), ({x}.contiguous(),))",
        f"torch.vmap({body}, {dim})({x})",
        f"torch.func.grad(lambda y: y.sin().sum())({x})",
        f"torch.no_grad()({body})({x})",
        f"checkpoint({body}, {x}, use_reentrant=False)",
    )


FAMILIES = [alias, function, mutation, statistic, layer, control]
