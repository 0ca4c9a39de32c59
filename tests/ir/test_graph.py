import pytest

from pumice.ir import DType, Graph, Scalar, Value, build, ops
from pumice.ir.verify import InvalidGraphError, verify


def given(dtype, *shape):
    return Value(ops.Input("x"), [], dtype, shape)


def test_a_graph_prints_a_line_for_each_live_value():
    x = given(DType.FLOAT32, 2, 3)
    _unused = x + x
    graph = Graph((x,), (build.reduce(Scalar.ADD, build.transpose(x), [1]),))
    assert str(graph).splitlines() == [
        "%0: float32[2, 3] = Input(name=x)",
        "%1: float32[3, 2] = View(%0, index=(i1, i0))",
        "%2: float32[3, 1] = Reduce(%1, kind=add, axes=(1,))",
        "return %2",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x + x.to(DType.INT32), "differ in type"),
        (lambda x: x + build.transpose(x), "do not broadcast"),
        (lambda x: build.matmul(x, x), "inner sizes differ"),
        (lambda x: build.narrow(x, 1, 2, 2), "leaves the operand"),
        (lambda x: build.gather(x, [x, 1], x.shape), "not integers"),
        (lambda x: x + given(DType.FLOAT32), "not among the graph's inputs"),
    ],
)
def test_the_verifier_refuses_meaningless_graphs(make, message):
    x = given(DType.FLOAT32, 2, 3)
    with pytest.raises(InvalidGraphError, match=message):
        verify(Graph((x,), (make(x),)))
