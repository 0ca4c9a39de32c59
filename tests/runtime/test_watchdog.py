import pytest
import torch
from support.oracle import assert_same, check, compute_of
from torch import nn

import pumice
from pumice.runtime import watchdog
from pumice.vulkan import Dispatch


def model_and_input():
    layers = [layer for _ in range(4) for layer in (nn.Linear(96, 96), nn.LayerNorm(96))]
    return nn.Sequential(*layers), torch.randn(200, 96)


def test_a_short_graph_is_one_submit(device):
    model, x = model_and_input()
    program = check(model, x)
    before = device.queue.submitted
    program(x)
    assert device.queue.submitted == before + 1


@pytest.mark.parametrize(("share", "max_groups"), [(3, 65535), (0.3, 65535), (0.3, 4)])
def test_a_long_graph_is_several_and_so_is_a_long_dispatch(device, restrict, monkeypatch, share, max_groups):
    restrict(max_groups=max_groups)
    model, x = model_and_input()
    nodes = compute_of(pumice.compile(model, (x,))).execute_nodes
    longest = max(watchdog.submits_for(node, {}, device) for node in nodes)
    monkeypatch.setattr(watchdog, "SUBMIT_SECONDS", watchdog.SUBMIT_SECONDS * longest * share)
    program = check(model, x)
    recording, before = compute_of(program).recording({}), device.queue.submitted
    assert_same(program(x + 1), model(x + 1))
    assert device.queue.submitted - before == len(recording.buffers) >= 4 / share
    parts = [x for x in recording.commands if isinstance(x, Dispatch) and x.first_group]
    assert bool(parts) == (share < 1)
    assert len(program.profile(x).dispatches) == program.report.dispatches


def test_no_submit_is_given_more_than_its_time():
    def dispatch(width):
        return Dispatch(None, b"", (width, 1), (), (), "")

    work = [(dispatch(100), cost) for cost in (0.2, 0.7, 0.3, 7.5, 0.1, 1.0)]
    batches = watchdog.batches(work)
    assert all(sum(work[at][1] * part.grid[0] / 100 for at, part in batch) <= 1 for batch in batches)
    covered = [
        (at, x)
        for batch in batches
        for at, part in batch
        for x in range(part.first_group, part.first_group + part.grid[0])
    ]
    assert covered == [(at, x) for at in range(6) for x in range(100)]
