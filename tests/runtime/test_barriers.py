import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.barrier_checker import check_barriers
from support.oracle import check, compute_of
from torch import nn

from pumice.runtime import launch_plan
from pumice.vulkan import Barrier, Dispatch
from pumice.vulkan.barriers import with_barriers


def compile_chain():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(-1))
    return check(model, torch.randn(4, 8))


def test_every_barrier_is_needed():
    commands = compute_of(compile_chain()).recording({}).commands
    barriers = [at for at, command in enumerate(commands) if isinstance(command, Barrier)]
    assert len(barriers) == 5
    for at in barriers:
        with pytest.raises(AssertionError, match="race"):
            check_barriers(commands[:at] + commands[at + 1 :])


def test_a_runtime_that_forgets_a_barrier_fails_any_test(monkeypatch):
    place = launch_plan.with_barriers

    def forgetful(work):
        commands = place(work)
        commands.remove(Barrier())
        return commands

    monkeypatch.setattr(launch_plan, "with_barriers", forgetful)
    with pytest.raises(AssertionError, match="race"):
        compile_chain()


def test_independent_kernels_share_a_barrier():
    program = check(lambda x: (x.sum(0), x.amax(1), x.sin()), torch.randn(4, 8))
    assert compute_of(program).recording({}).commands.count(Barrier()) == 2


ranges = st.lists(
    st.builds(lambda start, size: (start, start + size), st.integers(0, 60), st.integers(1, 6)),
    max_size=2,
)


@given(st.lists(st.tuples(ranges, ranges), max_size=12))
def test_barriers_stand_between_all_conflicts_and_nowhere_else(footprints):
    commands = with_barriers(Dispatch(None, b"", (1, 1), *footprint, "") for footprint in footprints)
    check_barriers(commands, in_place=True)
    for at in (at for at, command in enumerate(commands) if isinstance(command, Barrier)):
        with pytest.raises(AssertionError, match="race"):
            check_barriers([*commands[:at], commands[at + 1]], in_place=True)
