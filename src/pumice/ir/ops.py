"""The primitives. Each says what a value is made of; its operands and type are on the `Value`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pumice.ir.indexing import Index, Shape
from pumice.ir.scalar import Scalar, arity
from pumice.ir.symbolic import Size, symbol
from pumice.ir.types import DType, Number
from pumice.ir.weight import Weight as Weight

T = TypeVar("T")


@dataclass(frozen=True)
class Op:
    pass


@dataclass(frozen=True)
class Input(Op):
    name: str


@dataclass(frozen=True)
class Argument(Op):
    """A scalar of 32 or 64 bits that a launch passes by value. Only "vk" has any, so no file does."""

    first_word: int
    """Its place among the launch's 32-bit words."""

    @staticmethod
    def word(place: int) -> Size:
        """How a kernel's parameters name a word."""
        return symbol(f"word{place}")


@dataclass(frozen=True)
class Constant(Op):
    weight: Weight


@dataclass(frozen=True)
class State(Op):
    """A tensor that lasts from call to call, as it is when the call begins. `weight` is what it starts as."""

    weight: Weight


@dataclass(frozen=True)
class Assign(Op):
    """Among a graph's outputs: the operand becomes the state's contents for the next call."""

    weight: Weight


Persistent = Constant | State | Assign
"""The primitives whose `weight` keeps device memory from call to call."""


@dataclass(frozen=True, eq=False)
class HostStep(Op):
    """What the host does between a graph's GPU parts: a call of PyTorch, or one of `ir/control.py`."""


@dataclass(frozen=True, eq=False)
class HostCall(HostStep):
    """An operator that PyTorch runs on the CPU.

    `arguments` and `keywords` are JSON, and refer by position to the operands, `sizes` and `constants`.
    A result that is no tensor of the IR's has the type `OPAQUE`, and only host calls can read it.
    """

    operator: str
    arguments: list[Any]
    keywords: dict[str, Any]
    sizes: tuple[Size, ...] = ()
    constants: tuple[Weight, ...] = ()
    reason: str = ""
    """Why it is not on the GPU. Empty for glue, such as taking a tuple apart."""


@dataclass(frozen=True)
class Fill(Op):
    """One number everywhere."""

    number: Number = field(compare=False)
    text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Compared by text, so that NaN equals itself and the two zeros differ.
        object.__setattr__(self, "text", repr(self.number))


@dataclass(frozen=True)
class Iota(Op):
    """An integer computed from the element's index and the symbolic sizes."""

    expression: Size


@dataclass(frozen=True)
class Elementwise(Op):
    """A scalar function of each element. Operands broadcast as in NumPy.

    Half floats may be mixed with float32 and are computed in it. A half result is rounded only if it is
    stored; `Cast` always rounds.
    """

    function: Scalar


@dataclass(frozen=True)
class Cast(Op):
    pass


@dataclass(frozen=True)
class View(Op):
    """The element at `axes(shape)` is the operand's at `index`."""

    index: Index


@dataclass(frozen=True)
class Pad(Op):
    """The first operand starts at `before`; around it is the second, a scalar."""

    before: Shape


@dataclass(frozen=True)
class Concat(Op):
    axis: int


@dataclass(frozen=True)
class Gather(Op):
    """Look elements of the first operand up.

    Along each of its axes, the position is that of the result's axis named in `sources`; where that is
    None, it comes from the next operand, which broadcasts to the result. A position out of range is an
    IndexError; with `wraps`, negative ones count from the end.
    """

    sources: tuple[int | None, ...]
    wraps: bool
    is_paged: bool = field(default=False, repr=False)
    """A hint never to store the result, of which readers need little: a paged KV cache. No file has it."""


@dataclass(frozen=True)
class Scatter(Op):
    """The first operand, changed by the second where the third is true; the rest are positions.

    Each update goes where a `Gather` of the same `sources` would read. It is combined with what is there by
    `kind`, or replaces it; of several updates that replace one element, the last wins.
    """

    sources: tuple[int | None, ...]
    wraps: bool
    kind: Scalar | None
    distinct: bool = False
    """No two updates go to one place."""


@dataclass(frozen=True)
class Scan(Op):
    """Each element combined with all before it along `axis`."""

    kind: Scalar
    axis: int


