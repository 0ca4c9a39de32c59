"""Failed allocations, Ctrl-C, a lost device and a hung one."""

import gc
import itertools
import threading
import time
import traceback

import numpy as np
import pytest
import torch
from support.language import small
from support.oracle import assert_same
from torch import nn

import pumice
from pumice.execution.freeing import release_memory
from pumice.pytorch.dynamo import backend
from pumice.runtime import recording
from pumice.vulkan import open_device, opening
from pumice.vulkan.binding import vk

ALLOCATING = ("vkAllocate", "vkCreate", "vkMap", "vkBind", "vkBegin", "vkEnd", "vkQueueSubmit")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 8))
        self.conv = nn.Conv1d(8, 8, 3, padding=1)  # whose weight a kernel packs

    def forward(self, ids):
        return self.conv(self.table[ids].T[None])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The exported model, its file, and an input with its result."""
    model, ids, path = Model(), torch.arange(40) % 16, tmp_path_factory.mktemp("faults") / "model.pumice"
    with torch.no_grad():
        exported = torch.export.export(model, (ids,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        pumice.export(exported, (), path)
        return exported, path, ids, model(ids)


def memory(driver):
    gc.collect(1)
    release_memory([open_device()])
    return {kind: count for kind, count in driver.live.items() if kind not in ("Pipeline", "CommandPool")}


def at_every_point(driver, hook_for, work, error, afterwards):
    """Repeat `work`, going wrong one call later each time, until it gets to the end."""
    for point in itertools.count():
        before, seen = memory(driver), itertools.count()
        driver.hooks["*"] = hook_for(point, seen)
        try:
            work()
            failed = False
        except error as caught:
            assert error is KeyboardInterrupt or "could not" in str(caught)
            failed = True
        driver.hooks.clear()
        afterwards(before)
        if not failed and next(seen) <= point:
            break
    return point


def out_of_memory(point, seen):
    def hook(function, *arguments):
        if function.__name__.startswith(ALLOCATING) and next(seen) >= point:
            return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
        return function(*arguments)

    return hook


def interrupt(point, seen):
    """Python raises KeyboardInterrupt in the main thread, as a call into the driver returns."""

    def hook(function, *arguments):
        result = function(*arguments)
        waits = function.__name__.startswith((*ALLOCATING, "vkWaitSemaphores"))
        if waits and threading.current_thread() is threading.main_thread() and next(seen) == point:
            raise KeyboardInterrupt
        return result

    return hook


FAULTS = pytest.mark.parametrize(
    ("fault", "error"), [(out_of_memory, pumice.OutOfMemoryError), (interrupt, KeyboardInterrupt)]
)


@FAULTS
@pytest.mark.parametrize("way", ["compile", "load"])
@pytest.mark.slow
def test_failing_at_any_point_of_making_a_program(driver, case, way, fault, error):
    exported, path, ids, want = case

    def work():
        open_device().pipelines._recent.clear()
        return pumice.compile(exported) if way == "compile" else pumice.load(path)

    def nothing_leaked(before):
        if memory(driver) != before:
            gc.collect()
        assert memory(driver) == before

    assert at_every_point(driver, fault, work, error, nothing_leaked) > 10
    assert_same(work()(ids), want)


@FAULTS
@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.slow
def test_failing_at_any_point_of_a_call(driver, case, monkeypatch, fault, error, unified):
    _, path, ids, want = case
    open_device().shares_host_memory = unified
    monkeypatch.setattr(recording, "DIRECT_BYTES", 1024)
    before, programs = memory(driver), [pumice.load(path)]
    bad = torch.cat([ids[:-1], torch.tensor([99])]).repeat(2000)

    def work():
        with pytest.raises(IndexError):
            programs[0](bad)

    def still_right(_):
        assert_same(programs[0](ids), want)
        programs[0] = pumice.load(path)

    assert at_every_point(driver, fault, work, error, still_right) > 5
    programs.clear()
    gc.collect()
    assert memory(driver) == before


def test_failing_while_opening_the_device(driver):
    assert at_every_point(
        driver,
        out_of_memory,
        lambda: (opening._opened.clear(), open_device()),
        pumice.OutOfMemoryError,
        lambda _: None,
    )
    assert pumice.tensor([1, 2]).numpy().tolist() == [1, 2]


def test_a_second_try_within_the_except_block_has_the_memory(driver, case):
    before = memory(driver)
    driver.hooks["vkQueueSubmit"] = lambda *_: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
    with pytest.raises(pumice.OutOfMemoryError) as caught:
        pumice.load(case[1])
    driver.hooks.clear()
    assert memory(driver) == before and caught.value.__traceback__ is not None


@pytest.mark.parametrize("stage", ["load", "call"])
def test_an_error_that_the_caller_is_handling_keeps_its_variables(driver, case, stage):
    def fails(precious):
        raise ValueError

    program = pumice.load(case[1])
    driver.hooks["vkQueueSubmit"] = lambda *_: vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
    try:
        fails(7)
    except ValueError as theirs:
        with pytest.raises(pumice.OutOfMemoryError):
            pumice.load(case[1]) if stage == "load" else program(case[2])
        assert theirs.__traceback__.tb_next.tb_frame.f_locals == {"precious": 7}


def test_the_callers_frames_within_a_traceback_keep_their_variables():
    def fails(precious):
        raise ValueError

    def model(x):
        try:
            fails(7)
        except ValueError as cause:
            raise KeyboardInterrupt from cause

    with pytest.raises(KeyboardInterrupt) as caught:
        pumice.compile(model, (torch.ones(1),))
    frames = [x for x, _ in traceback.walk_tb(caught.value.__traceback__)]
    variables = {frame.f_code.co_name: frame.f_locals for frame in frames}
    assert "x" in variables["model"] and not variables["capture"]
    assert caught.value.__cause__.__traceback__.tb_next.tb_frame.f_locals == {"precious": 7}


def lose_at(driver, name):
    lost = open_device()._context.handle

    def hook(function, first, *arguments):
        return (
            vk.VK_ERROR_DEVICE_LOST
            if name == "vkQueueSubmit" or first == lost
            else function(first, *arguments)
        )

    driver.hooks[name] = hook
    if name == "vkWaitSemaphores":
        driver.hooks["vkGetSemaphoreCounterValue"] = hook


@pytest.mark.parametrize("where", ["vkQueueSubmit", "vkWaitSemaphores"])
def test_a_lost_device(driver, case, tmp_path, where):
    _, path, ids, want = case
    program, kept = pumice.load(path), pumice.tensor([1.0])
    lose_at(driver, where)
    with pytest.raises(pumice.DeviceError, match=r"was lost .* load the program again"):
        program(ids)
    driver.hooks.pop("vkQueueSubmit", None)
    for use in (
        lambda: program(ids),
        program.reset,
        lambda: program.save(tmp_path / "x"),
        kept.numpy,
        kept.clone,
    ):
        with pytest.raises(pumice.DeviceError, match="was lost"):
            use()
    assert not list(tmp_path.iterdir())
    again = pumice.load(path)
    assert_same(again(ids), want)
    with pytest.raises(pumice.DeviceError, match="was lost"):
        again(kept)
    program.close()


@pytest.mark.parametrize(
    ("polls", "waited", "excess"),
    [
        (True, "SUCCESS", 2**64),
        (True, "SUCCESS", 1),
        (False, "SUCCESS", 2**64),
        (False, "SUCCESS", -1),
        (False, "TIMEOUT", 2**64),
    ],
)
@pytest.mark.slow
def test_a_reset_driver_that_reports_success(driver, case, polls, waited, excess):
    """It runs nothing, so the staging memory still holds the result of the call before."""
    _, path, ids, want = case
    program, queue = pumice.load(path), open_device().queue
    assert_same(program(ids), want)
    queue._polls, queue.timeout = polls, 1

    def counter(_function, _device, _semaphore, value):
        value[0] = min(queue.submitted + excess, 2**64 - 1)
        return vk.VK_SUCCESS

    driver.hooks = {
        "vkQueueSubmit": lambda *_: vk.VK_SUCCESS,
        "vkWaitSemaphores": lambda *_: getattr(vk, f"VK_{waited}"),
        "vkGetSemaphoreCounterValue": counter,
    }
    for _ in range(2):
        with pytest.raises(pumice.DeviceError, match="was lost"):
            program(ids.flip(0))
    queue._accepted = queue.finished  # what the real driver, which was never reset, has been given
    driver.hooks.clear()
    assert_same(pumice.load(path)(ids), want)


@pytest.mark.parametrize("kind", ["program", "language model"])
@pytest.mark.slow
def test_a_lost_programs_memory_goes_before_its_successor_loads(driver, case, kind):
    lost = pumice.load(case[1]) if kind == "program" else pumice.CausalLM(small("gpt2"), 16)
    heap = open_device().local_heap
    assert heap.reserved_bytes
    lose_at(driver, "vkQueueSubmit")
    with pytest.raises(pumice.DeviceError, match="was lost") as caught:
        lost(case[2]) if kind == "program" else lost.generate([[1, 2]], max_new_tokens=2)
    driver.hooks.clear()
    assert_same(pumice.load(case[1])(case[2]), case[3])
    assert heap.reserved_bytes == 0 and caught.value.__traceback__ is not None


def test_torch_compile_recovers_from_a_lost_device_by_itself(driver):
    model, x = nn.Linear(4, 4), torch.randn(2, 4)

    def function(x):
        return model(x) + torch.tensor([1.0, 2, 3, 4])

    fast = torch.compile(function, backend="pumice")
    assert_same(fast(x), function(x))
    lose_at(driver, "vkQueueSubmit")
    with pytest.raises(pumice.DeviceError, match="was lost"):
        fast(x)
    driver.hooks.clear()
    assert_same(fast(x), function(x))
    torch.compiler.reset()
    backend._uploads.pop(open_device())


def test_a_hung_submit_keeps_its_memory_until_it_ends(driver, case, monkeypatch):
    _, path, ids, want = case
    monkeypatch.setenv("PUMICE_TIMEOUT", "0.3")
    program, stuck = pumice.load(path), open_device()._context.handle
    monkeypatch.delenv("PUMICE_TIMEOUT")

    def never(function, device, *arguments):
        if device != stuck:
            return function(device, *arguments)
        return time.sleep(0.01) or (vk.VK_TIMEOUT if function.__name__ == "vkWaitSemaphores" else 0)

    driver.hooks = {"vkWaitSemaphores": never, "vkGetSemaphoreCounterValue": never}
    with pytest.raises(pumice.DeviceError, match=r"has hung: it finished nothing in 0.3 s.*PUMICE_TIMEOUT"):
        program(ids)
    freed = driver.calls["vkFreeMemory"]
    program.close()
    assert driver.calls["vkFreeMemory"] == freed
    assert_same(pumice.load(path)(ids), want)
    del program
    gc.collect()
    assert driver.live["Device"] == 2
    driver.hooks.clear()
    open_device()
    gc.collect()
    assert driver.live["Device"] == 1


def test_slow_progress_is_no_hang(driver):
    device, waits = open_device(), itertools.count()
    device.queue.timeout, device.queue._polls = 0.3, False

    for _ in range(12):
        device.queue.submit([])

    def counter(function, handle, semaphore, value):
        result = function(handle, semaphore, value)
        if (turn := next(waits)) < 40:
            value[0] = turn // 4
        return result

    driver.hooks = {
        "vkWaitSemaphores": lambda function, *given: vk.VK_TIMEOUT if next(waits) < 40 else function(*given),
        "vkGetSemaphoreCounterValue": counter,
    }
    np.testing.assert_array_equal(pumice.tensor([1, 2]).numpy(), [1, 2])
    assert next(waits) > 40


@pytest.mark.parametrize("given", ["soon", "0", "nan"])
def test_a_timeout_must_be_a_number(driver, monkeypatch, given):
    with monkeypatch.context() as patch, pytest.raises(pumice.InputError, match="PUMICE_TIMEOUT"):
        patch.setenv("PUMICE_TIMEOUT", given)
        open_device()
