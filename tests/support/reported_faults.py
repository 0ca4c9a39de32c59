"""Cases modelled on faults reported against other GPU back ends. Each stands for a kind of fault."""

import torch
import torch.nn.functional as F
from torch import nn

from support.case import Case, case

# Clones, aliasing and mutation


@case
def clone_of_updated_input_is_independent() -> Case:
    """A returned clone of an input that was just written to shares no memory with that input."""

    class M(nn.Module):
        def forward(self, x, row):
            x[1] = row
            return x.clone()

    return Case(M(), calls=[(torch.randn(3, 4), torch.randn(4)) for _ in range(2)])


@case
def clone_outlives_its_source() -> Case:
    """An early value kept only through a clone survives later temporaries of the same size."""

    class M(nn.Module):
        def forward(self, x, y):
            kept = (x * y).clone()
            t = x
            for step in range(4):
                t = torch.sin(t + y) * (step + 2)
            return t, kept, y.clone(), kept + t

    return Case(M(), calls=[(torch.randn(4, 8), torch.randn(4, 8)) for _ in range(2)])


@case
def two_clones_of_one_value() -> Case:
    """A value and two clones of it come back as three tensors with separate memory."""

    class M(nn.Module):
        def forward(self, x):
            h = x.cos()
            return h.clone(), h, h.clone()

    return Case(M(), calls=[(torch.randn(2, 5),) for _ in range(2)])


@case
def inplace_op_with_unused_result() -> Case:
    """In-place writes to a clone count though nothing reads their results; the input is intact."""

    class M(nn.Module):
        def forward(self, x):
            work = x.clone()
            work.masked_fill_(x < 0, 7.0)
            work[:, 2].zero_()
            return work + x

    return Case(M(), calls=[(torch.randn(4, 5),) for _ in range(2)])


# Constants, weights and graph boundaries


@case
def constants_shared_across_partitions() -> Case:
    """A parameter, a buffer and a plain tensor are usable before, in and after a fallback op."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 4))
            self.register_buffer("system", torch.eye(4) * 3 + torch.rand(4, 4), persistent=False)
            self.shift = torch.randn(4)

        def forward(self, x):
            h = x @ self.weight + self.system + self.shift
            h = torch.linalg.solve_ex(self.system, h)[0]  # not expected to have a GPU kernel
            return (h @ self.weight) * self.system - self.shift

    return Case(M(), calls=[(torch.randn(4, 4),) for _ in range(2)], rtol=1e-4, atol=1e-4, uses_cpu=True)


@case
def tied_embedding_and_head() -> Case:
    """One weight serves both as a lookup table and as a matrix, however each use packs it."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(13, 6)
            self.head = nn.Linear(6, 13, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids):
            return self.head(torch.tanh(self.table(ids)))

    return Case(M(), calls=[(torch.randint(0, 13, (2, 5)),) for _ in range(2)])


@case
def constant_in_the_activation_slot() -> Case:
    """Linear, conv and embedding work when the data is constant and the weight is an input."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries = nn.Parameter(torch.randn(3, 5))
            self.register_buffer("image", torch.randn(1, 2, 6, 6))
            self.register_buffer("ids", torch.tensor([6, 0, 3]))

        def forward(self, matrix, kernel):
            return (
                F.linear(self.queries, matrix),
                F.conv2d(self.image, kernel),
                F.embedding(self.ids, matrix),
            )

    return Case(M(), calls=[(torch.randn(7, 5), torch.randn(3, 2, 3, 3)) for _ in range(2)])


@case
def unused_inputs_keep_their_slots() -> Case:
    """Inputs that are never read, or read only for their shape, do not shift the others."""

    class M(nn.Module):
        def forward(self, ignored, a, shape_only, b):
            return a - 2 * b + torch.ones_like(shape_only)

    return Case(M(), calls=[tuple(torch.randn(3, 4) for _ in range(4)) for _ in range(2)])


@case
def same_tensor_returned_twice() -> Case:
    """A value listed twice among the outputs fills both slots, in order."""

    class M(nn.Module):
        def forward(self, x):
            total = x.sum(0)
            return total, x.exp(), total, x.neg()

    return Case(M(), calls=[(torch.randn(3, 4),) for _ in range(2)])


@case
def outputs_that_no_op_produces() -> Case:
    """An input and a buffer returned untouched arrive beside a computed output."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("anchors", torch.randn(5))

        def forward(self, x, passed_on):
            return passed_on, x.relu(), self.anchors

    return Case(M(), calls=[(torch.randn(5), torch.randn(5)) for _ in range(2)])


# State and dynamic shapes