@dataclass(frozen=True)
class Sort(Op):
    """The positions, as int32, that put the first operand in stable order along `axis`. NaN is greatest.

    Lowering sorts in rounds. Each has a second operand, whose runs of `run` positions are in order already,
    and merges `ways` of them at a time.
    """

    axis: int
    descending: bool
    run: int | None = None
    ways: int | None = None


@dataclass(frozen=True)
class Reduce(Op):
    """A reduction over `axes`, which stay in the shape with size one."""

    kind: Scalar
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """How a window slides over the trailing axes. The result's shape says where it stops."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]


@dataclass(frozen=True)
class WindowReduce(Op):
    """Pooling: reduces each window. Taps outside the operand are left out."""

    kind: Scalar
    window: Window


@dataclass(frozen=True)
class Matmul(Op):
    """`[*batch, m, k]` times `[*batch, k, n]` or `[k, n]`, summed in at least float32."""


@dataclass(frozen=True)
class IndexedMatmul(Op):
    """Each vector times the matrix that its position names, as in a mixture of experts.

    The operands are vectors `[rows, slots, k]`, matrices `[count, k, n]` and positions `[rows, slots]`.
    A row's slots may share one vector. A position out of range is an IndexError.
    """

    grouped: bool = False
    """A row's slots share one position, and `count` there gives zeros. Only lowering sets it."""


@dataclass(frozen=True)
class Recurrence(Op):
    """A state that decays and takes in an outer product for each token: linear attention, state spaces.

    The operands are the state `[batch, heads, width, depth]`; query and key `[batch, heads, tokens, depth]`;
    value `[batch, heads, tokens, width]`; the logarithm of the decay, which broadcasts to
    `[batch, heads, tokens, width, depth]`; and for the delta rule `rate`, which broadcasts to the value.
    For each token in turn, in float32:

        state *= exp(log_decay)
        state += outer(rate * (value - state @ key) if delta_rule else value, key)
        output = state @ query

    The result is `[batch, heads, width * (depth + tokens)]`: the last state, and then each output.
    """

    delta_rule: bool


@dataclass(frozen=True)
class Sequential(Op):
    """Steps that depend on each other, for each of a batch of matrices, in float32 or float64.

    Its kernel works in its result's memory, so nothing is fused after it.
    """


PANEL_WIDTH = 32
"""The most columns of a panel. `ir/factorizations.py` builds larger matrices from panels and matmuls."""
MOST_PANEL_ROWS = 1 << 17
MOST_JACOBI_ORDER = 128
"""One workgroup takes each matrix, so beyond these a dispatch could outlast a driver's watchdog."""


@dataclass(frozen=True)
class LuPanel(Sequential):
    """Gaussian elimination of `[batch, m, n]`, with m at least n.

    The result holds L and U as LAPACK packs them, and two more columns: the row that each came from, and for
    each of the first n, the row that it was swapped with.
    """

    pivots: bool


@dataclass(frozen=True)
class QrPanel(Sequential):
    """Householder's QR of `[batch, m, n]`, with m at least n, as LAPACK packs it. One more column has tau."""


@dataclass(frozen=True)
class TriangularSolve(Sequential):
    """Forward substitution with the lower triangle of `[batch, n, n]`, for `[batch, n, columns]`."""

    unit_diagonal: bool


@dataclass(frozen=True)
class Jacobi(Sequential):
    """One-sided Jacobi: rotates the columns of `[batch, n, n]` until they are orthogonal.

    The result has those, and then the product of the rotations. The greatest element must be near one.
    """


@dataclass(frozen=True)
class ForwardAlgorithm(Sequential):
    """CTC's: the logarithm of the chance to be in each state at each time, as `[batch, times, states]`.

    The operands are such logarithms for each state's emission, and `[batch, states]` of which states can be
    reached by skipping one. Each can be reached from itself and from the one before. Paths start in the
    first, a step before the first time. Only "vk" has any, since PyTorch cannot export the loss.
    """


@dataclass(frozen=True)
class Conv(Op):
    """`[batch, in, *space]` with `[out, in / groups, *window]`, summed in at least float32.

    Only lowering sets the fields that have a default, so no saved file has any.
    """

    window: Window
    groups: int
    input_dilation: tuple[int, ...] = ()
    """The input's elements lie this far apart, and taps between them are left out: a transposed convolution.

    With a third operand, it stands for a convolution of the repeated input with that weight. The second
    then holds the sums of the taps that meet one element.
    """
    repeats: tuple[int, ...] = ()
    """Each of the input's elements stands for this many: nearest upsampling."""
    splits: Size = 1
    """Split-K: the result has a whole batch of partial sums for each slice of the taps and channels."""


