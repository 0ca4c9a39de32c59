"""Compares Pumice with eager PyTorch on the CPU."""

import copy
import warnings

import torch
from torch.utils._pytree import tree_leaves

import pumice
from pumice.ir import ops
from pumice.vulkan import open_device

TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def assert_same(got, want, **tolerances):
    got, want = tree_leaves(got), tree_leaves(want)
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        loose = TOLERANCES.get(getattr(theirs, "dtype", None), 0)
        torch.testing.assert_close(
            ours, theirs, equal_nan=True, **{"rtol": loose, "atol": loose} | tolerances
        )


def check(model, *args, rtol=None, atol=None, **options):
    """Compile wholly for the GPU, run once and compare. Returns the program.

    On a device without float64, a model that takes or gives one may use the CPU for that alone.
    """
    with warnings.catch_warnings():
        if may_use_cpu := "fallback" not in options and _needs_missing_float64(model, args):
            warnings.filterwarnings("ignore", "Pumice runs these operators")
        program = pumice.compile(model, args, **{"fallback": may_use_cpu} | options)
    if may_use_cpu:
        calls = [x.op for x in program._main.graph.values if isinstance(x.op, ops.HostCall)]
        assert {call.reason for call in calls if call.reason} == {"this device cannot compute with float64"}
    tolerances = {name: value for name, value in (("rtol", rtol), ("atol", atol)) if value is not None}
    assert_same(program(*copy.deepcopy(args)), model(*copy.deepcopy(args)), **tolerances)
    return program


def _needs_missing_float64(model, args):
    if open_device().capabilities.float64:
        return False
    with torch.random.fork_rng():
        leaves = tree_leaves([args, copy.deepcopy(model)(*copy.deepcopy(args))])
    return any(getattr(x, "dtype", None) == torch.float64 for x in leaves)


def relative_error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def kernels(program):
    """The names of the kernels that a call dispatches, staging aside."""
    nodes = compute_of(program).execute_nodes
    return [node.kernel.name for node in nodes if node.kind.name != "STAGING"]


def compute_of(program):
    (compute,) = program._main.computes
    return compute


def largest_live_bytes(program):
    """The most that a call's activations ever hold at once, whatever the memory plan makes of it."""
    recording = compute_of(program).recording({})
    steps = {}
    for step, node in enumerate(recording.nodes):
        for value in node.arguments:
            if (owner := recording.plan.owners[value]) in recording.plan.offsets:
                steps.setdefault(owner, []).append(step)
    return max(
        sum(recording.nbytes[value] for value, used in steps.items() if used[0] <= step <= used[-1])
        for step in range(len(recording.nodes))
    )


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order, so one wrong term shows."""
    return torch.randint(-3, 4, shape).to(dtype)


def through_the_cpu(x):
    """The same floats, by an operator that has no GPU form."""
    return torch.nextafter(x, x)