@case
def kv_cache_with_nonzero_start() -> Case:
    """A cache starts from its real contents and keeps every write, including an overwrite."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.randn(2, 6, 4), persistent=False)

        def forward(self, key, slot):
            self.keys.index_copy_(1, slot, key)
            return key @ self.keys.transpose(1, 2)

    return Case(M(), calls=[(torch.randn(2, 1, 4), torch.tensor([p])) for p in (0, 5, 2, 0)])


@case
def dynamic_length_below_the_bound() -> Case:
    """Lookups and the reductions after them follow the real length as it shrinks and grows."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 6)
            self.register_buffer("columns", torch.tensor([5, 0, 2]))

        def forward(self, ids):
            h = self.table(ids).index_select(2, self.columns)
            return h.softmax(1), h.mean(1), h.sum(1) / ids.shape[1]

    return Case(
        M(),
        calls=[(torch.randint(0, 20, (2, n)),) for n in (16, 3, 32, 2, 9)],
        dynamic_shapes={"ids": {1: torch.export.Dim("length", min=2, max=32)}},
    )


# Layouts, ranks and sizes


@case
def input_layout_differs_from_example() -> Case:
    """Channels-last, transposed and stepped inputs give the same answer as contiguous ones."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return self.conv(x) + x

    return Case(
        M(),
        calls=[
            (torch.randn(2, 3, 4, 5),),
            (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),),
            (torch.randn(2, 3, 5, 4).transpose(2, 3),),
            (torch.randn(2, 3, 4, 10)[..., ::2],),
        ],
    )


@case
def expanded_inputs_to_matmul() -> Case:
    """Matrices with a zero stride, passed in or made inside, multiply correctly in every row."""

    class M(nn.Module):
        def forward(self, a, b, column):
            return a @ b, column.expand(-1, 7) @ b

    return Case(
        M(),
        calls=[(torch.randn(1, 7).expand(35, 7), torch.randn(7, 9), torch.randn(35, 1)) for _ in range(2)],
    )


@case
def arithmetic_on_zero_dim_tensors() -> Case:
    """Binary ops whose operands and result all have rank 0 run and stay rank 0."""

    class M(nn.Module):
        def forward(self, x, gain):
            spread = (x.amax() - x.amin()) * gain
            return spread, spread > gain, x / spread

    return Case(M(), calls=[(torch.randn(3, 7), torch.tensor(g)) for g in (0.5, -2.0)])


@case
def zero_size_tensors() -> Case:
    """Empty tensors can be inputs, operands and outputs; sums over nothing are zero."""

    class M(nn.Module):
        def forward(self, past, x):
            return torch.cat([past, x]), past * 2, past.sum(0) + x, past.t() @ past

    return Case(M(), calls=[(torch.empty(0, 3), torch.randn(2, 3)) for _ in range(2)])


@case
def rank_six_permute_and_broadcast() -> Case:
    """Permute, broadcast and reduce work on six axes that cannot be merged into fewer."""

    class M(nn.Module):
        def forward(self, x, bias):
            h = x.view(2, 3, 2, 5, 3, 4).permute(5, 3, 1, 4, 2, 0) + bias
            return h, h.sum((1, 4))

    return Case(M(), calls=[(torch.randn(2, 6, 15, 4), torch.randn(4, 1, 3, 1, 2, 1)) for _ in range(2)])


@case
def more_elements_than_one_dispatch_row() -> Case:
    """A 67 MB result, more than 65535 groups of 256 elements, is written to its last element."""

    class M(nn.Module):
        def forward(self, column, row):
            return column + row

    return Case(M(), calls=[(torch.randn(4101, 1), torch.randn(1, 4099))])


# Integers, booleans and promotion


@case
def int64_beyond_32_bits() -> Case:
    """Integers too wide for float32 or int32 stay exact, even when only a result is that wide."""

    class M(nn.Module):
        def forward(self, n):
            return n.abs(), n * 3 + 1, n > 2**31, n.sum()

    small = torch.tensor([1, -2, 3, -4, 5])
    wide_results = torch.tensor([2**31 - 1, -(2**24) - 5, 2**30 + 1, 2**31 - 3, 9])
    wide_inputs = torch.tensor([2**31 + 5, -(2**40) - 3, 2**32, 2**55 + 1, -1])
    return Case(M(), calls=[(small,), (wide_results,), (wide_inputs,)])


@case
def mixed_dtype_promotion() -> Case:
    """Integer, boolean, half and float operands are converted to the type eager mode picks."""

    class M(nn.Module):
        def forward(self, x, n, half):
            return x + n, n / 2, n * 0.25, n < x, (x > 0) + n, half * x, half * x.amax()

    def args():
        n = torch.randint(-3, 4, (3, 5), dtype=torch.int32)
        return torch.randn(3, 5), n, torch.randn(3, 5).half()

    return Case(M(), calls=[args(), args()])


@case
def integer_division_of_negatives() -> Case:
    """Floor and truncating division and both remainders are right for every pair of signs."""

    class M(nn.Module):
        def forward(self, a, b):
            return a // b, torch.div(a, b, rounding_mode="trunc"), a % b, torch.fmod(a, b)

    a = torch.arange(-11, 12, dtype=torch.int32)[:, None]
    b = torch.tensor([-7, -3, -1, 2, 3, 5], dtype=torch.int32)
    return Case(M(), calls=[(a, b), (a * 13, -b)])


@case
def negative_indices_wrap() -> Case:
    """Negative values in index tensors, selects and slices count from the end."""

    class M(nn.Module):
        def forward(self, x, index):
            return x[index], x[:, index], x[index, index], x[-2] + x[-4:-1:2].sum(0)

    return Case(
        M(),
        calls=[
            (torch.randn(5, 7), torch.tensor([0, 4, 2])),
            (torch.randn(5, 7), torch.tensor([-1, -5, 3])),
        ],
    )


# Floating-point range


@case
def fp16_layer_norm_large_activations() -> Case:
    """Layer norm on half inputs whose squares exceed 65504 does not collapse to zero or NaN."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(96)

        def forward(self, x):
            return self.norm(x)

    calls = [((torch.randn(3, 96) * scale).half(),) for scale in (400.0, 9000.0)]
    return Case(M().half(), calls=calls, rtol=5e-3, atol=5e-3)


