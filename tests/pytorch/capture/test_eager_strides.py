"""A copy stays a copy and a view a view, where PyTorch's tracing has other strides than eager does."""

import itertools
import mmap
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.oracle import assert_same, through_the_cpu
from support.routes import agrees, by_dynamo, by_export, on_vk
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import pumice
from pumice.pytorch.translate.real_strides import WRONG_FAKE_STRIDES, real_results


def laid_out(x, order):
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])


def written_after(result):
    flat = result.reshape(-1)
    result[0].fill_(7)
    return flat * 1


by_each_route = pytest.mark.parametrize(
    ("route", "dynamic"), [(by_export, False), (by_export, True), (by_dynamo, False), (by_dynamo, True)]
)


@by_each_route
@pytest.mark.parametrize("copy", [lambda x: x.contiguous(), lambda x: x.reshape(-1)])
def test_a_copy_of_a_written_input_with_gaps(route, dynamic, copy):
    def model(x):
        x[x > 0] = 2
        copied = copy(x)
        x.abs_()
        return copied

    agrees(route, dynamic, model, lambda: (torch.arange(40.0).view(5, 8) - 19)[:, :4])


@by_each_route
@pytest.mark.parametrize(
    ("function", "shape", "order"),
    [
        (lambda x: F.batch_norm(x, None, None, training=True), (5, 4, 3), (2, 1, 0)),
        (lambda x: F.batch_norm(x, x.new_zeros(4), x.new_ones(4)).copysign(x), (5, 4, 3), (0, 2, 1)),
        (lambda x: x // x[0], (5, 4), (1, 0)),
        (lambda x: 0.5**x, (5, 4), (1, 0)),
        (lambda x: x.repeat(2, 1)[::2].T.index_fill(0, torch.zeros(1).long(), 2), (5, 4), (0, 1)),
        (lambda x: x.contiguous().logaddexp(x) + x.contiguous().ldexp(x), (5, 4), (1, 0)),
        (lambda x: x.contiguous().logical_xor(x > 0).float(), (5, 4), (1, 0)),
        (lambda x: x.div(x[0], rounding_mode="floor"), (5, 4), (1, 0)),
        (lambda x: F.interpolate(x, scale_factor=2.0), (5, 4, 3), (2, 1, 0)),
        (lambda x: F.pad(x, (1,) * 6, "replicate"), (3, 4, 2, 2, 2), (0, 2, 3, 4, 1)),
        (lambda x: F.channel_shuffle(x, 2), (3, 4, 2, 2), (0, 2, 3, 1)),
    ],
)
@pytest.mark.slow
def test_a_write_after_an_operator_whose_fake_strides_are_wrong(route, dynamic, function, shape, order):
    x = torch.randn(shape)
    agrees(route, dynamic, lambda x: written_after(function(x)), lambda: laid_out(x.clone(), order))


@pytest.mark.parametrize("route", [by_export, by_dynamo, on_vk])
def test_a_write_after_indexing_by_a_transposed_tensor(route):
    def model(places):
        x = torch.arange(48.0, device=places.device).view(2, 3, 8)
        x[:, ::2][0].neg_()  # views must stay views
        return written_after(x[:, places])

    agrees(route, False, model, lambda: (torch.arange(12).view(6, 2) % 3).T)


@pytest.mark.parametrize("route", [by_export, by_dynamo])
@pytest.mark.filterwarnings("ignore:Pumice runs")
@pytest.mark.slow
def test_a_write_after_a_fourier_transform(route):
    def model(x):
        return written_after(torch.fft.rfft(x, dim=0).real * 2)

    x = torch.randn(6, 4, 3)
    agrees(route, False, model, x.clone)


def test_asking_a_random_kernel_draws_nothing():
    before, x = torch.get_rng_state(), torch.ones(3, 2)
    assert real_results("normal", lambda given: torch.normal(*given), (x, x.T.contiguous().T)).shape == (3, 2)
    assert torch.equal(torch.get_rng_state(), before)


def copy_of_a_written_input(x):
    x[x > 0] = 2
    copied = x.contiguous()
    x.abs_()
    return copied


def write_through_an_idle_dropout(x):
    F.dropout(x, training=False)[0].add_(1)
    return x * 2


def transposed():
    return (torch.arange(20.0).view(4, 5) + 1).T


class InRegions(torch.nn.Module):
    def __init__(self, function, regions):
        super().__init__()
        self.function, self.regions = function, regions

    def forward(self, x):
        with ExitStack() as stack:
            for region in self.regions:
                stack.enter_context(region())
            return self.function(x)


def autocast():
    return torch.autocast("cpu")


def by_own_export(model, x, dynamic):
    with torch.enable_grad():
        return pumice.compile(torch.export.export(model, (x,)))


@pytest.mark.parametrize(
    ("route", "regions"),
    [(by_export, [autocast]), (by_export, [torch.enable_grad, autocast]), (by_own_export, [torch.no_grad])],
)
@pytest.mark.parametrize(
    ("function", "make"),
    [
        (lambda x: written_after(x // x[0]), transposed),
        (copy_of_a_written_input, lambda: (torch.arange(40.0).view(5, 8) - 19)[:, :4]),
        (write_through_an_idle_dropout, transposed),
    ],
)
def test_a_write_within_a_region(route, regions, function, make):
    agrees(route, False, InRegions(function, regions), make)


@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_a_write_within_a_branch(route):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: written_after(x // x[0]), lambda x: x.flatten() * 2, (x,))

    x = transposed()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Pumice runs")
        assert_same(route(model, x, False)(x), written_after(x // x[0]))


def test_a_write_within_a_checkpoint():
    def model(x):
        return checkpoint(lambda x: written_after(x // x[0]), x, use_reentrant=False)

    agrees(by_dynamo, False, model, transposed)


@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_a_kernel_that_refuses_indices_of_one(route):
    def model(x):
        return written_after(F.max_unpool2d(x[..., :1, :1], x.new_zeros(2, 3, 1, 1, dtype=torch.int64), 1))

    agrees(route, False, model, lambda: laid_out(torch.arange(24.0).view(2, 3, 2, 2), (0, 2, 3, 1)))


@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_a_kernel_that_needs_autocast_for_its_types(route):
    def loss(x):
        return written_after(F.binary_cross_entropy(x.bfloat16(), x.contiguous(), reduction="none"))

    agrees(route, False, InRegions(loss, [autocast]), lambda: transposed() / 32)


def test_sizes_that_depend_on_the_data_are_left_alone():
    def model(x):
        return x[x[:, 0] > 0].T.div(2).abs_().sum(-1)

    agrees(by_export, False, model, lambda: torch.arange(20.0).view(5, 4) - 6)


@pytest.mark.parametrize(
    "select", [torch.nonzero, lambda x: x.unique(dim=1), lambda x: x.unique_consecutive(dim=1)]
)
def test_writes_to_a_result_that_lies_by_columns_and_has_a_size_from_the_data(select):
    def model(x):
        return written_after(select(x).fill_(1))

    with pytest.warns(match="copies where PyTorch would give a view"):
        agrees(by_export, False, model, lambda: torch.arange(12.0).view(3, 4))


def reversed_axes(x):
    return laid_out(x, list(range(x.dim()))[::-1]) if x.layout is torch.strided else x


def has_wrong_fake_strides(info, sample, order):
    """Without an `order` for the first operand, the others have their axes reversed."""
    others = sample.args, sample.kwargs
    if order is None:
        given = sample.input, *tree_map_only(torch.Tensor, reversed_axes, others)
    else:
        given = laid_out(sample.input, order), *others
    try:
        real = info(given[0], *given[1], **given[2])
        with FakeTensorMode() as mode, enable_python_dispatcher():
            x, args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, given)
            fake = info(x, *args, **kwargs)
    except Exception:  # it cannot be traced, or refuses these strides
        return False
    pairs = [(a, b) for a, b in zip(tree_leaves(real), tree_leaves(fake), strict=False) if torch.is_tensor(a)]
    return any(
        a.shape == b.shape and a.numel() and size > 1 and a.stride(axis) != b.stride(axis)
        for a, b in pairs
        for axis, size in enumerate(a.shape)
    )


@pytest.mark.slow
def test_no_other_operator_has_wrong_fake_strides():
    warnings.simplefilter("ignore")
    found = set()
    for info in (x for x in op_db if torch.float32 in x.supported_dtypes("cpu")):
        # `sample_inputs` would inspect the whole stack for each one.
        samples = [
            x
            for x in itertools.islice(info.sample_inputs_func(info, "cpu", torch.float32, False), 40)
            if torch.is_tensor(x.input) and x.input.layout is torch.strided and x.input.squeeze().dim() > 1
        ]
        for sample in samples[:2] + samples[2:][-2:]:
            axes = list(range(sample.input.dim()))
            orders = [axes, axes[::-1], [0, *axes[2:], 1]]
            if any(torch.is_tensor(x) and x.dim() > 1 for x in tree_leaves((sample.args, sample.kwargs))):
                orders.append(None)
            if any(has_wrong_fake_strides(info, sample, x) for x in orders):
                found.add(info.name.removeprefix("nn.functional.").replace(".", "_"))
    assert found and found - WRONG_FAKE_STRIDES == set()


def through_hidden_aliases(x):
    F.dropout(x, 0.5, False)[::2].add_(2)
    same = F.dropout(x, 0.0, True)
    F.dropout(x.unfold(1, 2, 3), training=False).neg_()
    y = x * 2
    y.unsafe_chunk(2)[0].add_(1)
    later = torch.unsafe_split(y, 3, dim=1)[1]
    y.mul_(3)
    return same * 1, y, later * 1


def foreach_on_what_it_has_written(x):
    a, b = x * 2, x + 1
    torch._foreach_add_([x[:1], x], 2)
    torch._foreach_add_([a, b], [b, a], alpha=2)
    torch._foreach_mul_([a, b, a], [2.0, 3.0, 4.0])
    return a, b


def under_vmap(x):
    return torch.vmap(lambda row: row.mul_(2) - row.amax(), 1)(x)


@pytest.mark.parametrize("route", [by_export, by_dynamo])
@pytest.mark.parametrize("model", [through_hidden_aliases, foreach_on_what_it_has_written, under_vmap])
def test_writes_that_tracing_would_miss(route, model):
    agrees(route, False, model, lambda: torch.arange(24.0).view(4, 6) - 7)


@pytest.mark.parametrize("route", [by_export, by_dynamo])
@pytest.mark.filterwarnings("ignore:Pumice runs")
def test_a_result_from_the_cpu_is_laid_out_like_any_other(route):
    def model(x):
        return through_the_cpu(x).T.contiguous()

    x = torch.randn(3, 4)
    assert_same(result := route(model, x, False)(x), model(x))
    assert result.is_contiguous()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_asking_how_a_lookup_lays_out_its_result_touches_little_memory():
    with FakeTensorMode():
        table, rows = torch.empty(1 << 14, 1 << 14).T, torch.zeros(2, dtype=torch.int64)
    grown = []

    def look_up(given):
        grown.append(resident_bytes() - before)
        return given[0][given[1]]

    before = resident_bytes()
    assert real_results("index", look_up, (table, rows)).shape == (2, 1 << 14)
    assert grown[0] < table.nbytes / 4


@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_a_write_leaves_its_targets_strides_alone(route):
    def model(x):
        summed, added, turned = x * 2, x * 3, x.T * 4
        summed.T.cumsum_(0)
        torch.add(x.T.contiguous().T, 1, out=added)
        torch.neg(x.T.contiguous(), out=turned)
        return summed.view(-1) + added.view(-1), turned.clone().as_strided((2, 2), (1, 2))

    agrees(route, False, model, lambda: torch.arange(24.0).view(4, 6))


@pytest.mark.parametrize("route", [by_export, by_dynamo, on_vk])
@pytest.mark.filterwarnings("ignore:Pumice runs")
@pytest.mark.slow
def test_a_write_after_operators_that_opinfo_seldom_gives_odd_strides(route):
    def model(x):
        labels = x.long() % 2
        results = [
            torch.isin(x, x[0, 0]).float(),
            F.logsigmoid(x),
            F.one_hot(labels, 3),
            F.rrelu(x, training=True),
            F.max_pool1d(x.mT, 2),
            F.cross_entropy(torch.stack([x, -x], 1), labels, reduction="none"),
            F.nll_loss(torch.stack([x, -x], 1), labels, reduction="none"),
        ]
        return list(map(written_after, results))

    agrees(
        route,
        False,
        lambda x: torch.cat(model(x)),
        lambda: laid_out(torch.arange(60.0).view(3, 4, 5), (2, 1, 0)),
    )


def from_the_second_row():
    return torch.arange(36.0).view(9, 4)[1:]


@pytest.mark.parametrize("route", [by_export, by_dynamo])
def test_filling_the_diagonal_of_a_slice(route):
    def model(x):
        x.add_(1).fill_diagonal_(-3, wrap=True)
        y = x * 2
        y[1:, ::2].fill_diagonal_(-5)
        y.view(4, 2, 4)[:2, :, 2:].fill_diagonal_(-7)
        return y

    agrees(route, False, model, from_the_second_row)


def test_an_offset_into_a_changed_slice_is_refused():
    def model(x):
        return x.add_(1).as_strided((2, 2), (1, 2), 5) * 1

    with pytest.raises(Exception, match="gives as_strided an offset"):
        by_dynamo(model, None, False)(from_the_second_row())


@pytest.mark.parametrize("route", [by_export, by_dynamo])
@pytest.mark.parametrize(
    "write", [lambda y, x: y.masked_scatter_(x > 9, x), lambda y, x: y.xlogy_(x), lambda y, _: y.mvlgamma_(1)]
)
@pytest.mark.slow
def test_a_written_tensor_stays_channels_last(route, write):
    def model(x):
        write(y := x.to(memory_format=torch.channels_last), x)
        y.contiguous().add_(1)
        return y

    agrees(route, False, model, lambda: torch.arange(36.0).view(2, 3, 1, 6) / 4 + 3)


@pytest.mark.parametrize("route", [by_export, by_dynamo, on_vk])
def test_a_reduction_computes_in_the_type_of_its_out(route):
    def model(x):
        wide, whole = (
            [x.new_zeros(6, dtype=torch.float32) for _ in range(3)],
            x.new_zeros(6, dtype=torch.int64),
        )
        for function, out in zip((torch.sum, torch.prod, torch.var), wide, strict=True):
            function(x * 999, 0, out=out)  # each overflows in half
        return torch.stack([*wide, torch.sum(input=x * 0.3, dim=0, out=whole)])

    agrees(route, False, model, lambda: torch.arange(24.0).view(4, 6).half() * 2 + 1)


@by_each_route
def test_sizes_after_a_view_in_place(route, dynamic):
    def model(x):
        y = x * 2
        y.unsqueeze_(1)
        half = y.narrow(2, 0, y.shape[2] // 2) * y.dim()
        y.transpose_(2, 3)
        return half, y * y.size(2)

    agrees(route, dynamic, model, lambda: torch.arange(120.0).view(3, 10, 4))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_resized_out_is_followed_unless_it_has_an_alias():
    def model(x, keeps_view=False):
        out = x.new_ones(5)
        tail = out[2:]
        torch.add(x, tail.sum(), out=out)
        return torch.cat([out, tail if keeps_view else x])

    def with_view(x):
        return model(x, keeps_view=True)

    agrees(by_export, False, model, lambda: torch.arange(3.0))
    for route in by_dynamo, on_vk:
        agrees(route, False, with_view, lambda: torch.arange(3.0))
    with pytest.raises(pumice.UnsupportedError, match=r"add resizes its out= from \[5\] to \[3\]"):
        by_export(with_view, torch.arange(3.0), False)


@pytest.mark.filterwarnings("ignore:Pumice runs")
def test_a_list_of_outs_that_are_views():
    def model(x):
        out = x.new_zeros(4)
        torch.split_with_sizes_copy(x, [1, 3], out=[out[:1], out[1:]])
        return out * 2

    agrees(by_export, False, model, lambda: torch.arange(4.0))


@by_each_route
@pytest.mark.parametrize(
    "expanded",
    [
        lambda y: torch.broadcast_tensors(y, y[None])[0],
        lambda y: torch.meshgrid(y[1], indexing="ij")[0],
        lambda y: torch.meshgrid(y[1, :1], y[:, 2], indexing="xy")[1],
    ],
)
def test_a_write_through_an_operator_that_expands_keeps_its_digits(route, dynamic, expanded):
    def model(x):
        y = x * 1e9
        expanded(y).fill_(0.3)
        return y

    agrees(route, dynamic, model, lambda: torch.arange(24.0).view(4, 6))


@by_each_route
def test_as_strided_is_refused_only_where_tracing_has_other_strides(route, dynamic):
    def permuted():
        return (torch.arange(42) * 3 % 5).view(7, 6).t()

    def model(x, prepare=lambda y: y):
        return prepare(F.one_hot(x, 5).clone()).as_strided((30,), (2,), 1)

    agrees(route, dynamic, lambda x: model(x), lambda: permuted().contiguous())
    agrees(route, dynamic, lambda x: model(x, torch.Tensor.contiguous), permuted)
    agrees(route, dynamic, lambda x: (x / 2).as_strided((20,), (2,), 1), permuted)
    agrees(route, dynamic, lambda x: (x * 2).as_strided_((3, 4), (4, 1)) + 1, permuted)
    with pytest.raises(Exception, match="lays out otherwise than eager PyTorch does"):
        route(lambda x: model(x), permuted(), dynamic)(permuted())
