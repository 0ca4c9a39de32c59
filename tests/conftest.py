"""Every test runs under the validation layer, with bounds checks and the barrier checker."""

import os

os.environ.setdefault("PUMICE_VALIDATE", "1")
os.environ.setdefault("PUMICE_CHECK_BOUNDS", "1")
os.environ["PUMICE_CACHE"] = "off"

import gc
import sys
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import hypothesis
import pytest
import torch
from support.barrier_checker import check_barriers, footprint_of

from pumice.lowering import calibrated
from pumice.runtime import recording
from pumice.vulkan import Barrier, commands, instance, open_device, opening, stream

hypothesis.settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Looking through the imported modules for garbage, again and again, would take a tenth of the time."""
    gc.collect()
    gc.freeze()


def assert_layer_silent():
    messages, instance.validation_messages[:] = list(instance.validation_messages), []
    assert not messages, "the validation layer complained"


@pytest.fixture(scope="session", autouse=True)
def watched_exit():
    """What the exit does, while a complaint can still fail the run."""
    yield
    gc.unfreeze()
    gc.collect()
    opening._close_all()
    assert_layer_silent()


@pytest.fixture(autouse=True)
def streamed(monkeypatch):
    """What the stream encodes in this test, checked for races as it goes."""
    seen, since_barrier, barrier, encode = [], defaultdict(list), commands.Recorder.barrier, stream.encode

    def noting_barrier(self, buffer):
        if since_barrier.pop(buffer.handle, None):
            seen.append(Barrier())
        barrier(self, buffer)

    def checked(handle, command):
        since_barrier[handle].append(footprint := footprint_of(command))
        check_barriers(since_barrier[handle], in_place=True)
        seen.append(footprint)
        encode(handle, command)

    monkeypatch.setattr(commands.Recorder, "barrier", noting_barrier)
    monkeypatch.setattr(stream, "encode", checked)
    open_device().stream._seen.clear()  # or it could replay what another test has encoded
    return seen


@pytest.fixture(autouse=True)
def watched(monkeypatch):
    record = commands.Recorder.record

    def checked(self, recorded, *rest, **named):
        check_barriers(recorded)
        return record(self, recorded, *rest, **named)

    monkeypatch.setattr(commands.Recorder, "record", checked)
    # Tests take the path of a GPU with memory of its own, which has more steps.
    monkeypatch.setattr(open_device(), "shares_host_memory", False)
    monkeypatch.setattr(recording, "_NEAR_BYTES", 64)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    assert_layer_silent()


@pytest.fixture
def device():
    return calibrated(open_device())


@pytest.fixture
def restrict(device, monkeypatch):
    """Make the device seem to offer less than it does."""
    return lambda **changes: monkeypatch.setattr(
        device, "capabilities", replace(device.capabilities, **changes)
    )


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps one state for the process, and it and `Trainer` add to the environment."""
    with mock.patch.dict(os.environ):
        yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