@dataclass(frozen=True)
class ScoreMod:
    """One elementwise step on attention's scores, as in FlexAttention: a function, or rounding to a type."""

    step: Scalar | DType
    position: int = 0
    """Of the score among the function's operands."""

    @property
    def other_operands(self) -> int:
        return arity(self.step) - 1 if isinstance(self.step, Scalar) else 0


@dataclass(frozen=True)
class Attention(Op):
    """Query, key and value as `[*batch, heads, length, width]`, then an optional mask that broadcasts.

    Key and value may have fewer heads than the query. A boolean mask says what is visible; a float one is
    added to the scores. A query that sees no key gives zeros, or else NaN.
    """

    scale: float
    causal: bool
    zero_fully_masked_rows: bool = True
    cap: float = 0.0
    """Unless it is zero, a scaled score becomes `cap * tanh(score / cap)`."""
    shifted: bool = False
    """A last operand, in int32, is the first query's position among the keys, for the causal rule.

    It broadcasts to `[*batch, heads, 1, 1]`. The keys that no query sees cost nothing, so they may be the
    empty part of a cache.
    """
    has_sinks: bool = False
    """An operand after the mask, `[heads, 1, 1]`, is one more score in each softmax, with no value."""
    score_mods: tuple[ScoreMod, ...] = ()
    """Applied in turn to each scaled score. Their other operands follow the value, and broadcast.

    Only lowering makes them, so no saved file has any.
    """
    has_block_mask: bool = False
    """A very last operand says which blocks of scores need not be computed. Only lowering adds it."""
    has_many_keys: bool = False
    """A hint that much of a cache is filled. It changes no result, and no file has it."""

    def split(self, operands: Sequence[T]) -> tuple[T, T, T, T | None, T | None]:
        """The query, key, value, mask and position."""
        query, key, value, *rest = operands
        rest = rest[len(self.mod_operands(operands)) : len(rest) - self.has_block_mask]
        start = rest.pop() if self.shifted else None
        return query, key, value, rest[0] if len(rest) > self.has_sinks else None, start

    def sinks(self, operands: Sequence[T]) -> T | None:
        return operands[-1 - self.shifted - self.has_block_mask] if self.has_sinks else None

    def mod_operands(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[3 : 3 + sum(mod.other_operands for mod in self.score_mods)]


@dataclass(frozen=True)
class PartialAttention(Attention):
    """One query's attention to each of so many shares of the keys, which take the place of the queries.

    A row of the result is the values' weighted sum, the greatest score, and the weights' sum. Only lowering
    makes it.
    """

    shares: int = 1


@dataclass(frozen=True)
class AttentionPass(Op):
    """One pass over attention's scores for training, which computes them anew. See `ir/attention_passes.py`.

    Its operands are `products` pairs of matrices, `[*batch, rows, depth]` and `[*batch, columns, depth]`;
    then one for each of the `entries`, which broadcast to `[*batch, rows, columns]`; and last the matrix that
    the weights multiply. Without that, it gives each row's sum of weights, or its scores' statistics.

    Only the graphs of `torch.compile` and "vk" have any, so no file does.
    """

    scale: float
    dropout: float
    products: int
    entries: tuple[str, ...]
    rows_are_keys: bool = False

    def split(self, operands: Sequence[T]) -> tuple[list[Sequence[T]], dict[str, T], T | None]:
        pairs, rest = (
            [operands[2 * at : 2 * at + 2] for at in range(self.products)],
            operands[2 * self.products :],
        )
        return (
            pairs,
            dict(zip(self.entries, rest, strict=False)),
            rest[-1] if len(rest) > len(self.entries) else None,
        )


@dataclass(frozen=True)
class Dequantize(Op):
    """A matrix from the parts of its blocks, in one of the formats of `ir/weight_formats.py`."""

    format: str
    unit: float = 1.0
    """A factor of every float16 scale, which keeps those within their range."""


@dataclass(frozen=True)
class Copy(Op):
    """The same elements in memory of their own: a clone that had to stay."""
