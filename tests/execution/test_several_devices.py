"""`memory_limit`, and a model that is cut across devices."""

import copy
import json
import random
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support.commands import fails, succeeds
from support.drivers import using
from support.language import prompt, small
from support.oracle import assert_same, check, through_the_cpu
from torch import nn

import pumice
from pumice.execution import fitting
from pumice.ir import ops
from pumice.ir.graph import behind_views
from pumice.vulkan import Device, memory, open_device

LAYER = 4 * (64 * 64 + 64)


@pytest.fixture(scope="module")
def twins():
    first = open_device()
    infos = [replace(first.info, index=at, name=f"twin {at}") for at in (1, 2)]
    devices = {info: Device(info, first._context.physical) for info in infos}
    yield devices
    for device in devices.values():  # nothing else waits for a device that `open_device` did not open
        device.queue.drain()


@pytest.fixture
def three(twins, monkeypatch):
    """The device, opened three times over."""
    known = twins | {info.name: device for info, device in twins.items()}
    monkeypatch.setattr(
        "pumice.execution.budget.open_device", lambda wanted: known.get(wanted) or open_device(wanted)
    )
    return [open_device().info, *twins]


def stack(count=6):
    return nn.Sequential(*(layer for _ in range(count) for layer in (nn.Linear(64, 64), nn.Tanh())))


def held(program):
    """The bytes of weights and activations on each device."""
    return [
        sum(x.memory.size for x in budget.residents.values()) + sum(x.arena_bytes for x in budget.computes)
        for budget in program._executable.budgets
    ]


@pytest.mark.parametrize(("layers", "used"), [(7, 1), (3.9, 2), (2.7, 3)])
def test_as_few_devices_as_will_do(three, layers, used):
    program = check(stack(), torch.randn(16, 64), device=three, memory_limit=int(layers * LAYER))
    assert program.report.partitions == used and program.report.weight_bytes == 6 * LAYER
    assert program.report.device == ", ".join(x.name for x in three[:used])
    assert max(held(program)) <= layers * LAYER and all(held(program)[:used])


@pytest.mark.slow
def test_a_cut_program_is_a_program(three, tmp_path):
    model, x, options = stack(), torch.randn(4, 64), {"device": three, "memory_limit": 4 * LAYER}
    program = pumice.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},), **options)
    result = program(pumice.tensor(x))
    assert result.device == three[0]
    assert_same(torch.from_numpy(result.numpy()), model(x))
    program.save(tmp_path / "cut.pumice")
    whole, cut = (pumice.load(tmp_path / "cut.pumice", **given) for given in ({}, options))
    assert (whole.report.partitions, cut.report.partitions) == (1, 2)
    for other in whole, cut, copy.deepcopy(program), torch.compile(model, backend="pumice", options=options):
        assert_same(other(x[:3]), model(x[:3]))
    command = "bench", tmp_path / "cut.pumice", "--seconds", 0, "--memory-limit", 4 * LAYER, "--device", 0
    fails("memory_limit leaves", *command)
    assert succeeds(*command, "--device", "twin 1", "--json")["device"] == cut.report.device
    assert pumice.verify(model, (x,), **options) and program.profile(x).seconds > 0
    with pytest.raises(pumice.OutOfMemoryError, match=r"These inputs need .* memory_limit leaves"):
        program(torch.randn(500, 64))
    assert_same(program(x), model(x))


def test_what_several_devices_cannot_hold_is_offloaded_from_each(three):
    program = check(stack(12), torch.randn(4, 64), device=three, memory_limit=3 * LAYER, offload=True)
    assert program.report.partitions == 3
    assert all(compute.offloaded for compute in program._main.computes)
    assert all(budget.balance >= 0 for budget in program._executable.budgets)


class Tangled(nn.Module):
    """A tied weight, states that are read early and written late, and a part for the CPU."""

    def __init__(self):
        super().__init__()
        self.first, self.middle = nn.Linear(64, 64), stack(2)
        self.register_buffer("memory", torch.ones(4, 64))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        early = self.first(x + self.memory) + self.calls
        late = self.first(through_the_cpu(self.middle(early))) + self.memory.flip(0)[0]
        self.memory.copy_(late.tanh())
        self.calls += 1
        x.mul_(0.5)
        return late + early, early, self.calls + 0