@case
def activations_on_large_inputs() -> Case:
    """Tanh, both GELUs and the sigmoid family saturate instead of giving NaN."""

    class M(nn.Module):
        def forward(self, x):
            return (
                x.tanh(),
                F.gelu(x),
                F.gelu(x, approximate="tanh"),
                x.sigmoid(),
                F.silu(x),
                F.softplus(x),
                F.mish(x),
            )

    sizes = torch.tensor([0.5, 9.0, 11.0, 14.0, 45.0, 90.0, 200.0, 1e4, 1e10])
    return Case(M(), calls=[(sizes,), (-sizes,)])


@case
def log_softmax_short_rows_extreme_logits() -> Case:
    """Softmax and log-softmax handle short rows with huge, very negative and -inf logits."""

    class M(nn.Module):
        def forward(self, x):
            return x.softmax(-1), x.log_softmax(-1)

    hidden = float("-inf")
    logits = torch.tensor(
        [
            [300.0, 299.0, 0.0, -50.0, 120.0],
            [-900.0, -901.0, -903.0, -900.5, -990.0],
            [hidden, hidden, 1.0, hidden, 2.0],
        ]
    )
    return Case(M(), calls=[(logits,), (logits.flip(1),)], rtol=1e-4, atol=1e-4)


@case
def attention_with_fully_masked_rows() -> Case:
    """A query that may attend to no key gives zeros, not NaN and not an average."""

    class M(nn.Module):
        def forward(self, q, k, v, visible):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

    def args(padding):
        visible = torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()
        visible[1, :, :, :padding] = False
        return (*(torch.randn(2, 3, 5, 8) for _ in range(3)), visible)

    return Case(M(), calls=[args(0), args(2), args(5)])


@case
def infinite_scalars_in_the_graph() -> Case:
    """Infinities written as Python scalars survive compiling, saving and loading."""

    class M(nn.Module):
        def forward(self, x):
            inf = float("inf")
            hidden = x.masked_fill(x < 0, -inf)
            return hidden, hidden.exp(), x.clamp(0.0, inf), torch.full_like(x, inf).minimum(x)

    return Case(M(), calls=[(torch.randn(3, 5),) for _ in range(2)])


# Convolution and pooling


@case
def grouped_conv_odd_channels() -> Case:
    """Groups of three inputs and five outputs do not mix, in a batch of more than one."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(9, 15, (3, 2), padding=(1, 0), groups=3)

        def forward(self, x):
            return self.conv(x)

    return Case(M(), calls=[(torch.randn(3, 9, 5, 7),) for _ in range(2)])


@case
def transposed_conv1d_with_padding() -> Case:
    """A 1-D transposed conv honours padding, output padding, dilation and groups."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.square = nn.ConvTranspose1d(4, 4, 5, padding=2)
            self.up = nn.ConvTranspose1d(4, 6, 3, 3, 2, output_padding=1, groups=2, dilation=2)

        def forward(self, x):
            return self.square(x), self.up(x)

    return Case(M(), calls=[(torch.randn(2, 4, 7),) for _ in range(2)])


@case
def pooling_with_ceil_mode() -> Case:
    """Overhanging windows use the right divisor, and one that starts in padding is dropped."""

    class M(nn.Module):
        def forward(self, x):
            return (
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
                F.avg_pool2d(x, 2, 2, 1, ceil_mode=True),
                F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
                F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            )

    # All values are negative, so padding read as zero would win the maximum.
    return Case(M(), calls=[(-1 - torch.rand(2, 3, 6, 7),) for _ in range(2)])
