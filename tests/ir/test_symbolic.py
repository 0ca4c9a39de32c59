from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from pumice.ir.indexing import axes, compose, flatten, invert, unflatten
from pumice.ir.symbolic import at_most, bounds, evaluate, maximum, minimum, recombine, symbol, variable

SYMBOLS = {"n": symbol("n", 1, 5)}
LEAVES = SYMBOLS | {"a": variable("a", 4), "b": variable("b", 8), "c": variable("c", SYMBOLS["n"] * 2)}
POINTS = [
    {"n": n, "a": a, "b": b, "c": c}
    for n, a, b in product((1, 2, 5), (0, 1, 3), (0, 3, 4, 7))
    for c in {0, n, 2 * n - 1}
]
DIVISORS = st.sampled_from([2, 3, 4, 8, 12, 32, "n", ("*", "n", 4), ("+", "n", 1)])
TREES = st.recursive(
    st.sampled_from(list(LEAVES)) | st.integers(-9, 33),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.just("*"), inner, st.sampled_from([2, 4, 8, 32]))
        | st.tuples(st.sampled_from(["//", "%"]), inner, DIVISORS)
    ),
    max_leaves=8,
)
OPERATORS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // b,
    "%": lambda a, b: a % b,
    "min": minimum,
    "max": maximum,
}


def compute(tree, values):
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]](compute(tree[1], values), compute(tree[2], values))
    return values.get(tree, tree)


@settings(max_examples=500)
@given(TREES, TREES)
def test_simplifying_keeps_values_and_bounds_hold(tree, other):
    expression = recombine(compute(tree, LEAVES))
    low, high = bounds(expression)
    proved = at_most(expression, compute(other, LEAVES))
    for point in POINTS:
        assert low <= evaluate(expression, point) == compute(tree, point) <= high
        assert not proved or compute(tree, point) <= compute(other, point)


def test_a_run_stays_contiguous_through_splitting_and_joining():
    n = symbol("n", 1)
    for shape in (2, 7, 7, 64), (n, 12, 64), (3, n, n + 1, 16):
        numel = flatten(tuple(size - 1 for size in shape), shape) + 1
        flat = variable("run", numel // 8) * 8 + variable("lane", 8)
        index = unflatten(flat, shape)
        assert flatten(index, shape) == flat
        assert all("lane" not in str(position) for position in index[:-1])


def test_only_reshapes_and_permutations_invert():
    shape = (4, 2, 3)
    i, j, k = axes(shape)
    assert compose(invert((k * 2 + j, i), shape, (6, 4)), (k * 2 + j, i)) == (i, j, k)
    assert invert((k + j, i), shape, (6, 4)) is None
    assert invert((k * 2 + j, i), shape, (6, 5)) is None
