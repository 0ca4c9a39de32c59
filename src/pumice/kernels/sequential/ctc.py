"""CTC's forward algorithm. A workgroup takes a sequence, and each thread some neighbouring states."""

import math
from functools import partial

from pumice.ir import Scalar, Size, Value, ops
from pumice.ir.indexing import row_major
from pumice.ir.size_classes import typical
from pumice.ir.symbolic import ceil_div
from pumice.kernels.math import scalar
from pumice.kernels.reduce import power_of_two
from pumice.kernels.registry import FixedAlgorithm, Layouts, Problem, algorithm
from pumice.kernels.sequential.workspace import Workspace
from pumice.kernels.tensor_kernel import TensorKernel
from pumice.spirv import Register, Shared


@algorithm(ops.ForwardAlgorithm)
class StatesInChunks(FixedAlgorithm[ops.ForwardAlgorithm]):
    def layouts(self, value: Value) -> Layouts:
        return Layouts(row_major(3))

    def emit(self, k: TensorKernel, problem: Problem[ops.ForwardAlgorithm], config: None) -> None:
        (emission, skips), dtype = problem.operands, problem.value.dtype
        count, times, states = emission.shape
        threads = k.device.reduction_threads(min(power_of_two(ceil_div(typical(states, [64, 512]), 2)), 256))
        (batch, thread), chunk = k.launch(count, threads), 2 * ceil_div(states, 2 * threads)
        alpha, add = Workspace(k, problem.store, batch), partial(scalar.apply, Scalar.LOG_ADD_EXP, dtype)
        never, rank = scalar.literal(k, -math.inf, dtype), k.integer(thread)
        # As they were one step ago: each thread's last two states, and the two before the current one.
        edges, behind = Shared(k, never.type, 2 * threads), [k.variable(never) for _ in range(2)]

        def before(time: Size, state: Size) -> Register:
            start, (has_begun, earlier) = (
                k.integer(state).eq(0).select(alpha.zero, never),
                k.guard(time - 1, times),
            )
            return k.choose(has_begun, lambda: [alpha[earlier, state]], [start])[0]

        for time in k.each(times, unroll=0):
            k.barrier()
            for back in 0, 1:
                inside, state = k.guard((thread + 1) * chunk - 1 - back, states)
                with k.when(inside):
                    edges[rank * 2 + back] = before(time, state)
            k.barrier()
            for back, variable in enumerate(behind):
                variable.set(rank.eq(0).select(never, edges[(rank + threads - 1) % threads * 2 + back]))
            for step in k.each(chunk, unroll=2):
                inside, state = k.guard(thread * chunk + step, states)
                with k.when(inside):
                    own, skipping = (
                        before(time, state),
                        skips((batch, state), 1)[0].select(behind[1].get(), never),
                    )
                    alpha[time, state] = (
                        add(add(own, behind[0].get()), skipping) + emission((batch, time, state), 1)[0]
                    )
                    behind[1].set(behind[0].get())
                    behind[0].set(own)
