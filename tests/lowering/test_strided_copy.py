"""One kernel serves all sizes, whoever asks for it first."""

from pumice.ir import DType
from pumice.ir.size_classes import guarded
from pumice.lowering import strided_copy


def test_it_adds_no_guards_to_the_plan_that_packs_a_constant(device, restrict):
    restrict(software=False)
    strided_copy._node.cache_clear()
    with guarded() as guards:
        for strides in (1, 8), (16, 1):
            strided_copy.strided_copy(device.capabilities, DType.INT32, 128, strides, DType.INT32, (8, 8))
    assert not guards