def same_over_calls(program, model):
    for _ in range(2):
        eager = copy.deepcopy(model)
        for _ in range(3):
            theirs = (ours := torch.randn(4, 64)).clone()
            assert_same((program(ours), ours), (eager(theirs), theirs))
        program.reset()


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
def test_state_tied_weights_and_cpu_parts(three):
    program = pumice.compile(model := Tangled(), (torch.randn(4, 64),), device=three, memory_limit=2 * LAYER)
    assert all(held(program))
    same_over_calls(program, model)


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
@pytest.mark.parametrize("seed", range(4))
def test_any_assignment_of_values_to_devices_is_right(three, monkeypatch, seed):
    def at_random(graph, _bins):
        draw, homes = random.Random(seed), {}
        for value in graph.values:
            op = behind_views(value).op
            owner = op.weight if isinstance(op, ops.State | ops.Assign) else value
            homes[value] = homes.setdefault(owner, draw.randrange(3))
        return homes

    monkeypatch.setattr(fitting, "split", at_random)
    monkeypatch.setattr(fitting._Fitter, "within", lambda fitter, rooms: fitter._plan(rooms))
    same_over_calls(pumice.compile(model := Tangled(), (torch.randn(4, 64),), device=three), model)


@pytest.mark.slow
def test_a_language_model_across_devices(three):
    model, ids = small("llama"), prompt(5)
    size = sum(4 * x.numel() for x in model.parameters())
    with pytest.raises(pumice.OutOfMemoryError, match="max_length"):
        pumice.CausalLM(model, 12, memory_limit=size * 3 // 4)
    cut = pumice.CausalLM(model, 12, device=three, memory_limit=size * 3 // 4)
    assert cut.report.partitions > 1
    assert torch.equal(
        cut.generate(ids, max_new_tokens=6), model.generate(ids, max_new_tokens=6, do_sample=False)
    )
    assert sum(len(budget.residents) > 3 for budget in cut._executable.budgets) > 1


@pytest.mark.parametrize(
    ("rows", "count", "needed"),
    [
        (2, 1, "97.5 KiB for its weights alone"),
        (999, 3, r"iB \(97.5 KiB of weights, .* of activations; cut into"),
    ],
)
def test_what_cannot_fit_is_refused_before_allocating(three, monkeypatch, rows, count, needed):
    monkeypatch.setattr(memory.Heap, "allocate_together", lambda *_: pytest.fail("weights were allocated"))
    monkeypatch.setattr(
        "pumice.runtime.ComputeGraph.reserve", lambda *_: pytest.fail("an arena was allocated")
    )
    with pytest.raises(pumice.OutOfMemoryError) as caught:
        pumice.compile(stack(), (torch.randn(rows, 64),), device=three[:count], memory_limit=1 << 16)
    for part in needed, r"has [\d.]+ GiB free, of which memory_limit leaves 64.0 KiB", '"fp16"', "quantize":
        assert re.search(part, str(caught.value))
    assert ("smaller batch" in str(caught.value)) == (rows > 2)


def test_by_default_the_limit_is_what_is_free(device, monkeypatch):
    assert 0 < device.free_bytes() <= device.info.memory_bytes
    monkeypatch.setattr(device, "free_bytes", lambda: 4 * LAYER)
    with pytest.raises(pumice.OutOfMemoryError, match=r"has 65.0 KiB free\. .* closing other programs"):
        pumice.compile(stack(), (torch.randn(2, 64),))
    pumice.compile(stack(), (torch.randn(2, 64),), precision="fp16")


@pytest.mark.parametrize(
    "options",
    [{"device": []}, {"device": [0, "0"]}, *({"memory_limit": x} for x in (0, -1, "1G", True, float("nan")))],
)
def test_bad_options(options):
    with pytest.raises(pumice.InputError, match=next(iter(options))):
        pumice.compile(torch.neg, (torch.ones(2),), **options)


def test_across_two_different_drivers(tmp_path):
    model, x = nn.Sequential(nn.Embedding(64, 64), stack()), torch.arange(8)
    pumice.export(model, (x,), tmp_path / "model.pumice", precision="fp16")
    code = (
        "import sys, numpy as np, pumice\n"
        f"options = dict(device=['SwiftShader', 'llvmpipe'], memory_limit={3 * LAYER})\n"
        "program = pumice.load('model.pumice', **options)\n"
        "print(program.report.device, program.report.partitions, program(np.arange(8)).tolist(), sep='\\n')"
    )
    command = [sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(
        command, env=using("lavapipe26", "swiftshader"), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr == ""
    names, partitions, result = done.stdout.splitlines()
    assert re.match("SwiftShader.*, llvmpipe", names) and partitions == "2"
    assert_same(torch.tensor(json.loads(result)), model(x), atol=3e-3)
